"""A running stream: blocks of any length in, as many samples out, a fixed time later."""

import warnings
from collections.abc import Sequence

import numpy as np

from diffbuf.runtime.audio import MAX_SAMPLE, check_channels, check_rate, to_float32
from diffbuf.runtime.backends.network import Network
from diffbuf.runtime.buffer import ReverseStep, advance
from diffbuf.runtime.channel import Channel
from diffbuf.runtime.dsp.arrays import Audio, Floats
from diffbuf.runtime.settings import Controls, Settings

FADE_SECONDS = 0.02
_PIECE_SECONDS = 16.384  # long blocks are taken in pieces of 1024 hops, which bounds the working memory


class Stream(Controls):
    """Cleans one signal block by block. Get one from ``Enhancer.stream``.

    The output does not depend on how the input is cut into blocks. Use a stream from one thread at a
    time. ``mix``, ``max_attenuation_db`` and ``lookahead_frames`` may be set from any thread, and fade
    in from the next block.
    """

    def __init__(
        self,
        network: Network,
        step: ReverseStep,
        settings: Settings,
        seed: int,
        sample_rate: float,
        channels: int,
        peak: float | None,
    ) -> None:
        if peak is not None and not 0 <= peak <= MAX_SAMPLE:
            raise ValueError(f"peak must be from 0 to {MAX_SAMPLE:g}, not {peak}.")
        self.sample_rate, self.channels = sample_rate, check_channels(channels)
        self._network, self._step, self._settings = network, step, settings
        self._rate, self._seed, self._peak = check_rate(sample_rate), seed, peak
        self._fade = round(FADE_SECONDS * self._rate)
        self._flat, self._warned = channels == 1, False
        network.warm_up(channels)
        self.reset()

    @property
    def latency_samples(self) -> int:
        """Exactly how many samples the output lags the input, resampling included."""
        return self._lanes[0][0].latency(self.lookahead_frames)

    def reset(self) -> None:
        """Forget all audio, and restart the sampling noise from its seed."""
        self._applied = settings = self._settings
        first = Channel(self._step, self._rate, settings.lookahead_frames, self._seed, self._peak)
        # Channels share a lane for as long as they have been identical.
        self._lanes = [(first, list(range(self.channels)))]
        self._position = self._overloaded = 0
        self._delay = first.latency(settings.lookahead_frames)
        self._dry_share = settings.dry_share
        self._fades: list[tuple[int, int, float]] = []  # (end, delay, dry share) of each sound that fades out

    def process(self, block: Audio) -> Floats:
        """Take the next block and return as many samples, ``latency_samples`` late.

        Args:
            block: float32 or float64 with full scale at ±1, 1-D (mono) or (channels, frames).
                Any length will do. NaN, infinity and samples beyond ±32 count as zero.

        Returns:
            float32, in the shape of ``block``.
        """
        return process_together([self], [block])[0]

    def flush(self) -> Floats:
        """End the signal with silence and return its last ``latency_samples``, laid out as the last block."""
        silence = np.zeros((self.channels, self.latency_samples), np.float32)
        return self.process(silence[0] if self._flat else silence)

    def _check(self, block: Audio) -> Floats:
        """The block as (channels, frames), without glitches."""
        samples = to_float32(block)
        samples = samples[None] if samples.ndim == 1 else samples
        if samples.ndim != 2 or len(samples) != self.channels:
            shapes = f"({self.channels}, frames)" + " or (frames,)" * (self.channels == 1)
            raise ValueError(
                f"This stream takes blocks of shape {shapes}, not {block.shape}. "
                "Transpose (frames, channels) audio, or open a stream with other channels."
            )
        if not samples.size or (samples.min() >= -MAX_SAMPLE and samples.max() <= MAX_SAMPLE):
            return samples
        valid = np.abs(samples) <= MAX_SAMPLE
        # Glitches are brief. Audio that stays too large is on another scale, and zeroing would ruin it.
        overloaded = self._overloaded + np.count_nonzero((~valid & (np.abs(samples) <= 2**31)).any(0))
        if overloaded > max(self._rate / 4, (self._position + samples.shape[1]) / 10):
            raise ValueError(
                f"Much of the audio is beyond ±{MAX_SAMPLE:g}, and full scale is ±1. "
                "If it holds 16-bit values, divide it by 32768."
            )
        if not self._warned:
            message = f"Some samples are NaN, infinite or beyond ±{MAX_SAMPLE:g}. They count as zero."
            warnings.warn(message, RuntimeWarning, stacklevel=4)
        self._overloaded, self._warned = int(overloaded), True
        return np.where(valid, samples, np.float32(0))

    def _push(self, samples: Floats) -> list[Channel]:
        """Take samples in. Returns the channels that have a step due."""
        if self._applied is not self._settings:
            self._apply(self._settings)
        if len(self._lanes) < self.channels:
            self._split_lanes(samples)
        for channel, members in self._lanes:
            channel.dry.append(samples[members[0]])
        return [channel for channel, _ in self._lanes if channel.analyse()]

    def _split_lanes(self, samples: Floats) -> None:
        for channel, members in self._lanes:  # new lanes are visited too
            first = samples[members[0]]
            if others := [member for member in members[1:] if not np.array_equal(samples[member], first)]:
                members[:] = [member for member in members if member not in others]
                self._lanes.append((channel.copy(), others))

    def _apply(self, settings: Settings) -> None:
        if not self._position:  # there is nothing to fade from
            return self.reset()
        if settings.lookahead_frames != self._applied.lookahead_frames:
            front_end = settings.config.front_end
            overlap = int(FADE_SECONDS * front_end.sample_rate / front_end.hop) + 2
            for channel, _ in self._lanes:
                channel.buffer.change_lookahead(settings.lookahead_frames, overlap)
                channel.synthesise()
        sound = self._lanes[0][0].latency(settings.lookahead_frames), settings.dry_share
        if sound != (self._delay, self._dry_share):
            self._fades.append((self._position + self._fade, self._delay, self._dry_share))
        self._applied, (self._delay, self._dry_share) = settings, sound

    def _pull(self, out: Floats) -> None:
        start, stop = self._position, self._position + out.shape[1]
        for channel, members in self._lanes:
            signal = _mixed(channel, start - self._delay, stop - self._delay, self._dry_share)
            if self._fades:
                signal = self._crossfaded(channel, signal)
            for member in members:
                out[member] = signal
            channel.forget()
        self._position = stop
        if self._fades:
            self._fades = [fade for fade in self._fades if fade[0] > stop]

    def _crossfaded(self, channel: Channel, signal: Floats) -> Floats:
        """Each change fades from what was heard before it, which may itself be a fade."""
        signal, start = signal.copy(), self._position
        for end, delay, dry_share in reversed(self._fades):
            count = min(end - start, len(signal))
            old = _mixed(channel, start - delay, start - delay + count, dry_share)
            weight = np.sin(np.pi / 2 * (end - np.arange(start, start + count)) / self._fade) ** 2
            signal[:count] += weight * (old - signal[:count])
        return signal


