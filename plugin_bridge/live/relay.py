"""The way of live audio from the input callback, through a chain, to the output callback."""

import math
import queue
import time

import numpy as np

from diffbuf.plugin_bridge.group import AnyPlugin
from diffbuf.plugin_bridge.live.buffer_size import BufferSize
from diffbuf.plugin_bridge.live.device_timing import DeviceTiming
from diffbuf.plugin_bridge.live.devices import Cycle
from diffbuf.plugin_bridge.live.playout import Playout
from diffbuf.plugin_bridge.live.status import LiveStatus
from diffbuf.runtime.dsp.arrays import Floats

MOST_GROWTH_SECONDS = 0.5
MOST_DEVICE_GROWTH = 8
LEEWAY_SECONDS = 0.0015
"""For the error that playout tolerates, and the frames by which its filter looks ahead."""
GENEROUS_SECONDS = 0.08
"""A fixed buffer of this size is a wish for safety, so the devices get twice their least as well."""
METER_SECONDS = 0.5


class Relay:
    """Moves audio through ``chain``. Devices call ``capture`` and ``play``, and a thread repeats ``work``.

    Args:
        slow_block_seconds: The time that the chain takes for its slow blocks.
        buffer_seconds: Fixes the buffers. With None they start small and adapt.
    """

    def __init__(
        self,
        chain: AnyPlugin,
        sample_rate: int,
        channels: int,
        cycle: Cycle,
        slow_block_seconds: float,
        buffer_seconds: float | None,
    ) -> None:
        block_seconds, device_seconds = cycle.block_seconds, cycle.least_blocks * cycle.block_seconds
        if buffer_seconds is None:
            blocks = math.ceil(slow_block_seconds / block_seconds) + 2  # one is being played, one is spare
            least_seconds = blocks * block_seconds + LEEWAY_SECONDS
            size = BufferSize(least_seconds, least_seconds + MOST_GROWTH_SECONDS)
            device_limits = device_seconds, MOST_DEVICE_GROWTH * device_seconds
        else:
            size = BufferSize(buffer_seconds, buffer_seconds)
            device_seconds *= 2 if buffer_seconds >= GENEROUS_SECONDS else 1
            device_limits = device_seconds, device_seconds
        self.input = DeviceTiming(sample_rate, BufferSize(*device_limits))
        self.output = DeviceTiming(sample_rate, BufferSize(*device_limits))
        self._chain, self._sample_rate = chain, sample_rate
        self._playout = Playout(sample_rate, channels, size)
        self._blocks: queue.SimpleQueue[tuple[int, Floats]] = queue.SimpleQueue()
        self._most_blocks = 2 * size.most_seconds / block_seconds + 2
        self._meter_fade = math.exp(-block_seconds / METER_SECONDS)
        self._input_peak = self._output_peak = self._load = 0.0

    def capture(self, samples: Floats, latency_seconds: float, lost_audio: bool) -> None:
        """Take the input device's next (frames, channels)."""
        self.input.tick(time.perf_counter(), len(samples), latency_seconds, lost_audio)
        if lost_audio:
            self._playout.note_gap()
        if self._blocks.qsize() < self._most_blocks:
            self._blocks.put((self.input.frames, samples.T.copy()))

    def play(self, samples: Floats, latency_seconds: float, lost_audio: bool) -> None:
        """Fill the output device's next (frames, channels)."""
        self.output.tick(time.perf_counter(), len(samples), latency_seconds, lost_audio)
        if lost_audio:
            self._playout.interrupt()
        block = None
        if self.input.frames and self.output.is_settled:
            head_start_frames = (self.output.origin_seconds - self.input.origin_seconds) * self._sample_rate
            block = self._playout.read(len(samples), self.output.frames + head_start_frames)
        samples[:] = 0 if block is None else block.T

    def work(self) -> None:
        """Process the next block, if one arrives soon."""
        try:
            position, block = self._blocks.get(timeout=0.1)
            reach_frames = self._playout.size.reach_seconds * self._sample_rate
            if self.input.frames - position > reach_frames:
                # Too late to be played. Skip far enough ahead to have time in hand again.
                while self.input.frames - position > reach_frames / 4:
                    position, block = self._blocks.get_nowait()
        except queue.Empty:
            return
        start = time.perf_counter()
        output = self._chain(block, self._sample_rate, reset=False)
        load = (time.perf_counter() - start) * self._sample_rate / block.shape[1]
        if withheld := block.shape[1] - output.shape[1]:
            output = np.pad(output, ((0, 0), (withheld, 0)))
        output_peak = float(np.abs(output).max())
        self._playout.audio.write(position, output, output_peak)
        self._load = load + self._meter_fade * (self._load - load)
        self._input_peak = max(self._meter_fade * self._input_peak, float(np.abs(block).max()))
        self._output_peak = max(self._meter_fade * self._output_peak, output_peak)

    def is_due_a_resize(self, device: DeviceTiming) -> bool:
        """Whether to reopen ``input`` or ``output`` with another buffer now."""
        if device.wanted_buffer_seconds < device.buffer_seconds:
            # A closed input would miss the start of a word, and its buffer adds little delay.
            return device is self.output and self._playout.in_pause
        return device.wanted_buffer_seconds > device.buffer_seconds

    def resize(self, device: DeviceTiming) -> None:
        """Give ``input`` or ``output`` its wanted buffer. Call it while that device is closed."""
        if device.wanted_buffer_seconds > device.buffer_seconds:  # growing does not wait for a pause
            self._playout.note_gap()
        if device is self.output:
            self._playout.hold()
        device.resize()

    def status(self, chain_latency_seconds: float) -> LiveStatus:
        buffer_seconds = self._playout.lag_seconds
        device_seconds = self.input.latency_seconds + self.output.latency_seconds
        return LiveStatus(
            seconds=self.input.frames / self._sample_rate,
            input_db=_decibels(self._input_peak),
            output_db=_decibels(self._output_peak),
            delay_ms=1000 * (chain_latency_seconds + buffer_seconds + device_seconds),
            load=self._load,
            dropouts=self._playout.dropouts,
            buffer_ms=1000 * buffer_seconds,
        )


def _decibels(peak: float) -> float:
    return max(20 * math.log10(peak + 1e-9), -99.0)
