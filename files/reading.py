"""Recordings in: a track of any file or pipe, as blocks of float32 samples in their place in time."""

import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import chain, groupby
from pathlib import Path
from typing import cast

import av
import numpy as np
from av.container import InputContainer

from diffbuf.files.containers import audio_tracks, is_pipe, name_of, open_container
from diffbuf.files.parts import Part, find_parts
from diffbuf.files.timeline import frames_in_time
from diffbuf.runtime.dsp.arrays import Floats

BLOCK_SECONDS = 4.096  # 256 hops, so that a block is a whole number of the network's long calls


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
            tracks = audio_tracks(container)
            if not 1 <= track <= len(tracks):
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
            for block in _gather(frames_in_time(path, stream, start_s), rate, layout, size):
                empty = False
                yield block
        if empty:
            raise ValueError(f"{name_of(path)} holds no audio.")

    with open_track(parts[0] if parts else None) as first:
        shapes = [(_own_rate(s), s.codec_context.layout, _stated_seconds(s)) for s in streams()]
        rates, layouts, lengths = zip(*shapes, strict=True)
        rate, layout = max(rates), max(layouts, key=lambda layout: layout.nb_channels)
        yield Recording(path, parts, first, rate, layout, sum(lengths) or None, blocks())


def _own_rate(stream: av.AudioStream) -> int:
    """FFmpeg decodes Opus at 48 kHz, but an Ogg file's header knows if less went in."""
    head = (stream.codec_context.extradata or b"") if stream.container.format.name == "ogg" else b""
    rate = int.from_bytes(head[12:16], "little") if head.startswith(b"OpusHead") else 0
    return rate if rate in (8000, 12000, 16000, 24000) else stream.codec_context.sample_rate


def _stated_seconds(stream: av.AudioStream) -> float:
    if stream.duration and stream.time_base:
        return float(stream.duration * stream.time_base)
    return (cast(InputContainer, stream.container).duration or 0) / av.time_base


def _gather(
    frames: Iterator[av.AudioFrame], rate: int, layout: av.AudioLayout, size: int
) -> Iterator[Floats]:
    """Join a decoder's small frames into blocks, and convert those that are of another rate or layout."""
    for (own_layout, *_), run in groupby(frames, lambda f: (f.layout, f.format.name, f.sample_rate)):
        # FFmpeg would lower mono by 3 dB to spread it, and would let a mix-down pass full scale.
        wanted = own_layout if own_layout.nb_channels in (1, layout.nb_channels) else layout
        if own_layout.nb_channels > layout.nb_channels:
            warnings.warn(f"A stretch in {own_layout.name} is mixed down to {layout.name}.", stacklevel=1)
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