def _mixed(channel: Channel, start: int, stop: int, dry_share: float) -> Floats:
    wet = channel.wet.read(start, stop)
    return wet if not dry_share else dry_share * channel.dry.read(start, stop) + (1 - dry_share) * wet


def process_together(streams: Sequence[Stream], blocks: Sequence[Audio]) -> list[Floats]:
    """``Stream.process`` for streams of one network, which share its calls."""
    # All blocks are checked first, so that a bad one leaves every stream where it was.
    inputs = [stream._check(block) for stream, block in zip(streams, blocks, strict=True)]
    outputs = [np.empty(samples.shape, np.float32) for samples in inputs]
    jobs, piece = list(zip(streams, inputs, outputs, strict=True)), 0
    while jobs:
        due, parts = [], []
        for stream, samples, _ in jobs:
            size = round(_PIECE_SECONDS * stream._rate)
            parts.append(slice(piece * size, (piece + 1) * size))
            due += stream._push(samples[:, parts[-1]])
        if due:
            advance(streams[0]._network, [channel.buffer for channel in due])
        for channel in due:
            channel.synthesise()
        for (stream, _, out), part in zip(jobs, parts, strict=True):
            stream._pull(out[:, part])
        jobs = [job for job, part in zip(jobs, parts, strict=True) if part.stop < job[1].shape[1]]
        piece += 1
    for stream, block in zip(streams, blocks, strict=True):
        stream._flat = block.ndim == 1
    return [out.reshape(block.shape) for out, block in zip(outputs, blocks, strict=True)]
