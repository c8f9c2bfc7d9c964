"""Decodes a track and follows its time stamps, so that every sample comes out at its place in time."""

import statistics
import warnings
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from itertools import accumulate, chain, islice
from pathlib import Path
from typing import cast

import av
import numpy as np
from av.container import InputContainer

from diffbuf.files.containers import broken, has_picture, name_of
from diffbuf.files.padding import mend_one_page

SETTLING_SECONDS = 1  # that a decoder may need after a seek
UNSTAMPED = ("mp3", "aac", "loas", "ac3", "eac3")  # bare packets, whose stamps are FFmpeg's guesses

_JITTER_SECONDS = 0.015  # just under the shortest usual packet
_NOTABLE_GAP_SECONDS = 0.1
_LONGEST_GAP_SECONDS = 3600
_LONGEST_OVERLAP_SECONDS = 0.5  # stamps that go further back have started anew
_STATING_LENGTH = ("au", "ape", "mxf", "nistsphere", "tak", "tta", "wv")  # but no size in bytes
_CUT_ANYWHERE = ("mp3", "mpeg", "mpegts")  # broadcast formats, in which junk and half packets are usual


def shared_start_s(container: InputContainer) -> float | None:
    """When the first stream begins, if there are pictures or other tracks to stay in sync with."""
    alone = not has_picture(container) and len(container.streams.audio) == 1
    return None if alone else (container.start_time or 0) / av.time_base


def frames_in_time(path: Path, stream: av.AudioStream, start_s: float) -> Iterator[av.AudioFrame]:
    """The frames from ``start_s`` on, with silence in the gaps between them.

    Where frames overlap, a lone track keeps them all. Beside a picture or another track, sync comes first.
    """
    container = cast(InputContainer, stream.container)
    kind, frames = container.format.name.split(",")[0], _decode(path, stream)
    if not (first := next(frames, None)):
        return
    frames = chain([first], frames)
    if kind in UNSTAMPED or first.time is None:
        yield from frames
        return

    origin = first.time if (shared := shared_start_s(container)) is None else shared
    if shared is None and kind in ("mov", "matroska") and _JITTER_SECONDS < origin < _LONGEST_GAP_SECONDS:
        origin = 0  # these count from zero, where others begin at any clock time
    tick = float(stream.time_base or 0)
    stated_end = ((stream.start_time or 0) + (stream.duration or 0)) * tick
    if start_s > SETTLING_SECONDS:
        with suppress(av.FFmpegError):  # the stamps tell where reading goes on
            container.seek(int((origin + start_s - SETTLING_SECONDS) / tick), stream=stream)
        frames = _decode(path, stream)

    surplus, end = 0, stated_end
    for number, (frame, delay, end, is_last) in enumerate(_delays(frames, origin + start_s, start_s > 0)):
        if delay > _LONGEST_GAP_SECONDS or (number and delay > 0 and kind == "flac"):
            raise broken(path, container, f"damaged: its time stamps jump by {delay:,.1f} s")
        if number and delay > _NOTABLE_GAP_SECONDS:
            warnings.warn(f"{name_of(path)} has gaps in its audio, which become silence.", stacklevel=1)
        if delay > 0:
            yield from _silence(frame, round(delay * frame.sample_rate))
        elif not number or (shared is not None and -delay < _LONGEST_OVERLAP_SECONDS):
            surplus += round(-delay * frame.sample_rate)
        stop = frame.samples
        if (
            is_last
            and kind == "mov"
            and 0 < (padding := round((end - stated_end) * frame.sample_rate)) < stop
        ):
            stop -= padding  # PyAV 18 leaves it in
        if surplus < stop:
            yield _cut(frame, surplus, stop) if surplus or stop < frame.samples else frame
        surplus = max(surplus - stop, 0)
    if kind in _STATING_LENGTH and end < stated_end - _JITTER_SECONDS:
        raise broken(path, container)
    if kind == "flac" and not start_s and end < (stream.duration or 0) * tick - _JITTER_SECONDS:
        # A cut without encoding leaves the old header. A chance cut would have hit a frame.
        warnings.warn(f"{name_of(path)} holds less audio than its header says.", stacklevel=1)


def _decode(path: Path, stream: av.AudioStream) -> Iterator[av.AudioFrame]:
    container, decoder, first = cast(InputContainer, stream.container), stream.codec_context, None
    for other in container.streams:
        other.discard = av.stream.Discard.default if other is stream else av.stream.Discard.all
    if decoder.codec.lossless:
        decoder.options = {"err_detect": "crccheck+explode"}
    try:
        for packet in container.demux(stream):
            first = first or packet
            if decoder.name == "vorbis":
                mend_one_page(packet, first)
            try:
                yield from packet.decode()
            except av.InvalidDataError:
                if container.format.name in _CUT_ANYWHERE:
                    warnings.warn(
                        f"{name_of(path)} has data between its frames that is no audio.", stacklevel=1
                    )
                elif not (packet.is_corrupt and decoder.name.startswith("pcm")):  # half a sample at the end
                    raise
    except av.FFmpegError as error:
        raise broken(path, container, "truncated or damaged") from error


def _delays(
    frames: Iterator[av.AudioFrame], due: float, after_seek: bool
) -> Iterator[tuple[av.AudioFrame, float, float, bool]]:
    """Each frame, the seconds by which it is later than ``due``, its end, and whether it is the last.

    Single stamps jitter, so a delay counts only as far as the next frames bear it out.
    """
    ahead, is_first = deque(islice(frames, 1)), True

    def usual_delay() -> float:
        ahead.extend(islice(frames, 16 - len(ahead)))
        starts = accumulate((frame.samples / frame.sample_rate for frame in ahead), initial=due)
        return statistics.median(
            [f.time - at for f, at in zip(ahead, starts, strict=False) if f.time is not None] or [0]
        )

    while ahead:
        delay = 0 if ahead[0].time is None else ahead[0].time - due
        if is_first:
            delay = usual_delay() if after_seek else delay
        else:
            delay = statistics.median([0, delay, usual_delay()]) if abs(delay) > _JITTER_SECONDS else 0
            delay = delay if abs(delay) > _JITTER_SECONDS else 0
        frame, is_first = ahead.popleft(), False
        ahead.extend(islice(frames, not ahead))
        due += delay + frame.samples / frame.sample_rate
        yield frame, delay, due, not ahead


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
