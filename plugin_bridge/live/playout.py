"""The buffer between processing and the output device, which holds the delay constant."""

import math
import statistics
import threading

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from diffbuf.runtime.dsp.arrays import Floats
from diffbuf.runtime.dsp.sinc import sinc_table

TAPS, PHASES = 32, 4096
REVIEW_SECONDS = 0.25
"""How often the delay is compared with its target. Single callbacks are too irregular to go by."""
JUMP_SECONDS = 0.03
"""A larger error is removed at once, a smaller one by playing slightly faster or slower."""
TOLERATED_SECONDS = 0.003
"""Errors within this are left alone, so that devices on one clock get the samples unchanged."""
SETTLING_SECONDS = 5.0
SAME_GAP_SECONDS = 0.03


class Playout:
    """Plays each frame ``delay_frames`` after it was captured.

    Positions count the frames that the input device has delivered. The play position moves on whether
    or not its audio is ready: what comes late is lost rather than queued, so no backlog can form.
    The two devices' clocks never quite agree, so it moves at a slightly variable speed.
    """

    def __init__(self, sample_rate: int, channels: int, delay_frames: int) -> None:
        self.delay_frames = delay_frames
        self.error_frames = 0.0
        """How far the actual delay has been above ``delay_frames`` over the last few reviews."""
        self.dropouts = 0
        """Gaps and jumps in the output."""
        self._sample_rate = sample_rate
        self._filters = sinc_table(PHASES, TAPS // 2, beta=8.0)
        self._lock = threading.Lock()
        self._ring = np.zeros((channels, 2 * delay_frames + sample_rate), np.float32)
        self._written = 0
        self._position: float | None = None
        self._ignored_reviews = 2  # devices start with a burst, which would set the delay too high
        self._speed = 1.0
        self._errors: list[float] = []
        self._reviewed_frames = 0
        self._frames_since_gap = math.inf

    def write(self, position: int, block: Floats) -> None:
        """Store (channels, frames) that belong at ``position``. What was skipped becomes silence."""
        end = position + block.shape[1]
        with self._lock:
            if position > self._written:
                skipped = np.arange(max(self._written, position - self._ring.shape[1]), position)
                self._ring[:, skipped % self._ring.shape[1]] = 0
                self.note_gap()
            self._ring[:, np.arange(position, end) % self._ring.shape[1]] = block
            self._written = end

    def read(self, frames: int, captured: float) -> Floats:
        """The next (channels, frames) to play, now that the input has reached position ``captured``."""
        if self._position is None:
            self._errors.append(captured - self.delay_frames - self._reviewed_frames)
            block = np.zeros((len(self._ring), frames), np.float32)
        else:
            self._errors.append(captured - self.delay_frames - self._position)
            block = self._interpolate(self._position + self._speed * np.arange(frames))
            self._position += self._speed * frames
        self._reviewed_frames += frames
        self._frames_since_gap += frames
        if self._reviewed_frames >= REVIEW_SECONDS * self._sample_rate:
            self._review()
        return block

    def note_gap(self) -> None:
        """Count a dropout, unless it continues one."""
        if self._position is not None:
            self.dropouts += self._frames_since_gap > SAME_GAP_SECONDS * self._sample_rate
            self._frames_since_gap = 0

    def _interpolate(self, positions: NDArray[np.float64]) -> Floats:
        whole, phase = np.divmod((positions * PHASES).astype(np.int64), PHASES)
        needed = np.arange(whole[0] - TAPS // 2 + 1, whole[-1] + TAPS // 2 + 1)
        with self._lock:
            samples = self._ring.take(needed, axis=1, mode="wrap")
            missing = (needed >= self._written) | (needed < self._written - self._ring.shape[1])
        if missing.any():
            samples[:, missing] = 0
            self.note_gap()
        windows = sliding_window_view(samples, TAPS, axis=1)[:, whole - whole[0]]
        block: Floats = np.einsum("cft,ft->cf", windows, self._filters[phase])
        return block

    def _review(self) -> None:
        error = statistics.median(self._errors)
        # Where the output is broken anyway, a jump costs nothing more.
        limit_seconds = JUMP_SECONDS / 3 if self._frames_since_gap <= self._reviewed_frames else JUMP_SECONDS
        if self._ignored_reviews:
            self._ignored_reviews -= 1
        elif self._position is None:
            self._position = self._reviewed_frames + round(error)
        elif abs(error) > limit_seconds * self._sample_rate:
            self._position, self.error_frames = round(self._position + error), 0.0
            self.note_gap()
        else:
            self.error_frames += (error - self.error_frames) / 4
        excess_seconds = max(abs(self.error_frames) / self._sample_rate - TOLERATED_SECONDS, 0)
        self._speed = 1 + math.copysign(excess_seconds / SETTLING_SECONDS, self.error_frames)
        self._errors.clear()
        self._reviewed_frames = 0
