import math
import subprocess
import sys

import numpy as np
import pytest
import support
from corpora import hiss, voice

from diffbuf.evaluation.measures import distillmos, energy_ratios, score
from diffbuf.evaluation.summary import Estimate


def test_energy_ratios_separate_leftover_noise_from_artefacts():
    speech, noise, artefact = np.sin(2 * np.pi * np.outer([100, 230, 470], np.arange(16000) / 16000))
    ratios = energy_ratios(speech, speech + noise, 3 * (speech + 0.1 * noise + 0.01 * artefact) + 0.2)
    assert ratios == pytest.approx({"si_sdr": -10 * math.log10(0.0101), "si_sir": 20, "si_sar": 40})


def test_every_measure_prefers_less_noise():
    clean = voice(0)
    noise, artefact = hiss(0, len(clean)), hiss(1, len(clean))
    worse, better = (
        score(clean, clean + noise, clean + g * (noise + artefact), mos=False) for g in (0.5, 0.01)
    )
    assert all(better[key] > worse[key] for key in ("pesq", "estoi", "si_sdr", "si_sir", "si_sar"))


@pytest.mark.filterwarnings("error")
def test_a_muted_output_gets_the_worst_score_and_is_not_left_out():
    clean = voice(0)
    values = score(clean, clean + hiss(0, len(clean)), np.zeros_like(clean), mos=False)
    assert (values["pesq"], values["si_sdr"]) == (1, -100)
    assert abs(values["estoi"]) < 0.1


@pytest.mark.parametrize("clean", [np.zeros(16000, np.float32), voice(0)[:100], voice(0)[:3000]])
def test_a_reference_without_speech_leaves_measures_undefined(clean):
    noisy = clean + hiss(0, len(clean))
    values = score(clean, noisy, noisy, mos=False)
    assert math.isnan(values["pesq"]) and math.isnan(values["estoi"])


def test_a_recording_with_more_utterances_than_pesq_can_hold_is_scored():
    burst = np.concatenate([hiss(0, 8000), np.zeros(8000, np.float32)])
    clean = np.tile(burst, 70)
    assert score(clean, clean, clean, mos=False)["pesq"] > 4.5


def test_distillmos_prefers_clean_speech_and_leaves_no_false_torchaudio():
    assert 1 <= distillmos(support.noisy_speech()) < distillmos(support.speech()) <= 5
    assert "torchaudio" not in sys.modules


def test_the_interval_is_students_t_over_defined_values():
    estimate = Estimate.of([1, 2, math.nan, 3])
    assert (estimate.mean, estimate.margin) == pytest.approx((2, 4.3027 / math.sqrt(3)), abs=1e-4)


def test_evaluation_does_not_import_torch():
    code = "import sys, diffbuf.evaluation.report; assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)
