"""The SDEs' closed forms against numerical integration, and the reverse step against a known score."""

import numpy as np
import pytest
from scipy.integrate import solve_ivp
from support import snr_db

from diffbuf.runtime.backends.network import State
from diffbuf.runtime.buffer import Buffer, ReverseStep, advance
from diffbuf.runtime.config import ModelConfig
from diffbuf.runtime.sde import BBED, OUVE

SDES = [BBED(), BBED(k=0.5, c=0.3), BBED(k=10, c=0.01), OUVE(), OUVE(theta=4, sigma_min=0.01, sigma_max=1)]


@pytest.mark.parametrize("sde", SDES, ids=str)
def test_mean_and_variance_follow_from_drift_and_diffusion(sde):
    def slopes(t, moments):
        drift, diffusion = (function(np.array([t]))[0] for function in (sde.drift, sde.diffusion))
        return drift * (1 - moments[0]), diffusion**2 - 2 * drift * moments[1]

    times = np.linspace(0.03, 0.999, 16)
    mean_factor, variance = solve_ivp(slopes, (0, 0.999), (0, 0), t_eval=times, rtol=1e-10, atol=1e-13).y
    np.testing.assert_allclose(sde.mean_factor(times), mean_factor, rtol=1e-6)
    np.testing.assert_allclose(sde.std(times) ** 2, variance, rtol=1e-6)


class GaussianScore:
    """The true score if clean frames are Gaussian, with half the noisy ones as their mean."""

    SPREAD = 0.2

    def __init__(self, config):
        times = config.schedule()[:, None]
        self.mean_factor = config.sde.mean_factor(times)
        self.variance = config.sde.std(times) ** 2 + ((1 - self.mean_factor) * self.SPREAD) ** 2

    def run(self, xs, ys, states, calls):
        mean = (0.5 + 0.5 * self.mean_factor) * ys[0]
        return [(((mean - xs[0]) / self.variance).astype(np.float32), states[0])]


@pytest.mark.parametrize(("sde", "t_max"), [(BBED(), 0.99), (OUVE(theta=4), 1.0)], ids=str)
@pytest.mark.parametrize("noise_scale", [0, 1])
def test_score_matching_with_the_true_score_reaches_the_clean_distribution(sde, t_max, noise_scale):
    size = 100
    config = ModelConfig(
        sde=sde, step="dsm", buffer_frames=size, window_frames=size + 1, t_min=0.01, t_max=t_max
    )
    buffer = Buffer(ReverseStep(config, 1, noise_scale), State(), size - 1, seed=0)
    noisy = np.random.default_rng(0).standard_normal((2, size + 40, 256), np.float32)
    buffer.noisy.append(noisy)
    advance(GaussianScore(config), [buffer])
    clean, mean = buffer.clean.read(0, 40), noisy[:, :40] / 2
    if noise_scale:
        assert np.sqrt(2 * np.mean((clean - mean) ** 2)) == pytest.approx(GaussianScore.SPREAD, rel=0.04)
        assert np.sum(clean * mean) / np.sum(mean**2) == pytest.approx(1, abs=0.03)
    else:
        assert snr_db(mean, clean) > 30
