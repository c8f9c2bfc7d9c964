"""The interface of a plug-in's signal processing, and the plug-in that runs it."""

from typing import Protocol

import numpy as np

from diffbuf.plugin_bridge.contract import PluginLike
from diffbuf.runtime.dsp.arrays import Floats

SHORT_CALLS_BEFORE_WARNING = 10


class Processor(Protocol):
    """The signal processing behind a plug-in. The rate and the channel count may change at any call."""

    def latency_samples(self, sample_rate: float, channels: int) -> int: ...

    def process(self, block: Floats, sample_rate: float) -> Floats:
        """Return as many (channels, frames) as came in, ``latency_samples`` late."""

    def reset(self) -> None: ...


class TrackedProcessor:
    """A processor with a record of its stream, which both direct calls and a container may continue."""

    def __init__(self, processor: Processor) -> None:
        self._processor = processor
        self.latency_samples = processor.latency_samples
        self.resets = 0
        self.frames = 0
        """The input since the last reset."""
        self.latency_is_fixed = False
        """Whether a container relies on the present latency, as it does until the next reset."""
        self.failed = False
        """Whether a call from native code has raised since the last reset."""

    def process(self, block: Floats, sample_rate: float) -> Floats:
        self.frames += block.shape[1]
        return self._processor.process(block, sample_rate)

    def reset(self) -> None:
        self.resets += 1
        self.frames, self.latency_is_fixed, self.failed = 0, False, False
        self._processor.reset()


class ProcessorPlugin(PluginLike):
    """A plug-in that runs ``processor`` and compensates its latency."""

    def __init__(self, processor: Processor) -> None:
        super().__init__()
        self._processor = TrackedProcessor(processor)
        self._short_calls_in_a_row = 0
        self._warned_of_short_calls = False

    def _feed(self, block: Floats, sample_rate: float, buffer_size: int) -> Floats:
        withheld_frames = self._processor.latency_samples(sample_rate, len(block)) - self._processor.frames
        return self._processor.process(block, sample_rate)[:, max(withheld_frames, 0) :]

    def _process_whole(self, audio: Floats, sample_rate: float, buffer_size: int) -> Floats:
        self._clear()
        silence = np.zeros((len(audio), self._processor.latency_samples(sample_rate, len(audio))), np.float32)
        pieces = [self._feed_in_blocks(piece, sample_rate, buffer_size) for piece in (audio, silence)]
        return np.concatenate(pieces, axis=1)

    def _clear(self) -> None:
        self._processor.reset()

    def _is_due_a_warning(self, short_call: bool) -> bool:
        self._short_calls_in_a_row = self._short_calls_in_a_row + 1 if short_call else 0
        if self._short_calls_in_a_row < SHORT_CALLS_BEFORE_WARNING or self._warned_of_short_calls:
            return False
        self._warned_of_short_calls = True
        return True
