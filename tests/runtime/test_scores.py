"""Each bundled model's scores on the included sample, so that no change to its sound passes unnoticed."""

import pytest
from support import noisy_speech, speech

from diffbuf.evaluation.measures import score
from diffbuf.runtime import Enhancer

TOLERANCES = {"pesq": 0.02, "estoi": 0.002, "si_sdr": 0.05, "top_snr": 0.1}
# The model and its frames per step, and their scores in the order above.
PINNED = {
    ("base", 16): (2.557, 0.8773, 18.54, 13.21),
    ("base", 4): (2.594, 0.8784, 18.52, 13.21),
    ("small", 16): (2.582, 0.8745, 18.43, 13.18),
    ("small", 4): (2.626, 0.8748, 18.43, 13.20),
    ("live", 2): (2.563, 0.8719, 18.44, 13.21),
}


@pytest.mark.parametrize(("precision", "leeway"), [("fp32", 1), ("int8", 3)])
@pytest.mark.parametrize(("model", "frames_per_step"), PINNED)
def test_the_scores_are_the_pinned_ones(model, frames_per_step, precision, leeway):
    clean, noisy = speech(48000), noisy_speech(48000)
    out = Enhancer(model, "cpu", frames_per_step, precision=precision).enhance(noisy, 48000)
    scores = score(clean, noisy, out, mos=False, sample_rate=48000)
    for (name, tolerance), pinned in zip(TOLERANCES.items(), PINNED[model, frames_per_step], strict=True):
        assert scores[name] == pytest.approx(pinned, abs=leeway * tolerance), scores
