"""Lengths and stretches of recordings, at a cost that does not grow with what lies before them."""

import functools
import math
from bisect import bisect_right
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import numpy as np

from diffbuf.files.containers import audio_tracks
from diffbuf.files.parts import Part, find_parts
from diffbuf.files.reading import Recording, open_recording
from diffbuf.files.timeline import SETTLING_SECONDS, UNSTAMPED
from diffbuf.runtime.audio import check_rate
from diffbuf.runtime.dsp.arrays import Floats

_REMEMBERED_FILES = 2**16
_LANDMARK_SECONDS = 10
_SHORT_SECONDS = 5


class _Source(NamedTuple):
    """A part of a file as it is now, which is what the caches go by."""

    path: Path
    changed_ns: int
    part: Part


class _Survey(NamedTuple):
    seconds: float
    landmarks: list[tuple[float, int]]
    """The times and bytes at which decoding may begin. Empty if the time stamps serve for seeking."""


def duration(path: Path) -> float:
    """The length in seconds."""
    return sum(_survey(source).seconds for source in _sources(path))


def own_sample_rate(path: Path) -> int:
    """The rate at which a recording is stored, from its header."""
    with _open(path, Part(0, path.stat().st_size)) as recording:
        return recording.sample_rate


def read_mono(path: Path, sample_rate: int, start_s: float = 0, seconds: float | None = None) -> Floats:
    """A recording or a stretch of it, with its channels averaged, at ``sample_rate``."""
    from scipy.signal import resample_poly  # slow to import, and file jobs need only ``duration``

    pieces, left_s = [np.zeros(0, np.float32)], math.inf if seconds is None else seconds
    for source in _sources(path):
        if start_s and start_s >= _survey(source).seconds:
            start_s -= _survey(source).seconds
            continue
        audio, rate = _read_part(source, start_s, left_s)
        if not np.isfinite(audio).all():
            raise ValueError(f"{path} holds samples that are NaN or infinite.")
        pieces.append(resample_poly(audio, sample_rate, rate, window=("kaiser", 8.0)))
        start_s, left_s = 0, left_s - len(audio) / rate
        if left_s < 1 / rate:
            break
    return np.concatenate(pieces, dtype=np.float32)


def _read_part(source: _Source, start_s: float, seconds: float) -> tuple[Floats, int]:
    part, seek_s, skip_s = source.part, start_s, 0.0
    if start_s and (landmarks := _survey(source).landmarks):
        index = max(bisect_right(landmarks, (start_s - SETTLING_SECONDS,)) - 1, 0)
        part, seek_s, skip_s = part._replace(start=landmarks[index][1]), 0, start_s - landmarks[index][0]
        seconds = min(
            seconds, _survey(source).seconds - start_s
        )  # only the header knows of the end's padding
    with _open(source.path, part, seek_s) as recording:
        rate, blocks = recording.sample_rate, [np.zeros(0, np.float32)]
        first, at = round(skip_s * rate), 0
        stop = first + round(min(seconds * rate, 2**62))
        for block in recording.blocks:
            blocks.append(block[:, max(first - at, 0) : stop - at].sum(0) / len(block))
            if (at := at + block.shape[1]) >= stop:
                break
    return np.concatenate(blocks), rate


@contextmanager
def _open(path: Path, part: Part, start_s: float = 0) -> Iterator[Recording]:
    with open_recording(path, part=part, start_s=start_s) as recording:
        if len(audio_tracks(recording.container)) > 1:
            raise ValueError(f"{path} has several audio tracks. Save each as a file of its own.")
        try:
            check_rate(recording.sample_rate)
        except ValueError as error:
            raise ValueError(f"{path}: {error}") from error
        yield recording


def _sources(path: Path) -> list[_Source]:
    return _find_sources(path.absolute(), path.stat().st_mtime_ns, path.stat().st_size)


@functools.lru_cache(_REMEMBERED_FILES)
def _find_sources(path: Path, changed_ns: int, size: int) -> list[_Source]:
    return [_Source(path, changed_ns, part) for part in find_parts(path)]


@functools.lru_cache(_REMEMBERED_FILES)
def _survey(source: _Source) -> _Survey:
    path, _, part = source
    with _open(path, part) as recording:
        kind, stated = recording.container.format.name, recording.stated_seconds or 0
        if (
            kind in ("wav", "aiff")
            and recording.stream.codec_context.name[:3] == "pcm"
            and stated
            and not part.unfinished
        ):
            return _Survey(stated, [])
        if kind in UNSTAMPED and stated > _SHORT_SECONDS:
            return _walk_packets(recording, part)
        # The stamps of broadcast streams may start anew, so those cannot be measured by their end.
        if stated > _SHORT_SECONDS and kind not in ("mpeg", "mpegts"):
            with _open(path, part, stated - SETTLING_SECONDS) as end:
                if last_s := _seconds_left(end):
                    return _Survey(stated - SETTLING_SECONDS + last_s, [])
        seconds = _seconds_left(recording)
    seeks = kind not in UNSTAMPED and (not stated or abs(seconds - stated) < 0.1)
    return _Survey(seconds, [] if seeks else [(0, part.start)])


def _seconds_left(recording: Recording) -> float:
    return sum(block.shape[1] for block in recording.blocks) / recording.sample_rate


def _walk_packets(recording: Recording, part: Part) -> _Survey:
    """FFmpeg seeks in bare packets by reading all before, each time. This does it once."""
    stream, landmarks = recording.stream, [(0.0, part.start)]
    tick, ticks = float(stream.time_base or 0), -(stream.start_time or 0)
    for packet in recording.container.demux(stream):
        if packet.pos is not None and ticks * tick > landmarks[-1][0] + _LANDMARK_SECONDS:
            landmarks.append((ticks * tick, part.start + packet.pos))
        ticks += packet.duration or 0
    # An MP3 starts late if it has a header, which also knows the padding at its end.
    stated = recording.stated_seconds if stream.start_time else None
    return _Survey(stated if stated and 0 <= ticks * tick - stated < 0.5 else ticks * tick, landmarks)
