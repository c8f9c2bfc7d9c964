"""Brings each frame to the level that the network was trained on."""

from collections import deque
from typing import Protocol

import numpy as np

from diffbuf.runtime.dsp.arrays import Floats, Spectra
from diffbuf.runtime.dsp.front_end import FrontEnd

LEVEL_TARGET = 2.0
LEVEL_FLOOR = 1e-4
LEVEL_RELEASE = 0.995
RECENT_FRAMES = 32
RECENT_HEADROOM = 10.0


class Level(Protocol):
    """The level of one channel, frame by frame."""

    def __call__(self, frames: Floats, spectra: Spectra) -> Floats:
        """What to divide each frame by, and to multiply its result with. Zero mutes the frame."""


class TrackedLevel:
    """A level that follows the loudest frame, with a slow release."""

    def __init__(self) -> None:
        self._held = 0.0
        self._recent: deque[float] = deque(maxlen=RECENT_FRAMES)

    def __call__(self, frames: Floats, spectra: Spectra) -> Floats:
        powers = np.vecdot(spectra, spectra).real / spectra.shape[1]
        levels: Floats = self.of_power(powers) * (powers > 0)
        return levels

    def of_power(self, powers: Floats) -> Floats:
        """The levels of the next frames, given the mean power of their bins."""
        levels, held, recent = [], self._held, self._recent
        for rms in np.maximum(np.sqrt(powers), LEVEL_FLOOR).tolist():
            held = rms if rms > LEVEL_RELEASE * held else LEVEL_RELEASE * held
            recent.append(rms)
            # The cap keeps one bang from pushing the next seconds of speech below the trained range.
            levels.append(held if held <= RECENT_HEADROOM * rms else min(held, RECENT_HEADROOM * max(recent)))
        self._held = held
        return np.array(levels, np.float32) / np.float32(LEVEL_TARGET)


class PeakSoFar:
    """The causal stand-in for the whole signal's peak."""

    def __init__(self) -> None:
        self._peak = np.float32(0)

    def __call__(self, frames: Floats, spectra: Spectra) -> Floats:
        peaks: Floats = np.maximum(np.maximum.accumulate(np.abs(frames).max(1)), self._peak)
        self._peak = peaks[-1]
        return peaks


class FixedLevel:
    """A level that is known in advance."""

    def __init__(self, level: float) -> None:
        self._level = level

    def __call__(self, frames: Floats, spectra: Spectra) -> Floats:
        return np.full(len(frames), self._level, np.float32)


def level_for(front_end: FrontEnd, peak: float | None) -> Level:
    if front_end.level == "tracker":
        return TrackedLevel()
    if front_end.level == "none":
        return FixedLevel(1.0)
    return PeakSoFar() if peak is None else FixedLevel(peak)
