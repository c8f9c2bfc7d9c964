"""Recordings in: a track of any file or pipe, as blocks of float32 samples in their place in time."""

import statistics
import warnings
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from itertools import chain, groupby, islice
from pathlib import Path
from typing import cast

import av
import numpy as np
from av.container import InputContainer

from diffbuf.files.containers import audio_tracks, broken, has_picture, is_pipe, name_of, open_container
from diffbuf.files.padding import mend_one_page
from diffbuf.files.parts import Part, find_parts
from diffbuf.runtime.dsp.arrays import Floats

BLOCK_SECONDS = 4.096  # 256 hops, so that a block is a whole number of the network's long calls
LONGEST_GAP_SECONDS = 3600
SETTLING_SECONDS = 1  # that a decoder may need after a seek
UNSTAMPED = ("mp3", "aac", "loas", "ac3", "eac3")
"""Formats that are bare packets, whose time stamps are FFmpeg's guesses."""

_JITTER_SECONDS = 0.015  # just under the shortest usual packet
_LONGEST_OVERLAP_SECONDS = 0.5  # stamps that go further back have started anew
_STATING_LENGTH = ("au", "ape", "mxf", "nistsphere", "tak", "tta", "wv")  # but no size in bytes
_CUT_ANYWHERE = ("mp3", "mpeg", "mpegts")  # broadcast formats, in which junk and half packets are usual


@dataclass(frozen=True)
class Recording:
    """An open audio track. ``blocks`` can be read once, and raises ValueError if the audio is damaged."""

    path: Path
    parts: Sequence[Part]
    """The files that were joined to make this one: usually just itself, and none for a pipe."""
    stream: av.AudioStream
    sample_rate: int
    layout: av.AudioLayout
    stated_seconds: float | None
    """An estimate of the length."""
    blocks: Iterator[Floats]

    @property
    def channels(self) -> int:
        return self.layout.nb_channels

    @property
    def container(self) -> InputContainer:
        return cast(InputContainer, self.stream.container)


@contextmanager
def open_recording(
    path: Path,
    track: int = 1,
    block_seconds: float = BLOCK_SECONDS,
    part: Part | None = None,
    start_s: float = 0,
) -> Iterator[Recording]:
    """Open a file, or standard input for ``-``. The content decides the format, whatever the extension.

    ``part`` reads only that part of the file, and ``start_s`` seeks in it by the time stamps.
    """
    parts = [part] if part else [] if is_pipe(path) else find_parts(path)

    @contextmanager
    def open_track(part: Part | None) -> Iterator[av.AudioStream]:
        with open_container(path, part) as container:
            if not 1 <= track <= len(tracks := audio_tracks(container)):
                raise ValueError(f"{name_of(path)} has no track {track}. Choose from 1 to {len(tracks)}.")
            yield tracks[track - 1]

    def streams() -> Iterator[av.AudioStream]:
        yield first
        for part in parts[1:]:
            with open_track(part) as stream:
                yield stream

    def blocks() -> Iterator[Floats]:
        # Beyond 48 kHz stereo, blocks get shorter rather than larger.
        size, empty = round(block_seconds * min(rate, 96000 / layout.nb_channels)), not start_s
        for stream in streams():
            for block in _gather(_in_time(path, stream, start_s), rate, layout, size):
                empty = False
                yield block
        if empty:
            raise ValueError(f"{name_of(path)} holds no audio.")

    with open_track(parts[0] if parts else None) as first:
        shapes = [(_own_rate(s), s.codec_context.layout, _stated_seconds(s)) for s in streams()]
        rates, layouts, lengths = zip(*shapes, strict=True)
        rate, layout = max(rates), max(layouts, key=lambda layout: layout.nb_channels)
        yield Recording(path, parts, first, rate, layout, sum(lengths) or None, blocks())


def shared_start_s(container: InputContainer) -> float | None:
    """When the first stream begins, if there are pictures or other tracks to stay in sync with."""
    alone = not has_picture(container) and len(container.streams.audio) == 1
    return None if alone else (container.start_time or 0) / av.time_base


def _own_rate(stream: av.AudioStream) -> int:
    """FFmpeg decodes Opus at 48 kHz, but an Ogg file's header knows if less went in."""
    head = (stream.codec_context.extradata or b"") if stream.container.format.name == "ogg" else b""
    rate = int.from_bytes(head[12:16], "little") if head.startswith(b"OpusHead") else 0
    return rate if rate in (8000, 12000, 16000, 24000) else stream.codec_context.sample_rate


def _stated_seconds(stream: av.AudioStream) -> float:
    if stream.duration and stream.time_base:
        return float(stream.duration * stream.time_base)
    return (cast(InputContainer, stream.container).duration or 0) / av.time_base


def _decode(path: Path, stream: av.AudioStream) -> Iterator[av.AudioFrame]:
    container = cast(InputContainer, stream.container)
    for other in container.streams:
        other.discard = av.stream.Discard.default if other is stream else av.stream.Discard.all
    if stream.codec_context.codec.lossless:
        stream.codec_context.options = {"err_detect": "crccheck+explode"}
    try:
        first, is_vorbis = None, stream.codec_context.name == "vorbis"
        for packet in container.demux(stream):
            first = first or packet
            if is_vorbis:
                mend_one_page(packet, first)
            try:
                yield from packet.decode()
            except av.InvalidDataError:
                if container.format.name in _CUT_ANYWHERE:
                    warnings.warn(
                        f"{name_of(path)} has data that is not audio between its frames.", stacklevel=1
                    )
                elif not (packet.is_corrupt and stream.codec_context.name.startswith("pcm")):  # half a sample
                    raise
    except av.FFmpegError as error:
        raise broken(path, container, "truncated or damaged") from error


