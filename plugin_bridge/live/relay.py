"""The way of live audio from the input callback, through a chain, to the output callback."""

import math
import queue
import time
from dataclasses import dataclass

import numpy as np

from diffbuf.plugin_bridge.group import AnyPlugin
from diffbuf.plugin_bridge.live.playout import Playout
from diffbuf.runtime.dsp.arrays import Floats

METER_SECONDS = 0.5


@dataclass(frozen=True)
class LiveStatus:
    """A live run at one moment. ``str`` gives it as one line."""

    seconds: float
    """The audio captured so far."""
    input_db: float
    """The recent peak, in dB below full scale."""
    output_db: float
    delay_ms: float
    """From the microphone to the speaker: the chain, the buffer, and what the output device reports."""
    load: float
    """Processing time over the audio's duration, lately. It must stay below 1."""
    dropouts: int
    """Gaps and jumps in the output so far."""

    def __str__(self) -> str:
        return (
            f"in {self.input_db:3.0f} dB   out {self.output_db:3.0f} dB   delay {self.delay_ms:3.0f} ms   "
            f"load {self.load:4.0%}   dropouts {self.dropouts}"
        )


class Relay:
    """``capture`` and ``play`` are the devices' callbacks, and a third thread repeats ``work``."""

    def __init__(
        self, chain: AnyPlugin, sample_rate: int, channels: int, block_frames: int, delay_frames: int
    ) -> None:
        self._captured = 0
        self._chain = chain
        self._sample_rate = sample_rate
        self._playout = Playout(sample_rate, channels, delay_frames)
        self._blocks: queue.Queue[tuple[int, Floats]] = queue.Queue(2 * delay_frames // block_frames + 2)
        self._input_began: float | None = None
        self._decay = math.exp(-block_frames / sample_rate / METER_SECONDS)
        self._input_peak = self._output_peak = self._load = 0.0

    def capture(self, samples: Floats, lost_audio: bool) -> None:
        position = self._captured
        self._captured += len(samples)
        # When the input would have begun, at this pace. It tells the position between callbacks.
        self._input_began = time.perf_counter() - self._captured / self._sample_rate
        if lost_audio:
            self._playout.note_gap()
        if not self._blocks.full():
            self._blocks.put_nowait((position, samples.T.copy()))

    def play(self, samples: Floats, lost_audio: bool) -> None:
        if lost_audio:
            self._playout.note_gap()
        if self._input_began is None:
            samples.fill(0)
        else:
            captured = (time.perf_counter() - self._input_began) * self._sample_rate
            samples[:] = self._playout.read(len(samples), captured).T

    def work(self) -> None:
        """Process the next block, if one arrives soon."""
        try:
            position, block = self._blocks.get(timeout=0.1)
            if self._captured - position > self._playout.delay_frames:
                # Too late to be played. Skip far enough ahead to have time in hand again.
                while self._captured - position > self._playout.delay_frames / 2:
                    position, block = self._blocks.get_nowait()
        except queue.Empty:
            return
        start = time.perf_counter()
        output = self._chain(block, self._sample_rate, reset=False)
        load = (time.perf_counter() - start) * self._sample_rate / block.shape[1]
        if withheld := block.shape[1] - output.shape[1]:
            output = np.pad(output, ((0, 0), (withheld, 0)))
        self._playout.write(position, output)
        self._load = load + self._decay * (self._load - load)
        self._input_peak = max(self._decay * self._input_peak, float(np.abs(block).max()))
        self._output_peak = max(self._decay * self._output_peak, float(np.abs(output).max()))

    def status(self, other_seconds: float) -> LiveStatus:
        """The status, given the delay of the chain and of the devices."""
        frames = self._playout.delay_frames + self._playout.error_frames
        return LiveStatus(
            seconds=self._captured / self._sample_rate,
            input_db=_decibels(self._input_peak),
            output_db=_decibels(self._output_peak),
            delay_ms=1000 * (frames / self._sample_rate + other_seconds),
            load=self._load,
            dropouts=self._playout.dropouts,
        )


def _decibels(peak: float) -> float:
    return max(20 * math.log10(peak + 1e-9), -99.0)
