"""A running stream: blocks of any length in, as many samples out, a fixed time later."""

import warnings
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from diffbuf.runtime.audio import MAX_SAMPLE, check_channels, check_rate, to_float32
from diffbuf.runtime.backends.network import Network
from diffbuf.runtime.buffer import ReverseStep, advance
from diffbuf.runtime.dsp.arrays import Audio, Floats
from diffbuf.runtime.pipeline import Pipeline
from diffbuf.runtime.settings import Controls, Settings
from diffbuf.runtime.shutdown import safe_at_exit

FADE_SECONDS = 0.02
_PIECE_SECONDS = 16.384  # long blocks are taken in pieces of 1024 hops, which bounds the working memory
_PIECE_SAMPLES = 2**21  # and of no more than this over all channels


class _Tap(NamedTuple):
    """What a stream plays: its signals this many samples late, with this share of the input."""

    delay: int
    dry_share: float


class Stream(Controls):
    """Cleans one signal block by block. Get one from ``Enhancer.stream``.

    The output does not depend on how the input is cut into blocks. Use a stream from one thread at a
    time. ``mix``, ``max_attenuation_db`` and ``lookahead_frames`` may be set from any thread, and fade
    in from the next block.
    """

    @safe_at_exit
    def __init__(
        self,
        network: Network,
        step: ReverseStep,
        settings: Settings,
        sample_rate: float,
        channels: int,
        peak: float | None,
        channels_last: bool,
    ) -> None:
        if peak is not None and not 0 <= peak <= MAX_SAMPLE:
            raise ValueError(f"peak must be from 0 to {MAX_SAMPLE:g}, not {peak}.")
        self.sample_rate, self.channels = sample_rate, check_channels(channels)
        self._network, self._step, self._settings = network, step, settings
        self._rate, self._peak, self._channels_last = check_rate(sample_rate), peak, channels_last
        self._fade_samples = round(FADE_SECONDS * self._rate)
        self._piece_samples = min(round(_PIECE_SECONDS * self._rate), _PIECE_SAMPLES // channels)
        self._blocks_are_1d, self._warned = channels == 1 and not channels_last, False
        self._starting_state = network.start(channels)
        self.reset()

    @property
    def latency_samples(self) -> int:
        """Exactly how many samples the output lags the input, resampling included."""
        return self._pipeline.latency(self.lookahead_frames)

    @property
    def voice_share(self) -> float:
        """How much of the latest audio was voice: the share of its power that the model kept, 0 to 1.

        It is renewed at each step of the network. ``mix`` and ``max_attenuation_db`` do not change it.
        """
        return self._pipeline.voice_share

    def reset(self) -> None:
        """Forget all audio, and restart the sampling noise from its seed."""
        self._applied = settings = self._settings
        self._pipeline = Pipeline(
            self._step, settings, self._starting_state, self._rate, self.channels, self._peak
        )
        self._position = self._overloaded = 0
        self._tap = _Tap(self._pipeline.latency(settings.lookahead_frames), settings.dry_share)
        self._fading: list[tuple[int, _Tap]] = []  # earlier taps, each with the position at which it is gone

    def process(self, block: Audio) -> Floats:
        """Take the next block and return as many samples, ``latency_samples`` late.

        Args:
            block: float32 or float64 with full scale at ±1, 1-D (mono) or (channels, frames);
                (frames, channels) if the stream was opened with ``channels_last``. Any length will do.
                NaN, infinity and samples beyond ±32 count as zero.

        Returns:
            float32, in the shape of ``block``.
        """
        return process_together([self], [block])[0]

    def flush(self) -> Floats:
        """End the signal with silence and return its last ``latency_samples``, laid out as the last block."""
        silence = np.zeros((self.channels, self.latency_samples), np.float32)
        return self.process(silence[0] if self._blocks_are_1d else self._flip(silence))

    def process_pcm16(self, pcm: bytes | bytearray | memoryview) -> bytes:
        """``process`` for 16-bit PCM: signed, little-endian, with the channels interleaved and no header.

        Returns as many bytes, saturated at full scale. To get the end of a signal, pass
        ``bytes(2 * stream.channels * stream.latency_samples)``.

        Raises:
            ValueError: ``pcm`` ends in the middle of a frame. The stream stays as it was.
        """
        if (size := memoryview(pcm).nbytes) % (2 * self.channels):
            raise ValueError(
                f"A frame of this stream's 16-bit PCM is {2 * self.channels} bytes, so {size} are not whole "
                "frames. Keep the rest for the next call."
            )
        samples = np.frombuffer(pcm, "<i2").reshape(-1, self.channels).T / np.float32(32768)
        out = self._flip(self.process(self._flip(samples)))
        return np.rint(32768 * out.T).clip(-32768, 32767).astype("<i2").tobytes()

    def _flip(self, samples: Floats) -> Floats:
        """From (channels, frames) to the caller's layout, or back."""
        return samples.T if self._channels_last else samples

    def _check(self, block: Audio) -> Floats:
        """The block as (channels, frames), without glitches."""
        samples = to_float32(block)
        samples = samples[None] if samples.ndim == 1 else self._flip(samples)
        if samples.ndim != 2 or len(samples) != self.channels:
            shapes = f"(frames, {self.channels})" if self._channels_last else f"({self.channels}, frames)"
            shapes += " or (frames,)" * (self.channels == 1)
            raise ValueError(
                f"This stream takes blocks of shape {shapes}, not {block.shape}. "
                "Transpose the audio, or open a stream with other values of channels and channels_last."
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
            warnings.warn(message, RuntimeWarning, stacklevel=5)
        self._overloaded, self._warned = int(overloaded), True
        return np.where(valid, samples, np.float32(0))

    def _push(self, samples: Floats) -> bool:
        """Take samples in, and tell whether a step is due."""
        if self._applied is not self._settings:
            self._apply(self._settings)
        self._pipeline.dry.append(samples)
        return self._pipeline.analyse()

    def _apply(self, settings: Settings) -> None:
        if not self._position:  # there is nothing to fade from
            return self.reset()
        if settings.lookahead_frames != self._applied.lookahead_frames:
            front_end = settings.config.front_end
            fade_frames = int(FADE_SECONDS * front_end.sample_rate / front_end.hop) + 2
            for buffer in self._pipeline.buffers:
                buffer.change_lookahead(settings.lookahead_frames, fade_frames)
            self._pipeline.synthesise()
        tap = _Tap(self._pipeline.latency(settings.lookahead_frames), settings.dry_share)
        if tap != self._tap:
            self._fading.append((self._position + self._fade_samples, self._tap))
        self._applied, self._tap = settings, tap

    def _pull(self, out: Floats) -> None:
        """Fill ``out`` with the next samples."""
        start, stop = self._position, self._position + out.shape[1]
        out[:] = self._read(self._tap, start, stop)
        if self._fading:
            # Each change fades from what was heard before it, which may itself be a fade.
            for end, tap in reversed(self._fading):
                weight = (
                    np.sin(np.pi / 2 * (end - np.arange(start, min(end, stop))) / self._fade_samples) ** 2
                )
                head = out[:, : len(weight)]
                head += weight * (self._read(tap, start, start + len(weight)) - head)
            self._fading = [(end, tap) for end, tap in self._fading if end > stop]
        self._position = stop
        self._pipeline.forget()

    def _read(self, tap: _Tap, start: int, stop: int) -> Floats:
        span = start - tap.delay, stop - tap.delay
        wet = self._pipeline.wet.read(*span)
        return (
            tap.dry_share * self._pipeline.dry.read(*span) + (1 - tap.dry_share) * wet
            if tap.dry_share
            else wet
        )


@safe_at_exit
def process_together(streams: Sequence[Stream], blocks: Sequence[Audio]) -> list[Floats]:
    """``Stream.process`` for streams of one network, which share its calls."""
    # All blocks are checked first, so that a bad one leaves every stream where it was.
    inputs = [stream._check(block) for stream, block in zip(streams, blocks, strict=True)]
    outputs = [np.empty(block.shape, np.float32) for block in blocks]
    jobs = [
        (stream, samples, out[None] if out.ndim == 1 else stream._flip(out))
        for stream, samples, out in zip(streams, inputs, outputs, strict=True)
    ]
    while jobs:
        due = [
            stream._pipeline
            for stream, samples, _ in jobs
            if stream._push(samples[:, : stream._piece_samples])
        ]
        advance(streams[0]._network, [buffer for pipeline in due for buffer in pipeline.buffers])
        for pipeline in due:
            pipeline.synthesise()
        for stream, _, out in jobs:
            stream._pull(out[:, : stream._piece_samples])
        jobs = [
            (stream, samples[:, size:], out[:, size:])
            for stream, samples, out in jobs
            if samples.shape[1] > (size := stream._piece_samples)
        ]
    for stream, block in zip(streams, blocks, strict=True):
        stream._blocks_are_1d = block.ndim == 1
    return outputs
