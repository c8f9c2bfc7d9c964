"""The two diffusion processes that lead from clean speech (t = 0) to the noisy recording.

Given clean x0 and noisy y, the state at time t has mean x0 + mean_factor(t) (y - x0) and standard
deviation std(t). It moves with drift(t) (y - x) and with noise of strength diffusion(t).
"""

import math
from dataclasses import dataclass

import numpy as np

from diffbuf.runtime.dsp.arrays import Times


@dataclass(frozen=True)
class BBED:
    """Brownian bridge with an exponential diffusion coefficient, sqrt(c) k^t."""

    k: float = 2.6
    c: float = 0.08

    def __post_init__(self) -> None:
        if not (self.k > 0 and self.k != 1 and self.c > 0):
            raise ValueError(f"BBED needs k > 0, k != 1 and c (theta) > 0, not k={self.k}, c={self.c}.")

    def mean_factor(self, t: Times) -> Times:
        return t

    def drift(self, t: Times) -> Times:
        return 1 / (1 - t)

    def diffusion(self, t: Times) -> Times:
        return math.sqrt(self.c) * np.power(self.k, t)

    def std(self, t: Times) -> Times:
        from scipy.special import expi  # slow to import, and deterministic streams never get here

        log_k = math.log(self.k)
        integral = expi(2 * (t - 1) * log_k) - expi(-2 * log_k)
        bracket = self.k ** (2 * t) - 1 + t + 2 * self.k**2 * log_k * (1 - t) * integral
        return np.asarray(np.sqrt(np.maximum(self.c * (1 - t) * bracket, 0)))


@dataclass(frozen=True)
class OUVE:
    """Ornstein-Uhlenbeck process with exploding variance."""

    theta: float = 1.5
    sigma_min: float = 0.05
    sigma_max: float = 0.5

    def __post_init__(self) -> None:
        if not (self.theta > 0 and 0 < self.sigma_min < self.sigma_max):
            raise ValueError(f"OUVE needs theta > 0 and 0 < sigma_min < sigma_max, not {self}.")

    @property
    def _growth(self) -> float:
        return math.log(self.sigma_max / self.sigma_min)

    def mean_factor(self, t: Times) -> Times:
        return 1 - np.exp(-self.theta * t)

    def drift(self, t: Times) -> Times:
        return np.full_like(t, self.theta)

    def diffusion(self, t: Times) -> Times:
        return self.sigma_min * math.sqrt(2 * self._growth) * np.exp(self._growth * t)

    def std(self, t: Times) -> Times:
        spread = np.exp(2 * self._growth * t) - np.exp(-2 * self.theta * t)
        return np.asarray(self.sigma_min * np.sqrt(self._growth * spread / (self.theta + self._growth)))


SDES: dict[str, type[BBED] | type[OUVE]] = {"bbed": BBED, "ouve": OUVE}
