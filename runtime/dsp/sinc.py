"""Kaiser-windowed sinc filters, which read a signal between its samples."""

import numpy as np

from diffbuf.runtime.dsp.arrays import Floats


def sinc_table(phases: int, half_width: int, beta: float, band: float = 1.0) -> Floats:
    """One filter for each of ``phases`` equal fractions of a sample, (phases, 2 * half_width).

    Row p, applied to the samples from i - half_width + 1 to i + half_width, gives the signal at
    i + p / phases. ``band`` is the cut-off over half the sample rate, and ``beta`` shapes the window.
    """
    distance = np.arange(1 - half_width, half_width + 1) - np.arange(phases)[:, None] / phases
    taps = np.sinc(band * distance) * np.i0(beta * np.sqrt(1 - (distance / half_width) ** 2))
    return np.asarray(taps / taps.sum(1, keepdims=True), np.float32)
