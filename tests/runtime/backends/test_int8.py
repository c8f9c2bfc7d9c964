"""8-bit convolutions: when they are chosen, and that nothing but the audio decides their output."""

import numpy as np
import pytest
from support import STORED, in_blocks, noisy_speech, snr_db, speech

from diffbuf.runtime import Enhancer
from diffbuf.runtime.backends import calibration, devices
from diffbuf.runtime.model_file import BUNDLED, locate


@pytest.mark.parametrize("faster", [False, True])
def test_only_the_bundled_models_default_to_int8_and_only_where_it_is_faster(monkeypatch, faster):
    monkeypatch.setattr(devices, "int8_is_faster", lambda: faster)
    assert Enhancer("small", "cpu").precision == ("int8" if faster else "fp32")
    assert Enhancer("small", "cpu", noise_scale=1).precision == "fp32"
    assert Enhancer(locate("small"), "cpu").precision == "fp32"


@pytest.mark.parametrize("model", BUNDLED)
def test_the_stored_calibration_sounds_like_fp32(model, monkeypatch):
    monkeypatch.setattr(calibration, "RangeRecorder", None)  # nothing is measured while loading
    audio, clean = noisy_speech()[:44000], speech()[:44000]
    exact, out = (
        Enhancer(model, "cpu", precision=p, offline=True).enhance(audio, 16000) for p in ("fp32", "int8")
    )
    assert 30 < snr_db(exact, out) < 80
    assert snr_db(clean, out) > snr_db(clean, exact) - 0.2


def test_a_file_without_a_calibration_is_calibrated_while_loading(uncalibrated_small):
    audio = noisy_speech()[:32000]
    exact, out = (
        Enhancer(uncalibrated_small, "cpu", precision=p).enhance(audio, 16000) for p in ("fp32", "int8")
    )
    assert 25 < snr_db(exact, out) < 80


def test_a_file_of_format_1_runs():
    audio = noisy_speech()[4000:8000]
    exact, out = (
        Enhancer(STORED / "format1.onnx", "cpu", precision=p).enhance(audio, 16000) for p in ("fp32", "int8")
    )
    assert snr_db(exact, out) > 25


def test_the_calibration_in_a_file_of_format_2_still_serves(monkeypatch):
    monkeypatch.setattr(calibration, "RangeRecorder", None)
    audio = np.sin(np.arange(2000.0) ** 2 / 3000)
    out = Enhancer(STORED / "format2.onnx", "cpu", precision="int8").enhance(audio, 16000)
    assert 15 < snr_db(np.load(STORED / "format2_output.npy"), out) < 80


@pytest.mark.parametrize("rate", [8000, 16000, 44100, 48000])
@pytest.mark.parametrize("offline", [False, True])
def test_blocks_threads_and_other_streams_do_not_change_the_output(rate, offline):
    one, three = (Enhancer("small", precision="int8", threads=n, offline=offline) for n in (1, 3))
    audio = noisy_speech(rate)[: 3 * rate // 2]
    expected = one.enhance(audio, rate)
    assert snr_db(expected, in_blocks(three.stream(rate), audio, [1, 333, 0, 9000, 480])) > 120
    assert snr_db(expected, three.enhance_many([audio[::-1], audio], [rate] * 2)[1]) > 120
    assert np.array_equal(expected, three.enhance(audio, rate))
