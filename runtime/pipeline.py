"""The signal path of a stream: resample, STFT, level, buffer, inverse STFT, resample."""

import math

import numpy as np

from diffbuf.runtime.backends.network import State
from diffbuf.runtime.buffer import Buffer, ReverseStep
from diffbuf.runtime.dsp.arrays import Floats
from diffbuf.runtime.dsp.level import level_for
from diffbuf.runtime.dsp.resample import rate_ratio, resampler
from diffbuf.runtime.dsp.stereo import ChannelLink
from diffbuf.runtime.dsp.stft import Analysis, Synthesis, compress, expand
from diffbuf.runtime.dsp.tape import Tape
from diffbuf.runtime.dsp.top_band import TopBand
from diffbuf.runtime.settings import Settings

_FRAMES_AT_ONCE = 48  # more would leave the cache


class Pipeline:
    """The signal path for all channels of a stream.

    Append to ``dry``; then ``analyse``, advance ``buffers`` and ``synthesise``; then read ``wet``.

    Attributes:
        dry: The input.
        wet: The cleaned signal. It is aligned with ``dry``, and grows in bursts up to ``latency`` behind it.
        buffers: The diffusion buffers. Channels share one for as long as they have been identical.
        voice_share: The share of the power in the latest frames that the model kept.
    """

    def __init__(
        self,
        step: ReverseStep,
        settings: Settings,
        state: State,
        rate: int,
        channels: int,
        peak: float | None,
    ) -> None:
        self._step, self._front_end = step, (front_end := step.config.front_end)
        self._ratio = rate_ratio(rate, front_end.sample_rate)
        self._downsampler = resampler(1 / self._ratio)
        self._analysis, self._synthesis = Analysis(front_end, channels), Synthesis(front_end, channels)
        self._levels = [level_for(front_end, peak) for _ in range(channels)]
        linked = settings.link_channels and channels > 1
        self._link = ChannelLink(front_end.hop / front_end.sample_rate) if linked else None
        self._top_band = TopBand(front_end, self._ratio, channels, linked) if self._ratio != 1 else None

        self.buffers = [Buffer(step, state, settings.lookahead_frames, settings.seed)]
        self._buffer_of = [0] * channels
        # A change of look-ahead may reach back this far.
        self._history = self.latency(step.config.buffer_frames)
        self.dry, self.wet = Tape((channels, self._history)), Tape((channels, self._history))
        self._spectra = Tape((channels, 0, front_end.bins), np.complex64)
        self._frame_levels = Tape((channels, 0, 1))
        self._resampled = 0
        self._due = self._samples_for_step()
        self.voice_share = 0.0

    def latency(self, lookahead_frames: int) -> int:
        """The samples by which ``wet`` can lag ``dry``."""
        at_model_rate = self._front_end.latency_samples(self._step.frames_per_step, lookahead_frames)
        at_model_rate += self._top_band.upsampler.half_width if self._top_band else 0
        return self._downsampler.half_width + math.ceil(at_model_rate * self._ratio)

    def analyse(self) -> bool:
        """Pass new frames to the buffers if they complete a step. Other blocks cost next to nothing."""
        if self.dry.end < self._due:
            return False
        start, self._resampled = self._resampled, self._downsampler.available(self.dry.end)
        samples = self._downsampler.read(self.dry, start, self._resampled)
        if self._top_band:
            self._top_band.noisy.append(samples)
        frames, spectra = self._analysis.push(samples)
        levels = np.array([level(*own) for level, *own in zip(self._levels, frames, spectra, strict=True)])[
            ..., None
        ]
        self._spectra.append(spectra)
        self._frame_levels.append(levels)
        noisy = compress(spectra * (1 / np.maximum(levels, 1e-12)), self._front_end)
        if len(self.buffers) < len(noisy):
            self._part_channels(noisy)
        for index, buffer in enumerate(self.buffers):
            buffer.noisy.append(noisy[self._buffer_of.index(index)])
        self._due = self._samples_for_step()
        return True

    def synthesise(self) -> None:
        """Turn the frames that the buffers have finished into samples."""
        end = self.buffers[0].clean.end
        for start in range(self._synthesis.frames, end, _FRAMES_AT_ONCE):
            self._synthesise(start, min(start + _FRAMES_AT_ONCE, end))

    def _synthesise(self, start: int, stop: int) -> None:
        estimates = np.array([self.buffers[index].clean.read(start, stop) for index in self._buffer_of])
        noisy = self._spectra.read(start, stop)
        clean = expand(estimates, self._front_end) * self._frame_levels.read(start, stop)
        if self._link:
            clean = self._link(noisy, clean)
        kept, heard = (float(np.vecdot(spectra, spectra).real.sum()) for spectra in (clean, noisy))
        self.voice_share = min(kept / heard, 1.0) if heard else 0.0
        samples = self._synthesis.push(clean)
        self.wet.append(self._top_band.push(noisy, clean, samples, self.dry) if self._top_band else samples)
        for tape in (self._spectra, self._frame_levels, *(buffer.clean for buffer in self.buffers)):
            tape.forget(stop)

    def forget(self) -> None:
        """Drop the samples that no later block can need."""
        before = self.dry.end - self._history
        self.dry.forget(min(before, self._downsampler.first_needed(self._resampled)))
        self.wet.forget(before)

    def _samples_for_step(self) -> int:
        step = self._step.frames_per_step
        return self._downsampler.needed(self._analysis.needed((self._analysis.frames // step + 1) * step))

    def _part_channels(self, noisy: Floats) -> None:
        """Give channels whose new frames differ from their buffer's first channel a copy of that buffer."""
        for index, buffer in enumerate(self.buffers):  # the copies are visited too
            first, *others = (channel for channel, own in enumerate(self._buffer_of) if own == index)
            if parting := [channel for channel in others if not np.array_equal(noisy[channel], noisy[first])]:
                for channel in parting:
                    self._buffer_of[channel] = len(self.buffers)
                self.buffers.append(buffer.copy())
