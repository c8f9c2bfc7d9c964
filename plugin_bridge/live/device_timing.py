"""What the times of a device's callbacks tell: its clock, its latency and the buffer that it needs."""

import collections
import math
import statistics

from diffbuf.plugin_bridge.live.buffer_size import BufferSize

CLOCK_CALLBACKS = 48
"""The latest callbacks that set the clock, about a quarter of a second."""
SETTLING_SECONDS = 0.03
"""How long after a start an output device may still be filling its buffer."""
LATENCY_REPORTS, CALLBACKS_PER_REPORT = 800, 7
"""About half a minute is kept, as a sound server reports nonsense for seconds after it has stalled."""
REPEAT_SECONDS = 30.0
"""Only a loss this soon after another grows the buffer, since reopening the device makes a gap too."""


class DeviceTiming:
    """The timing of one input or output device. Its callback calls ``tick``.

    Attributes:
        frames: The frames that have passed, before the latest block.
        origin_seconds: When the first block would have passed, at the present pace. A callback can be
            late but never early, so the earliest of the recent ones decides.
        buffer_seconds: The buffer with which the device is open.
    """

    def __init__(self, sample_rate: int, size: BufferSize) -> None:
        self.frames = 0
        self.origin_seconds = 0.0
        self.buffer_seconds = size.seconds
        self.is_settled = False
        self._sample_rate, self._size = sample_rate, size
        self._origins: collections.deque[float] = collections.deque(maxlen=CLOCK_CALLBACKS)
        self._latencies: collections.deque[float] = collections.deque(maxlen=LATENCY_REPORTS)
        self._block_frames = 0
        self._started_seconds = 0.0
        self._lost_seconds = -math.inf

    @property
    def latency_seconds(self) -> float:
        """The time between a callback and its sound, going by what the device has reported."""
        return statistics.median(self._latencies.copy() or [self.buffer_seconds])

    @property
    def wanted_buffer_seconds(self) -> float:
        """The least buffer times a power of two. Smaller changes are not worth reopening the device."""
        least_seconds = self._size.least_seconds
        return math.ldexp(least_seconds, round(math.log2(self._size.seconds / least_seconds)))

    def tick(self, now_seconds: float, frames: int, latency_seconds: float, lost_audio: bool) -> None:
        """Record a callback with a block of ``frames``."""
        self.frames += self._block_frames
        self._block_frames = frames
        if lost_audio:
            self._note_loss(now_seconds)
        if not self._origins:
            self._started_seconds = now_seconds
        self._origins.append(now_seconds - self.frames / self._sample_rate)
        self.origin_seconds = min(self._origins)
        self.is_settled = now_seconds - self._started_seconds > SETTLING_SECONDS
        if self.is_settled:
            if self.frames // frames % CALLBACKS_PER_REPORT == 0:
                self._latencies.append(latency_seconds)
            # Only about half of a device's buffer is slack. The rest is in use, or due for a refill.
            late_seconds = self._origins[-1] - self.origin_seconds
            self._size.note_need(2 * late_seconds, frames / self._sample_rate)

    def resize(self) -> None:
        """Take the wanted buffer. Call it while the device is closed."""
        self.buffer_seconds = self.wanted_buffer_seconds
        self._origins.clear()
        self._latencies.clear()

    def _note_loss(self, now_seconds: float) -> None:
        repeated = now_seconds - self._lost_seconds < REPEAT_SECONDS
        if repeated and self.wanted_buffer_seconds <= self.buffer_seconds:
            self._size.note_dropout()
            self._size.grow(math.inf)
        self._lost_seconds = now_seconds
        self._origins.clear()
