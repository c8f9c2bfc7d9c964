"""The band above the model's."""

import numpy as np
import pytest
from scipy.signal import resample
from support import level_db, noise, snr_db, speech, write_gain_model
from voices import band

from diffbuf.runtime import Enhancer
from diffbuf.runtime.config import ModelConfig
from diffbuf.runtime.dsp.front_end import FrontEnd

RATES = [32000, 44100, 48000, 96000]


@pytest.fixture(scope="module", params=["small", "base"])
def enhancer(request):
    return Enhancer(request.param, "cpu", threads=1, offline=request.param == "base")


def spoken(audio, rate):
    return audio[int(0.8 * rate) : int(2.6 * rate)]


@pytest.mark.parametrize(("rate", "hz"), [(48000, 12000), (44100, 9100), (96000, 15625)])
def test_a_whine_falls_under_speech(enhancer, rate, hz):
    turning = np.exp(2j * np.pi * hz * np.arange(len(speech(rate))) / rate)
    out = enhancer.enhance(speech(rate) + 0.01 * turning.real, rate)
    assert abs(np.mean(spoken(out / turning, rate))) < 0.005 * 10 ** (-18 / 20)


@pytest.mark.parametrize("rate", RATES)
@pytest.mark.parametrize("level", [0.002, 0.03])
def test_hiss_above_a_voice_that_ends_at_8_khz_falls(enhancer, rate, level):
    voice = resample(speech()[:48000], 3 * rate)
    noisy = voice + noise(len(voice), level=level)
    before, after = (level_db(band(x, 9500, 15000, rate)) for x in (noisy, enhancer.enhance(noisy, rate)))
    assert after < before - 25


@pytest.mark.parametrize("rate", [22050, *RATES])
def test_clean_treble_comes_through(enhancer, rate):
    clean = speech(rate)[: 3 * rate]
    assert snr_db(*(band(x, 8000, 10800, rate) for x in (clean, enhancer.enhance(clean, rate)))) > 20


def test_noisy_treble_gains_and_the_level_does_not_matter(enhancer):
    clean = speech(48000)
    noisy = clean + noise(len(clean), level=0.02)
    out = enhancer.enhance(noisy, 48000)
    wanted, before, after = (band(x, 8500, 23000, 48000) for x in (clean, noisy, out))
    assert snr_db(wanted, after) > max(snr_db(wanted, before) + 10, 5)
    assert (
        snr_db(
            band(out, 8500, 23000, 48000),
            band(32 * enhancer.enhance(noisy / 32, 48000), 8500, 23000, 48000),
        )
        > 30
    )


@pytest.mark.parametrize("rate", [8000, 22050, 48000])
@pytest.mark.parametrize(
    "front_end", [FrontEnd(), FrontEnd(24000, 638, 160), FrontEnd(16000, 63, 50)], ids=str
)
def test_a_flat_model_gives_a_flat_response_with_no_seam(tmp_path, front_end, rate):
    path = write_gain_model(tmp_path / "half.onnx", 0.5**0.5, ModelConfig(front_end))
    audio = noise(rate // 2)
    assert snr_db(audio / 2, Enhancer(path, "cpu", 1, 0).enhance(audio, rate)) > 80
