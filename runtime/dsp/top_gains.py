"""The gains of the top band: a small recurrent network that follows what the model does below it.

Frequencies are those for a model at 16 kHz, and scale with its rate.
scripts/train_top_band.py makes the weights.
"""

import functools
from pathlib import Path

import numpy as np

from diffbuf.runtime.dsp.arrays import Floats, Spectra
from diffbuf.runtime.dsp.bands import FadingSum, averaging, by_frame, triangles
from diffbuf.runtime.dsp.stft import power_of

WEIGHTS = Path(__file__).with_name("top_band.npz")
GUIDE_HZ = np.array([200, 700, 1500, 2500, 3500, 4500, 5300, 6000, 6700, 7400])
"""The centres of the bands in which the model is watched."""
BAND_HZ = np.geomspace(6400, 21000, 20)
LOWEST_HZ, HIGHEST_HZ = 5800, 22000
FEATURES = 4 * len(BAND_HZ) + 4 * len(GUIDE_HZ) + 1
FLOOR = 1e-7
"""The least power that counts, relative to the level."""
_STEADY_KEEP = 0.98  # 0.4 s
_NOISE_KEEP = 0.993  # 1.1 s


class TopFeatures:
    """What the network is told about the bins at ``hz``."""

    def __init__(self, hz: np.ndarray) -> None:
        self.bands = triangles(hz, BAND_HZ)
        self._averaging = averaging(self.bands * (hz < HIGHEST_HZ))
        self._steady, self._noise, self._motion = FadingSum(), FadingSum(), FadingSum()

    def __call__(self, spectra: Spectra, scales: Floats, guide: Floats) -> tuple[Floats, Floats, Floats]:
        """The features of each frame, and how far each bin stands out of its band: steadily, and now.

        Args:
            spectra: (channels, frames, bins).
            scales: (channels, frames, 1). They make a frame's power relative to the level.
            guide: (channels, frames, 2, guide bands): the relative power that the model heard and kept.
        """
        power = power_of(spectra) * scales + FLOOR
        # An average of logarithms shows a whine even under speech, whose spectrum is smooth up here.
        steady = np.exp(self._steady((1 - _STEADY_KEEP) * np.log(power), _STEADY_KEEP))
        steady_peaks = steady * by_frame(by_frame(1 / steady, self._averaging), self.bands)
        total = by_frame(power, self._averaging)
        between_peaks = by_frame(power / steady_peaks, self._averaging)
        heard, kept = guide[:, :, 0] + FLOOR, guide[:, :, 1]
        levels = 0.2 * np.log(np.maximum(np.concatenate([between_peaks, heard, total, kept], 2), FLOOR))
        model_gains = np.minimum(kept / heard, 1)

        # The noise is what the first two of those have been lately, while the model kept next to nothing.
        # It does not follow the level, and digital silence says nothing about it.
        sounding = (heard.max(2, keepdims=True) > 2 * FLOOR) + np.float32(1e-9)
        pause = sounding * ((1 - model_gains.mean(2, keepdims=True)) ** 16 + 1e-4)
        tracked = levels[..., : len(BAND_HZ) + len(GUIDE_HZ)] - 0.2 * np.log(scales)
        noise, evidence = _fading_mean(self._noise, tracked, pause)
        above_noise = 2 * (tracked - noise)
        # A band that never moves holds only hiss, even if the model finds no pause.
        motion, _ = _fading_mean(self._motion, above_noise[..., : len(BAND_HZ)] ** 2, sounding)
        parts = levels + 1.5, np.sqrt(model_gains), above_noise, np.tanh(0.2 * evidence)
        features = np.concatenate([*parts, 0.5 * np.log(motion + 0.003) + 1], 2)
        return features, steady_peaks, power / by_frame(between_peaks, self.bands)


def _fading_mean(sums: FadingSum, values: Floats, weights: Floats) -> tuple[Floats, Floats]:
    """The weighted mean of the recent ``values``, and the sum of their weights."""
    both = sums(np.concatenate([weights * values, weights], 2), _NOISE_KEEP)
    return both[..., :-1] / both[..., -1:], both[..., -1:]


class TopGains:
    """A gain for each bin: 1 / (1 + a + b * steady peak + c * present peak), with a, b and c set by band."""

    def __init__(self, hz: np.ndarray) -> None:
        self._features, self._weights = TopFeatures(hz), _load_weights()
        self._memories = FadingSum(), FadingSum()

    def __call__(self, spectra: Spectra, scales: Floats, guide: Floats) -> Floats:
        """The arguments are those of ``TopFeatures``."""
        features, steady_peaks, peaks = self._features(spectra, scales, guide)
        hidden = np.maximum(self._layer("first", features), 0)
        for index, memory in enumerate(self._memories):
            # A minimal GRU (Feng et al., 2024): its gate ignores its state, which keeps the loop short.
            both = np.tanh(self._layer(f"memory{index}", hidden))
            update = 0.5 + 0.5 * both[..., : both.shape[2] // 2]
            remembered = memory(update * both[..., both.shape[2] // 2 :], 1 - update)
            hidden = np.maximum(self._layer(f"merge{index}", np.concatenate([hidden, remembered], 2)), 0)
        terms = np.exp(self._layer("last", hidden).clip(-20, 20)).reshape(*hidden.shape[:2], 3, -1)
        terms = terms @ self._features.bands
        gains: Floats = 1 / (1 + terms[:, :, 0] + terms[:, :, 1] * steady_peaks + terms[:, :, 2] * peaks)
        return gains

    def _layer(self, name: str, values: Floats) -> Floats:
        out: Floats = by_frame(values, self._weights[f"{name}.weight"]) + self._weights[f"{name}.bias"]
        return out


@functools.cache
def _load_weights() -> dict[str, Floats]:
    with np.load(WEIGHTS) as stored:
        return {name: np.ascontiguousarray(stored[name].T, np.float32) for name in stored}
