"""Takes the model's output to another sample rate, and cleans the band that the model does not hear.

The output is upsample(clean) + gains * (input - upsample(noisy)). The second part is exactly what the way
through the model's rate loses. So the parts add up without a notch, and the gains take over gradually.
"""

import math
from fractions import Fraction

import numpy as np

from diffbuf.runtime.dsp.arrays import Floats, Spectra
from diffbuf.runtime.dsp.bands import averaging, by_frame, triangles
from diffbuf.runtime.dsp.front_end import FrontEnd
from diffbuf.runtime.dsp.level import TrackedLevel
from diffbuf.runtime.dsp.resample import resampler
from diffbuf.runtime.dsp.stereo import ChannelLink
from diffbuf.runtime.dsp.stft import Analysis, Synthesis, power_of, window_of
from diffbuf.runtime.dsp.tape import Tape
from diffbuf.runtime.dsp.top_gains import FLOOR, GUIDE_HZ, LOWEST_HZ, TopGains

CROSSOVER = 0.92
"""Of the model's band. Above it, resampling has folded other frequencies into what the model hears."""
_LONGEST_WINDOW = 256  # samples at the model's rate


def top_front_end(model: FrontEnd, ratio: Fraction) -> FrontEnd:
    """The top band's own STFT. It fits into the overlap of the model's frames, so it adds no latency."""
    hop = max(1, math.floor(min(model.n_fft - model.hop, _LONGEST_WINDOW) * ratio) // 2 - 1)
    while 210**20 % hop:  # a size with small factors only
        hop -= 1
    return FrontEnd(round(model.sample_rate * ratio), 2 * hop, hop, "sqrthann")


class TopBand:
    """The way back from the model's rate, for input at ``ratio`` times that rate.

    Attributes:
        noisy: The input at the model's rate, to which the caller appends.
    """

    def __init__(self, model: FrontEnd, ratio: Fraction, channels: int, link_channels: bool) -> None:
        self._model, self._own = model, top_front_end(model, ratio)
        self.upsampler = resampler(ratio, CROSSOVER if ratio > 1 else 1.0)
        self.noisy, self._clean = (Tape((channels, self.upsampler.half_width)) for _ in range(2))
        self._top = Tape((channels, 0))
        self._analysis, self._synthesis = Analysis(self._own, channels), Synthesis(self._own, channels)
        self._analysed = self._done = 0

        # The bands are laid out as if the narrower of the two signals ended at 8 kHz.
        hz_per_cycle = 16000 / min(1, float(ratio))
        model_hz = np.fft.rfftfreq(model.n_fft) * hz_per_cycle
        self._guide_bands = averaging(triangles(model_hz, GUIDE_HZ) * (model_hz < 7600))
        self._guide = Tape((channels, 0, 2 * len(GUIDE_HZ) + 3))
        self._levels = [TrackedLevel() for _ in range(channels)]
        self._model_gain_range = np.array([[1, 0]] * channels, np.float32)

        hz = np.fft.rfftfreq(self._own.n_fft) * hz_per_cycle * float(ratio)
        self._first_bin = int(np.searchsorted(hz, LOWEST_HZ))
        self._gains = TopGains(hz[self._first_bin :]) if ratio > 1 else None
        self._link = ChannelLink(self._own.hop / self._own.sample_rate) if link_channels else None
        # Makes the two STFTs' powers comparable.
        self._scale = float(np.sum(window_of(model) ** 2) / np.sum(window_of(self._own) ** 2)) / float(ratio)

    def push(self, noisy: Spectra, clean: Spectra, clean_samples: Floats, dry: Tape) -> Floats:
        """The output samples that the model's next frames complete. ``dry`` is the input."""
        self._watch(noisy, clean)
        self._clean.append(clean_samples)
        start, stop = self._done, self.upsampler.available(self._clean.end)
        if stop > self._top.end:
            self._clean_top(dry, frames=math.ceil(stop / self._own.hop) + 1)
        out: Floats = self.upsampler.read(self._clean, start, stop) + self._top.read(start, stop)
        self._done = stop
        self._clean.forget(self.upsampler.first_needed(stop))
        self._top.forget(stop)
        return out

    def _watch(self, noisy: Spectra, clean: Spectra) -> None:
        """Note for each frame what the model heard and kept, the level, and the range of its gains so far."""
        heard, kept = power_of(noisy), power_of(clean)
        levels = [level.of_power(power.mean(1)) for level, power in zip(self._levels, heard, strict=True)]
        scales = 1 / np.square(levels)[..., None]
        bands = by_frame(heard, self._guide_bands) * scales, by_frame(kept, self._guide_bands) * scales
        tiny = 1e-3 * FLOOR / scales
        extremes = np.concatenate(
            [
                ((kept + tiny) / (heard + tiny)).min(2, keepdims=True),
                (bands[1] / (bands[0] + 1e-30)).max(2, keepdims=True),
            ],
            2,
        )
        extremes = np.concatenate([self._model_gain_range[:, None], np.sqrt(extremes)], 1)
        np.minimum.accumulate(extremes[..., 0], 1, out=extremes[..., 0])
        np.maximum.accumulate(extremes[..., 1], 1, out=extremes[..., 1])
        self._model_gain_range = extremes[:, -1]
        self._guide.append(np.concatenate([*bands, scales, extremes[:, 1:]], 2))

    def _clean_top(self, dry: Tape, frames: int) -> None:
        """Clean the top band's frames up to this many."""
        first, start, self._analysed = self._analysis.frames, self._analysed, self._analysis.needed(frames)
        lost = dry.read(start, self._analysed) - self.upsampler.read(self.noisy, start, self._analysed)
        self.noisy.forget(self.upsampler.first_needed(self._analysed))
        _, spectra = self._analysis.push(lost)

        guides = self._guiding_frames(np.arange(first, self._analysis.frames))
        guide = self._guide.read(guides[0], guides[-1] + 1)[:, guides - guides[0]]
        self._guide.forget(guides[-1])
        bands = guide[..., :-3].reshape(*guide.shape[:2], 2, -1)
        scales, lowest, highest = guide[..., -3:-2], guide[..., -2:-1], guide[..., -1:]
        if self._gains:
            gains = np.empty(spectra.shape, np.float32)
            gains[..., self._first_bin :] = self._gains(
                spectra[..., self._first_bin :], self._scale * scales, bands
            )
            gains[..., : self._first_bin] = gains[..., self._first_bin, None]
        else:  # the model heard it all, and only the filters' edge is missing
            gains = np.sqrt(bands[:, :, 1, -1:] / (bands[:, :, 0, -1:] + 1e-30)).clip(max=1)
        # A model that is gentle below is as gentle here, and one that changes nothing changes nothing.
        cleaned = spectra * np.minimum(np.maximum(gains, lowest), highest)
        self._top.append(self._synthesis.push(self._link(spectra, cleaned) if self._link else cleaned))

    def _guiding_frames(self, frames: np.ndarray) -> np.ndarray:
        """For each frame, the newest of the model's that is sure to be there when it is needed."""
        samples = self.upsampler.needed(np.maximum(frames - 1, 0) * self._own.hop + 1)
        return np.asarray((samples + self._model.n_fft // 2 - 1) // self._model.hop)
