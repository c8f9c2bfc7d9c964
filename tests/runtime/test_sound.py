"""What the bundled models do to speech, noise and awkward input."""

import numpy as np
import pytest
from support import level_db, noise, noisy_speech, snr_db, speech
from voices import band, held_note, lost_share, whispered

from diffbuf.runtime import Enhancer
from diffbuf.runtime.model_file import BUNDLED


@pytest.fixture(scope="module", params=BUNDLED)
def enhancer(request):
    return Enhancer(request.param, "cpu", threads=1, offline=request.param != "small")


def pause(audio, rate):
    return audio[int(2.95 * rate) : int(3.3 * rate)]


@pytest.mark.parametrize("rate", [8000, 16000, 48000])
def test_noise_falls_and_speech_stays(enhancer, rate):
    clean = speech(rate)
    noisy = clean + noise(len(clean), level=0.04)
    out = enhancer.enhance(noisy, rate)
    assert snr_db(clean, out) > snr_db(clean, noisy) + 6
    assert level_db(pause(out, rate)) < level_db(pause(noisy, rate)) - 20


def test_clean_speech_keeps_its_upper_band_and_its_onsets(enhancer):
    clean = speech(48000)
    out = enhancer.enhance(clean, 48000)
    assert snr_db(clean, out) > 25
    assert level_db(band(out, 9000, 23000, 48000)) > level_db(band(clean, 9000, 23000, 48000)) - 1
    # The first sentence starts with a burst. The second starts 20 dB below its vowel, much like a noise.
    for silence_ends, first_loss_db in ((0, 1), (3 * 48000, 8)):
        start = silence_ends + np.argmax(np.abs(clean[silence_ends:]) > 0.01)
        for part, loss_db in (
            (np.s_[start : start + 1920], first_loss_db),
            (np.s_[start + 1920 : start + 3840], 1),
        ):
            assert level_db(out[part]) > level_db(clean[part]) - loss_db


@pytest.mark.parametrize(
    ("voice", "snr"),
    [
        pytest.param(lambda: held_note(220), 25, id="low note"),
        pytest.param(lambda: held_note(660), 25, id="high note"),
        pytest.param(lambda: whispered(speech()[:46000]), 25, id="whisper"),
        pytest.param(lambda: band(speech()[:46000], 300, 3000), 75, id="radio"),
        pytest.param(lambda: speech(10000), 25, id="high voice"),
    ],
)
def test_unusual_voices_are_kept(enhancer, voice, snr):
    assert lost_share(enhancer.enhance, voice(), snr) <= 0.05


def test_pauses_do_not_go_dead(enhancer):
    noisy = noisy_speech()
    assert level_db(pause(enhancer.enhance(noisy, 16000), 16000)) > level_db(pause(noisy, 16000)) - 41


def test_the_stereo_image_stays_and_opposite_phases_do_not_cancel(enhancer):
    clean = np.outer([1, 0.5, -1], speech()[:44000]).astype(np.float32)
    out = enhancer.enhance(clean + noise(clean.shape, level=0.01), 16000)
    np.testing.assert_allclose(out @ clean[0] / (clean[0] @ clean[0]), [1, 0.5, -1], atol=0.04)


@pytest.mark.parametrize("gain", [1 / 64, 8])
def test_level_does_not_matter(enhancer, gain):
    audio = noisy_speech()[:32000]
    assert snr_db(enhancer.enhance(audio, 16000), enhancer.enhance(audio * gain, 16000) / gain) > 80


def test_clipped_input_is_not_made_worse(enhancer):
    clipped = np.clip(8 * speech()[:44000], -1, 1)
    out = enhancer.enhance(clipped, 16000)
    assert snr_db(clipped, out) > 15
    assert np.abs(out).max() < 1.5


@pytest.mark.parametrize("rate", [16000, 48000])
def test_digital_silence_gives_silence_and_does_no_harm(enhancer, rate):
    noisy, clean = noisy_speech(rate)[: 2 * rate], speech(rate)[: 2 * rate]
    out = enhancer.enhance(np.concatenate([np.zeros(4 * rate, np.float32), noisy]), rate)
    assert not out[: int(3.9 * rate)].any()
    assert snr_db(clean, out[4 * rate :]) > snr_db(clean, enhancer.enhance(noisy, rate)) - 1


@pytest.mark.parametrize("value", [np.nan, -np.inf, 1e300, 1e6, 100])
def test_speech_is_normal_soon_after_a_glitch(enhancer, value):
    audio = noisy_speech()[:44000].astype(np.float64)
    expected = enhancer.enhance(audio, 16000)
    audio[12000:12050] = value
    with pytest.warns(RuntimeWarning, match="count as zero"):
        out = enhancer.enhance(audio, 16000)
    assert np.abs(out).max() < 1
    assert snr_db(expected[28000:], out[28000:]) > 35


def test_speech_is_clean_a_second_after_the_loudest_valid_bang(enhancer):
    audio, clean = noisy_speech(), speech()
    usual = snr_db(clean[28000:], enhancer.enhance(audio, 16000)[28000:])
    audio[12000:12050] = 30
    assert snr_db(clean[28000:], enhancer.enhance(audio, 16000)[28000:]) > usual - 1
