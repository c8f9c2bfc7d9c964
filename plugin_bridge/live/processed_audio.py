"""The chain's recent output, which one thread writes and another reads at any position and speed."""

import functools
import math
import threading

import numpy as np

from diffbuf.runtime.dsp.arrays import Floats
from diffbuf.runtime.dsp.sinc import sinc_table
from diffbuf.runtime.dsp.tape import Tape, windows

HALF_TAPS, PHASES = 16, 4096
PAUSE_SECONDS = 0.2
"""Longer than the silence inside a word."""
PAUSE_SHARE = 0.05
"""A pause stays below this share of the recent peak (-26 dB), or below ``SILENT_PEAK`` (-60 dB)."""
SILENT_PEAK = 0.001
PEAK_FADE_SECONDS = 10.0


class ProcessedAudio:
    """The latest ``kept_seconds`` of a signal. Positions count the frames that the input has delivered.

    Attributes:
        start: The first position that can be read.
        end: The position after the last one written.
    """

    def __init__(self, sample_rate: int, channels: int, kept_seconds: float) -> None:
        self.start = self.end = 0
        self._sample_rate, self._kept_frames = sample_rate, round(kept_seconds * sample_rate)
        self._filters = sinc_table(PHASES, HALF_TAPS, beta=8.0)
        self._lock = threading.Lock()
        self._new_tape = functools.partial(Tape, (channels, HALF_TAPS))
        self._tape = self._new_tape()
        self._recent_peak, self._sound_end = 0.0, 0

    def write(self, position: int, block: Floats, peak: float) -> None:
        """Store (channels, frames) whose largest magnitude is ``peak``. A skip drops all that came before."""
        frames = block.shape[1]
        fade = math.exp(-frames / self._sample_rate / PEAK_FADE_SECONDS)
        self._recent_peak = max(fade * self._recent_peak, peak)
        if peak > max(PAUSE_SHARE * self._recent_peak, SILENT_PEAK):
            self._sound_end = position + frames
        with self._lock:
            if position > self.end:
                self._tape, self.start = self._new_tape(), position
            self._tape.append(block)
            self._tape.forget(self._tape.end - self._kept_frames - HALF_TAPS)
            self.end = position + frames
            self.start = max(self.start, self.end - self._kept_frames)

    def is_pause_from(self, position: float) -> bool:
        """Whether all is quiet from a while before ``position`` to the end."""
        return position - self._sound_end >= PAUSE_SECONDS * self._sample_rate

    def spare_frames(self, position: float, frames: float) -> float:
        """The frames that are stored beyond those needed to read ``frames`` from ``position``."""
        return self.end - (position + frames + HALF_TAPS)

    def read(self, position: float, frames: int, speed: float = 1.0) -> Floats | None:
        """(channels, frames) from ``position`` on, or None unless all of them are stored."""
        first = math.floor(position)
        with self._lock:
            if first < self.start or self.spare_frames(position, speed * frames) < 0:
                return None
            on_tape = first - self.end + self._tape.end
            stop = on_tape + math.floor(position - first + speed * frames) + HALF_TAPS
            samples: Floats = self._tape.read(on_tape + 1 - HALF_TAPS, min(stop + 1, self._tape.end))
        if speed == 1 and position == first:
            return samples[:, HALF_TAPS - 1 :][:, :frames]
        offsets = position - first + speed * np.arange(frames)
        whole, phase = np.divmod((offsets * PHASES).astype(np.intp), PHASES)
        taps = windows(samples, 2 * HALF_TAPS, 1)[:, whole]
        block: Floats = np.einsum("cft,ft->cf", taps, self._filters.take(phase, axis=0))
        return block
