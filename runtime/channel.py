"""One channel's way: resample, STFT, level, buffer, inverse STFT, resample."""

import copy
import math
from typing import Self

import numpy as np

from diffbuf.runtime.buffer import Buffer, ReverseStep
from diffbuf.runtime.dsp.arrays import Spectra
from diffbuf.runtime.dsp.level import level_for
from diffbuf.runtime.dsp.resample import resampler
from diffbuf.runtime.dsp.stft import Analysis, Synthesis, compress, expand
from diffbuf.runtime.dsp.tape import Tape

_TOP_BAND = (0.6, 0.95)  # of the model's band: what the model does here is done to all above it


class Channel:
    """Append to ``dry``; then ``analyse``, advance ``buffer`` and ``synthesise``; then read ``wet``.

    ``wet`` is aligned with ``dry`` and grows in bursts, at most ``latency(...)`` samples behind it.

    At another rate than the model's, the output is g * dry + upsample(clean - g * noisy), where g is
    the share of power that the model kept in its top band. Below the model's limit that is the clean
    signal, and above it g * dry. The two parts add up exactly, so the crossover has no notch.
    """

    def __init__(
        self, step: ReverseStep, rate: int, lookahead_frames: int, seed: int, peak: float | None
    ) -> None:
        self._step, self._rate = step, rate
        self._front_end = front_end = step.config.front_end
        self._down, self._up = resampler(rate, front_end.sample_rate), resampler(front_end.sample_rate, rate)
        band = (front_end.bins - 1) * min(1, rate / front_end.sample_rate)
        self._top = slice(int(_TOP_BAND[0] * band), int(_TOP_BAND[1] * band) + 1)
        self._analysis, self._synthesis = Analysis(front_end), Synthesis(front_end)
        self._level = level_for(front_end, peak)
        self.buffer = Buffer(step, lookahead_frames, seed)
        # A change of look-ahead may reach back this far.
        self._history = self.latency(step.config.buffer_frames)
        self.dry, self.wet = Tape(self._history), Tape(self._history)
        self._spectra, self._levels = Tape(0, (front_end.bins,), np.complex64), Tape()
        self._difference, self._gain = Tape(self._up.reach), Tape()
        self._resampled = self._synthesised = 0
        self._due = self._samples_for_step()

    def latency(self, lookahead_frames: int) -> int:
        front_end = self._front_end
        algorithmic = front_end.latency_samples(self._step.frames_per_step, lookahead_frames)
        return self._down.reach + math.ceil(
            (algorithmic + self._up.reach) * self._rate / front_end.sample_rate
        )

    def copy(self) -> Self:
        """A channel that goes on from the same point."""
        shared = (self._step, self._front_end, self._down, self._up, *self.buffer.pasts)
        return copy.deepcopy(self, {id(part): part for part in shared})

    def _samples_for_step(self) -> int:
        step = self._step.frames_per_step
        return self._down.needed(self._analysis.needed((self._spectra.end // step + 1) * step))

    def analyse(self) -> bool:
        """Pass new frames to the buffer if they complete a step. Other blocks cost next to nothing."""
        if self.dry.end < self._due:
            return False
        start, self._resampled = self._resampled, self._down.available(self.dry.end)
        frames, spectra = self._analysis.push(self._down.read(self.dry, start, self._resampled))
        levels = self._level(frames, spectra)
        self._spectra.append(spectra)
        self._levels.append(levels)
        self.buffer.noisy.append(
            compress(spectra * (1 / np.maximum(levels, 1e-12))[:, None], self._front_end)
        )
        self._due = self._samples_for_step()
        return True

    def synthesise(self) -> None:
        """Turn the frames that the buffer has finished into samples."""
        start, stop = self._synthesised, self.buffer.clean.end
        if start == stop:
            return
        clean = (
            expand(self.buffer.clean.read(start, stop), self._front_end)
            * self._levels.read(start, stop)[:, None]
        )
        if self._rate == self._front_end.sample_rate:
            self.wet.append(self._synthesis.push(clean, np.zeros(len(clean), np.float32))[0])
        else:
            self._add_at_full_band(clean, self._spectra.read(start, stop))
        self._synthesised = stop
        for tape in (self.buffer.clean, self._levels, self._spectra):
            tape.forget(stop)

    def _add_at_full_band(self, clean: Spectra, noisy: Spectra) -> None:
        kept, heard = (np.vecdot(top, top).real for top in (clean[:, self._top], noisy[:, self._top]))
        # A ratio of powers, not amplitudes: speech fades above the top band, and hiss does not.
        gains = np.minimum(kept, heard) / np.maximum(heard, 1e-30)
        difference, gain = self._synthesis.push(clean - gains[:, None] * noisy, gains)
        self._difference.append(difference)
        self._gain.append(gain)
        start, stop = self.wet.end, self._up.available(self._difference.end)
        if start < stop:
            passed = self._up.hold(self._gain, start, stop) * self.dry.read(start, stop)
            self.wet.append(passed + self._up.read(self._difference, start, stop))
            self._difference.forget(self._up.position(stop) - self._up.reach)
            self._gain.forget(self._up.position(stop))

    def forget(self) -> None:
        """Drop the samples that no later block can need."""
        before = self.dry.end - self._history
        self.dry.forget(before)
        self.wet.forget(before)