def _in_time(path: Path, stream: av.AudioStream, start_s: float) -> Iterator[av.AudioFrame]:
    """The frames from ``start_s`` on, with silence in the gaps that their time stamps leave."""
    container = cast(InputContainer, stream.container)
    kind, frames = container.format.name.split(",")[0], _decode(path, stream)
    ahead = deque(islice(frames, 1))
    if not ahead or kind in UNSTAMPED or ahead[0].time is None:
        yield from chain(ahead, frames)
        return

    def lasting_delay(frame: av.AudioFrame) -> float:
        """How late ``frame`` and the next ones mostly are. Single stamps jitter."""
        ahead.extend(islice(frames, 16 - len(ahead)))
        delays, at = [], due
        for coming in (frame, *ahead):
            delays += [] if coming.time is None else [coming.time - at]
            at += coming.samples / coming.sample_rate
        return statistics.median(delays or [0])

    # A lone track keeps all its samples. Beside a picture or another track, sync comes first.
    shared = shared_start_s(container)
    in_sync, due = shared is not None, ahead[0].time if shared is None else shared
    if not in_sync and kind in ("mov", "matroska") and _JITTER_SECONDS < due < LONGEST_GAP_SECONDS:
        due = 0  # these count from zero, where others begin at any clock time
    due, tick = due + start_s, float(stream.time_base or 0)
    end = ((stream.start_time or 0) + (stream.duration or 0)) * tick
    if start_s > SETTLING_SECONDS:
        with suppress(av.FFmpegError):  # the stamps tell where reading goes on
            container.seek(int((due - SETTLING_SECONDS) / tick), stream=stream)
        ahead, frames = deque(), _decode(path, stream)

    begun, surplus = False, 0
    while frame := ahead.popleft() if ahead else next(frames, None):
        delay = 0 if frame.time is None else frame.time - due
        if not begun:
            delay = lasting_delay(frame) if start_s else delay
        elif (
            abs(delay) < _JITTER_SECONDS
            or abs(delay := statistics.median([0, delay, lasting_delay(frame)])) < _JITTER_SECONDS
        ):
            delay = 0
        elif delay > 0 and kind == "flac":
            raise broken(path, container, "damaged")
        elif delay > 0:
            warnings.warn(f"{name_of(path)} has gaps in its audio, which become silence.", stacklevel=1)
        if delay > LONGEST_GAP_SECONDS:
            raise broken(path, container, "damaged: its time stamps jump by over an hour")
        if delay > 0:
            yield from _silence(frame, round(delay * frame.sample_rate))
        elif delay < 0 and (not begun or (in_sync and delay > -_LONGEST_OVERLAP_SECONDS)):
            surplus += round(-delay * frame.sample_rate)
        begun, due, stop = True, due + delay + frame.samples / frame.sample_rate, frame.samples
        if kind == "mov" and due > end and not ahead:
            ahead.extend(islice(frames, 1))
        if kind == "mov" and not ahead and 0 < (padding := round((due - end) * frame.sample_rate)) < stop:
            stop -= padding  # PyAV 18 leaves it in the last packet
        if surplus < stop:
            yield _cut(frame, surplus, stop) if surplus or stop < frame.samples else frame
        surplus = max(surplus - stop, 0)
    if kind in _STATING_LENGTH and due < end - _JITTER_SECONDS:
        raise broken(path, container)


def _silence(like: av.AudioFrame, samples: int) -> Iterator[av.AudioFrame]:
    for start in range(0, samples, like.sample_rate):
        zeros = np.zeros((1, min(like.sample_rate, samples - start) * like.layout.nb_channels), np.float32)
        frame = av.AudioFrame.from_ndarray(zeros, "flt", like.layout)
        frame.sample_rate = like.sample_rate
        yield frame


def _cut(frame: av.AudioFrame, start: int, stop: int) -> av.AudioFrame:
    queue, frame.pts = av.AudioFifo(), None
    queue.write(frame)
    if start:
        queue.read(start)
    return cast(av.AudioFrame, queue.read(stop - start))


def _gather(
    frames: Iterator[av.AudioFrame], rate: int, layout: av.AudioLayout, size: int
) -> Iterator[Floats]:
    """Join a decoder's small frames into blocks, and convert those that are of another rate or layout."""
    for (own_layout, *_), run in groupby(frames, lambda f: (f.layout, f.format.name, f.sample_rate)):
        # FFmpeg would lower mono by 3 dB to spread it, and would let a mix-down pass full scale.
        wanted = own_layout if own_layout.nb_channels in (1, layout.nb_channels) else layout
        converter = av.AudioResampler("flt", wanted, rate, options={"rematrix_maxval": "1"}, threads=1)
        for joined in chain(_joined(run, size), [None]):
            for frame in converter.resample(joined):
                block = np.asarray(frame.to_ndarray(), np.float32).reshape(-1, wanted.nb_channels).T
                yield np.broadcast_to(block, (layout.nb_channels, frame.samples))


def _joined(frames: Iterator[av.AudioFrame], size: int) -> Iterator[av.AudioFrame]:
    queue = av.AudioFifo()
    for frame in frames:
        frame.pts = None
        queue.write(frame)
        while joined := queue.read(size):
            yield joined
    if rest := queue.read():
        yield rest
