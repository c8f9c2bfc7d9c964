"""Scoring systems on paired recordings."""

import math
import statistics
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from scipy.signal import correlate
from scipy.stats import t as student_t

from diffbuf.evaluation.measures import SAMPLE_RATE, score
from diffbuf.files.pairing import Pair, find_recordings, fit_length, original_name, read_mono
from diffbuf.runtime import Enhancer
from diffbuf.runtime.dsp.arrays import Floats

FILES_AT_ONCE = 8
DELAY_PROBES = 9
LONGEST_DELAY = SAMPLE_RATE


@dataclass(frozen=True)
class System:
    """Something that is scored. ``run`` maps pairs and their noisy audio to its outputs."""

    name: str
    run: Callable[[Sequence[Pair], list[Floats]], list[Floats]]
    latency_ms: float | None = None


@dataclass(frozen=True)
class FileScores:
    system: str
    file: str
    values: dict[str, float]


@dataclass(frozen=True)
class Estimate:
    """A mean over files, and the half-width of its 95% confidence interval."""

    mean: float
    margin: float

    @classmethod
    def of(cls, values: Iterable[float]) -> "Estimate":
        defined = [value for value in values if not math.isnan(value)]
        if len(defined) < 2:
            return cls(defined[0] if defined else math.nan, math.nan)
        error = statistics.stdev(defined) / math.sqrt(len(defined))
        return cls(statistics.fmean(defined), float(student_t.ppf(0.975, len(defined) - 1)) * error)


@dataclass(frozen=True)
class Summary:
    system: System
    files: int
    values: dict[str, Estimate]


UNPROCESSED = System("noisy", lambda pairs, noisy: noisy)


def model_system(enhancer: Enhancer, lookahead_frames: int | None = None) -> System:
    """The enhancer, at its own look-ahead or at another."""
    lookahead = enhancer.lookahead_frames if lookahead_frames is None else lookahead_frames

    def run(pairs: Sequence[Pair], noisy: list[Floats]) -> list[Floats]:
        enhancer.lookahead_frames = lookahead
        return enhancer.enhance_many(noisy, [SAMPLE_RATE] * len(noisy))

    enhancer.lookahead_frames = lookahead
    name = f"{enhancer.model_name} m={enhancer.frames_per_step} d={lookahead}"
    return System(name, run, enhancer.latency_ms)


def folder_system(folder: Path, pairs: Sequence[Pair]) -> System:
    """The files that another tool made of the noisy ones, with that tool's delay removed."""
    names = {pair.name for pair in pairs}
    paths: dict[str, Path] = {}
    for name, path in find_recordings(folder).items():
        if (original := original_name(name, names)) and paths.setdefault(original, path) != path:
            raise ValueError(f"{paths[original]} and {path} are both versions of {original}. Keep one.")
    if missing := sorted(names - paths.keys()):
        raise ValueError(f"{folder} lacks {len(missing)} of the {len(names)} files, such as {missing[0]}.")
    delay = statistics.median_low(
        _delay(
            read_mono(pair.clean, SAMPLE_RATE, seconds=20), read_mono(paths[pair.name], SAMPLE_RATE, 0, 20)
        )
        for pair in pairs[:: math.ceil(len(pairs) / DELAY_PROBES)]
    )
    if delay:
        warnings.warn(f"Removed a delay of {1000 * delay / SAMPLE_RATE:g} ms from {folder}.", stacklevel=2)

    def read(path: Path, length: int) -> Floats:
        audio = read_mono(path, SAMPLE_RATE)
        if abs(len(audio) - length) > LONGEST_DELAY:
            raise ValueError(f"The length of {path} is over a second away from that of the noisy file.")
        return fit_length(np.pad(audio, (max(0, -delay), 0))[max(0, delay) :], length)

    def run(pairs: Sequence[Pair], noisy: list[Floats]) -> list[Floats]:
        return [read(paths[pair.name], len(audio)) for pair, audio in zip(pairs, noisy, strict=True)]

    return System(f"{folder}/", run)


def _delay(clean: Floats, output: Floats) -> int:
    # Differencing flattens the spectrum, so that the peak is not dragged along by a high-pass filter.
    match = np.abs(correlate(np.diff(output, prepend=0), np.diff(clean, prepend=0)))
    lags = np.arange(len(match)) - (len(clean) - 1)
    return int(lags[np.argmax(match * (np.abs(lags) <= LONGEST_DELAY))]) if match.any() else 0


def score_systems(pairs: Sequence[Pair], systems: Sequence[System], mos: bool = True) -> Iterator[FileScores]:
    """Score every system on every pair, a few files at a time."""
    for start in range(0, len(pairs), FILES_AT_ONCE):
        group = pairs[start : start + FILES_AT_ONCE]
        clean = [read_mono(pair.clean, SAMPLE_RATE) for pair in group]
        noisy = [
            fit_length(read_mono(p.noisy, SAMPLE_RATE), len(c)) for p, c in zip(group, clean, strict=True)
        ]
        for system in systems:
            for pair, c, n, output in zip(group, clean, noisy, system.run(group, noisy), strict=True):
                yield FileScores(system.name, pair.name, score(c, n, output, mos))


def summarise(scores: Sequence[FileScores], systems: Sequence[System]) -> list[Summary]:
    """Each system's means over the files."""
    if undefined := sorted({row.file for row in scores if any(map(math.isnan, row.values.values()))}):
        warnings.warn(
            f"{len(undefined)} clean files, such as {undefined[0]}, hold too little speech for some measures "
            "and are left out of those means.",
            stacklevel=2,
        )
    summaries = []
    for system in systems:
        rows = [row.values for row in scores if row.system == system.name]
        summaries.append(
            Summary(system, len(rows), {k: Estimate.of(row[k] for row in rows) for k in rows[0]})
        )
    return summaries
