"""Polyphase resampling with a fixed look-ahead and no shift in time."""

import functools
import math
from collections.abc import Iterator

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from diffbuf.runtime.dsp.arrays import Floats
from diffbuf.runtime.dsp.sinc import sinc_table
from diffbuf.runtime.dsp.tape import Tape

_ZERO_CROSSINGS = 16  # a side: 1 ms at 16 kHz
_KAISER_BETA = 7.0  # 70 dB of stop band
_PIECE = 2048  # outputs at a time, which keeps their windows in the cache


class Resampler:
    """Output sample j lies at input position j * source / target. It holds no signal, so streams share it."""

    def __init__(self, source: int, target: int) -> None:
        common = math.gcd(source, target)
        self._up, self._down = target // common, source // common
        band = min(1.0, target / source)
        self.reach = 0 if source == target else math.ceil(_ZERO_CROSSINGS / band)
        """The input samples that an output needs on each side."""
        # The pattern repeats after `up` outputs. Written out for a piece more, any piece is one slice of it.
        self._offsets, phases = np.divmod(np.arange(self._up + _PIECE, dtype=np.int64) * self._down, self._up)
        if self.reach:
            self._taps = sinc_table(self._up, self.reach, _KAISER_BETA, band)[phases]

    def position(self, index: int) -> int:
        """The input sample at or just before an output sample."""
        return index * self._down // self._up

    def available(self, inputs: int) -> int:
        """The outputs that this many inputs complete."""
        return max(0, -((self.reach - inputs) * self._up // self._down))

    def needed(self, outputs: int) -> int:
        """The inputs that complete this many outputs."""
        return self.position(outputs - 1) + self.reach + 1

    def read(self, tape: Tape, start: int, stop: int) -> Floats:
        """The outputs from ``start`` to ``stop`` of the signal on ``tape``; at least one."""
        if not self.reach:
            return tape.read(start, stop)
        first = self.position(start) + 1 - self.reach
        windows = sliding_window_view(tape.read(first, self.needed(stop)), 2 * self.reach)
        out = np.empty(stop - start, np.float32)
        for piece, positions, pattern in self._pieces(start, stop):
            np.vecdot(windows[positions], self._taps[pattern], out=out[piece])
        return out

    def hold(self, tape: Tape, start: int, stop: int) -> Floats:
        """``read`` without a filter, for a signal that changes slowly."""
        values = tape.read(self.position(start), tape.end)
        return np.concatenate([values[positions] for _, positions, _ in self._pieces(start, stop)])

    def _pieces(self, start: int, stop: int) -> Iterator[tuple[slice, np.ndarray, slice]]:
        """Each piece's outputs and their input positions, both counted from ``start``, and its taps."""
        for at in range(start, stop, _PIECE):
            count, (periods, phase) = min(_PIECE, stop - at), divmod(at, self._up)
            pattern = slice(phase, phase + count)
            positions = self._offsets[pattern] + (periods * self._down - self.position(start))
            yield slice(at - start, at - start + count), positions, pattern


resampler = functools.lru_cache(16)(Resampler)
