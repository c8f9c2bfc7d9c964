"""Polyphase resampling with a fixed look-ahead and no shift in time."""

import functools
import math
from fractions import Fraction
from typing import TypeVar

import numpy as np

from diffbuf.runtime.dsp.arrays import Floats
from diffbuf.runtime.dsp.sinc import sinc_table
from diffbuf.runtime.dsp.tape import Tape, windows

Count = TypeVar("Count", int, np.ndarray)

_ZERO_CROSSINGS = 16  # a side: 1 ms at 16 kHz
_KAISER_BETA = 7.0  # 70 dB of stop band
_LONGEST_PERIOD = 640  # that of 11,025 Hz, the longest among the usual rates
_SHORTEST_PERIOD = 16


def rate_ratio(rate: int, model_rate: int) -> Fraction:
    """``rate / model_rate``, as a ratio of small numbers, which bounds the filters' size.

    It is exact for the usual rates. For others the model hears the audio up to 0.08% fast or slow. The way
    back uses the same ratio, so the output stays aligned.
    """
    ratio = Fraction(*sorted((rate, model_rate))).limit_denominator(_LONGEST_PERIOD)
    return ratio if rate < model_rate else 1 / ratio


class Resampler:
    """A filter that makes ``ratio`` output samples of each input sample. It holds no signal.

    ``cutoff`` is a share of the lower rate's band.

    Attributes:
        half_width: The input samples that an output needs on each side.
    """

    def __init__(self, ratio: Fraction, cutoff: float = 1.0) -> None:
        repeats = math.ceil(_SHORTEST_PERIOD / min(ratio.numerator, ratio.denominator))
        self._outputs, self._inputs = repeats * ratio.numerator, repeats * ratio.denominator
        band = min(Fraction(1), ratio)
        self.half_width = 0 if ratio == 1 else math.ceil(_ZERO_CROSSINGS / band)
        if self.half_width:
            # One period of outputs is a matrix times the period's inputs and their margins.
            taps = sinc_table(self._outputs, self.half_width, _KAISER_BETA, cutoff * float(band))
            self._matrix = np.zeros((self._inputs + 2 * self.half_width, self._outputs), np.float32)
            for output in range(self._outputs):
                position, phase = divmod(output * self._inputs, self._outputs)
                self._matrix[position : position + 2 * self.half_width, output] = taps[phase]

    def available(self, inputs: int) -> int:
        """The outputs that this many inputs complete."""
        return max(0, -((self.half_width - inputs) * self._outputs // self._inputs))

    def needed(self, outputs: Count) -> Count:
        """The inputs that complete this many outputs."""
        inputs: Count = (outputs - 1) * self._inputs // self._outputs + self.half_width + 1
        return inputs

    def first_needed(self, output: int) -> int:
        """The earliest input that ``read`` looks at for outputs from this one on."""
        return output // self._outputs * self._inputs + 1 - self.half_width

    def read(self, tape: Tape, start: int, stop: int) -> Floats:
        """The outputs from ``start`` to ``stop`` of the (channels, samples) on ``tape``."""
        if not self.half_width:
            return tape.read(start, stop)
        skipped = start % self._outputs
        periods = max(1, -((start - stop - skipped) // self._outputs))
        known = tape.read(self.first_needed(start), min(tape.end, self.needed(stop + 1)))
        samples = np.zeros((len(known), periods * self._inputs + 2 * self.half_width), np.float32)
        samples[:, : known.shape[1]] = known
        # A product for each period gives the same bits however the input was cut, and starts no threads.
        out: Floats = windows(samples, len(self._matrix), self._inputs)[:, :, None] @ self._matrix
        return out.reshape(len(out), -1)[:, skipped : skipped + stop - start]


resampler = functools.lru_cache(16)(Resampler)
