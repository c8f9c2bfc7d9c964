import tracemalloc
from fractions import Fraction

import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from support import snr_db

from diffbuf.runtime.dsp.resample import Resampler, rate_ratio
from diffbuf.runtime.dsp.tape import Tape


@pytest.mark.parametrize(
    "rate", [8000, 11025, 12000, 22050, 24000, 32000, 44100, 48000, 88200, 176400, 352800]
)
def test_the_usual_rates_are_exact(rate):
    assert rate_ratio(rate, 16000) == Fraction(rate, 16000)


@given(rate=st.integers(4000, 384000))
@example(rate=383999)
@example(rate=16012)
@example(rate=4001)
def test_every_rate_is_close_cheap_and_comes_back_aligned(rate):
    ratio = rate_ratio(rate, 16000)
    assert abs(ratio * 16000 / rate - 1) < 8e-4
    tracemalloc.start()
    stages = Resampler(1 / ratio), Resampler(ratio)
    assert tracemalloc.get_traced_memory()[1] < 30e6
    tracemalloc.stop()
    signal = tone = (np.hanning(rate // 8) * np.sin(2 * np.pi * 1000 * np.arange(rate // 8) / rate))[None]
    for stage in stages:
        (tape := Tape((1, stage.half_width))).append(signal)
        signal = stage.read(tape, 0, stage.available(tape.end))
    assert snr_db(tone[:, : signal.shape[1]], signal) > 60
