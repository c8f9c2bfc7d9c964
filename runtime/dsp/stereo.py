"""Keeps a voice at its place between channels that were cleaned one by one.

Where a voice is weaker in one channel, the model removes more of it there, and the talker seems to move.
"""

import math

import numpy as np

from diffbuf.runtime.dsp.arrays import Spectra
from diffbuf.runtime.dsp.bands import FadingSum

_MEMORY_SECONDS = 0.15
_UNRELATED, _RELATED = 0.15, 0.35  # the coherence of two channels, between which linking fades in
_TINY = 1e-30


class ChannelLink:
    """Gives every channel the share of the leading channel's voice that it had in the input.

    In each frame, the channel in which most was kept leads. Only the part of the others that is a copy of
    it changes, so no noise comes back, and channels with different talkers stay as they are.
    """

    def __init__(self, hop_seconds: float) -> None:
        self._keep = math.exp(-hop_seconds / _MEMORY_SECONDS)
        self._history = FadingSum()

    def __call__(self, noisy: Spectra, clean: Spectra) -> Spectra:
        """``clean``, corrected. Both are (channels, frames, bins)."""
        removed = noisy - clean
        powers, noise = np.vecdot(clean, clean).real, np.vecdot(removed, removed).real
        leader, frames = powers.argmax(0), np.arange(clean.shape[1])
        voice = clean[leader, frames]
        # How much of that voice each channel held and kept. A history for each leader tells talkers apart.
        now = np.stack([np.vecdot(voice, noisy), np.vecdot(voice, clean), powers], 2).astype(np.complex128)
        leads = leader[:, None] == np.arange(len(clean))
        lately = self._history(now[:, :, None] * leads[:, :, None], self._keep)[:, frames, leader]

        def shares(sums: np.ndarray) -> np.ndarray:
            held, _, power = sums[leader, frames].T
            return np.asarray(
                sums[..., 0] * held.conj() / (np.maximum(abs(held), power.real / 2) ** 2 + _TINY)
            )

        # A strong frame shows the voice's place by itself, and a weak one is given the recent place.
        usual, power = shares(lately), now[leader, frames, 2].real + _TINY
        trust = power / (power + noise / (abs(usual) ** 2 + 1e-4))
        wanted = usual + trust * (shares(now) - usual)

        coherence = abs(lately[..., 1]) ** 2 / (lately[..., 2].real * lately[leader, frames, 2].real + _TINY)
        linking = ((coherence - _UNRELATED) / (_RELATED - _UNRELATED)).clip(0, 1)
        missing = (linking * (wanted - now[..., 1] / power)).astype(np.complex64)
        return np.asarray(clean + missing[..., None] * voice)
