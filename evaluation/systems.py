"""The systems that can be scored: the input, models, and other tools' output."""

import math
import statistics
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from scipy.signal import correlate

from diffbuf.evaluation.measures import SAMPLE_RATE, score
from diffbuf.files.pairing import Pair, find_recordings, fit_length, original_name, own_sample_rate, read_mono
from diffbuf.runtime import Enhancer
from diffbuf.runtime.dsp.arrays import Floats

FILES_AT_ONCE = 8
DELAY_PROBES = 9


class Input(NamedTuple):
    """A noisy recording."""

    name: str
    audio: Floats
    sample_rate: int


@dataclass(frozen=True)
class System:
    """Something that is scored. ``run`` maps recordings to its outputs."""

    name: str
    run: Callable[[Sequence[Input]], list[Floats]]
    latency_ms: float | None = None
    description: str | None = None


@dataclass(frozen=True)
class FileScores:
    system: str
    file: str
    values: dict[str, float]


UNPROCESSED = System("noisy", lambda inputs: [noisy.audio for noisy in inputs])


def model_system(enhancer: Enhancer, lookahead_frames: int | None = None) -> System:
    """The enhancer, at its own look-ahead or at another."""
    lookahead = enhancer.lookahead_frames if lookahead_frames is None else lookahead_frames

    def run(inputs: Sequence[Input]) -> list[Floats]:
        enhancer.lookahead_frames = lookahead
        return enhancer.enhance_many(
            [noisy.audio for noisy in inputs], [noisy.sample_rate for noisy in inputs]
        )

    enhancer.lookahead_frames = lookahead
    name = f"{enhancer.model_name} m={enhancer.frames_per_step} d={lookahead}"
    return System(name, run, enhancer.latency_ms, enhancer.describe())


def model_systems(models: Sequence[str], settings: dict[str, Any], sweep: Sequence[int] = ()) -> list[System]:
    """Each model with these arguments of ``Enhancer``, at each look-ahead of a rising ``sweep``."""
    if sweep:  # the longest look-ahead settles the frames per step, which then hold for the whole sweep
        settings = {**settings, "lookahead_frames": sweep[-1]}
    systems = []
    for model in list(dict.fromkeys(models)) or (None,):
        enhancer = Enhancer(model, **settings)
        systems += [model_system(enhancer, d) for d in sweep or [enhancer.lookahead_frames]]
    return systems


def folder_system(folder: Path, pairs: Sequence[Pair]) -> System:
    """The files that another tool made of the noisy ones, with that tool's delay removed."""
    names = {pair.name for pair in pairs}
    paths: dict[str, Path] = {}
    for name, path in find_recordings(folder).items():
        if (original := original_name(name, names)) and paths.setdefault(original, path) != path:
            raise ValueError(f"{paths[original]} and {path} are both versions of {original}. Keep one.")
    if missing := sorted(names - paths.keys()):
        raise ValueError(f"{folder} lacks {len(missing)} of the {len(names)} files, such as {missing[0]}.")
    delay_rate = max(SAMPLE_RATE, own_sample_rate(pairs[0].noisy))  # the top band needs it to the sample
    delay = statistics.median_low(
        _delay(
            read_mono(pair.clean, delay_rate, 0, 20),
            read_mono(paths[pair.name], delay_rate, 0, 20),
            delay_rate,
        )
        for pair in pairs[:: math.ceil(len(pairs) / DELAY_PROBES)]
    )
    if delay:
        warnings.warn(f"Removed a delay of {1000 * delay / delay_rate:g} ms from {folder}.", stacklevel=2)

    def read(noisy: Input) -> Floats:
        path, rate = paths[noisy.name], noisy.sample_rate
        audio = read_mono(path, rate)
        if abs(len(audio) - len(noisy.audio)) > rate:
            raise ValueError(f"The length of {path} is over a second away from that of the noisy file.")
        late = round(delay * rate / delay_rate)
        return fit_length(np.pad(audio, (max(0, -late), 0))[max(0, late) :], len(noisy.audio))

    return System(f"{folder}/", lambda inputs: list(map(read, inputs)))


def _delay(clean: Floats, output: Floats, longest: int) -> int:
    # Differencing flattens the spectrum, so that the peak is not dragged along by a high-pass filter.
    match = np.abs(correlate(np.diff(output, prepend=0), np.diff(clean, prepend=0)))
    lags = np.arange(len(match)) - (len(clean) - 1)
    return int(lags[np.argmax(match * (np.abs(lags) <= longest))]) if match.any() else 0


def score_systems(
    pairs: Sequence[Pair], systems: Sequence[System], mos: bool = True, reference: bool = True
) -> Iterator[FileScores]:
    """Score every system on every pair, a few at a time. Without ``reference``, no clean file is read."""
    for start in range(0, len(pairs), FILES_AT_ONCE):
        inputs, cleans = [], []
        for pair in pairs[start : start + FILES_AT_ONCE]:
            rate = max(SAMPLE_RATE, min(own_sample_rate(pair.clean), own_sample_rate(pair.noisy)))
            noisy = read_mono(pair.noisy, rate)
            cleans.append(clean := read_mono(pair.clean, rate) if reference else None)
            inputs.append(Input(pair.name, noisy if clean is None else fit_length(noisy, len(clean)), rate))
        for system in systems:
            for (name, noisy, rate), clean, output in zip(inputs, cleans, system.run(inputs), strict=True):
                yield FileScores(system.name, name, score(clean, noisy, output, mos, rate))
