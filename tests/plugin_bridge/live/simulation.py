"""A relay between simulated devices, on a simulated clock. Every run gives the same result."""

import math
import types
from unittest import mock

import numpy as np

from diffbuf.plugin_bridge.live import relay as relay_module
from diffbuf.plugin_bridge.live.devices import USUAL_CYCLE
from diffbuf.plugin_bridge.live.relay import Relay
from diffbuf.plugin_bridge.live.run import CHECK_SECONDS

RATE = 16000
BLOCK_SECONDS = USUAL_CYCLE.block_seconds
BLOCK = round(BLOCK_SECONDS * RATE)
STEP_SECONDS = 0.008
REOPENING_SECONDS = 0.05
STAMP = 1e-6
"""The second channel holds the time of capture, times this, so that it counts as silence."""


def tone(seconds):
    return 0.5 * np.sin(2 * np.pi * 200 * seconds)


def talk(seconds):
    """A second of sound, then half a second of pause."""
    return tone(seconds) * np.where(seconds % 1.5 < 1, 1, 0.01)


def stall(start, length, every=math.inf):
    """A function from the time at which something is due to the time at which it happens."""

    def held_up(now):
        into = (now - start) % every if now >= start else math.inf
        return now + max(length - into, 0)

    return held_up


def on_time(now):
    return now


class Simulation:
    """A finished run, in which every sixth block takes ``STEP_SECONDS`` to process.

    ``capturing``, ``working`` and ``playing`` hold up the three threads, as ``stall`` does. A device
    loses audio when its callback is later than its buffer allows, and says so if ``flags`` is set.
    """

    def __init__(
        self,
        seconds,
        source=talk,
        buffer_seconds=None,
        ppm=0,
        capturing=on_time,
        working=on_time,
        playing=on_time,
        flags=True,
    ):
        self.now, self._flags = 0.0, flags
        self.relay = Relay(lambda block, *_, **__: block, RATE, 2, USUAL_CYCLE, STEP_SECONDS, buffer_seconds)
        self._reopened, self._heard, self.statuses = set(), [], []
        threads = [
            self._capture(source, ppm, capturing),
            self._work(working),
            self._play(playing),
            self._check(),
        ]
        wake_times = [0.0] * len(threads)
        with mock.patch.object(relay_module, "time", types.SimpleNamespace(perf_counter=lambda: self.now)):
            while self.now < seconds:
                self.now = min(wake_times)
                index = wake_times.index(self.now)
                wake_times[index] = max(next(threads[index]), self.now)
        self.times, blocks = map(np.array, zip(*self._heard, strict=True))
        self.output, self.captured_at = blocks[..., 0], blocks[..., 1].astype(float) / STAMP
        self.dropouts = self.statuses[-1].dropouts

    def delays_ms(self, start, stop=math.inf):
        """The true delay of each block that was heard in this span of time."""
        return 1000 * (self.times - self.captured_at[:, 0])[(start <= self.times) & (self.times < stop)]

    def dropouts_after(self, seconds):
        return self.dropouts - self.statuses[round(seconds / CHECK_SECONDS)].dropouts

    def _capture(self, source, ppm, held_up):
        device, block_seconds, recorded = self.relay.input, BLOCK_SECONDS / (1 + ppm / 1e6), 0.0
        while True:
            yield held_up(recorded + block_seconds)
            if lost := self.now - recorded > device.buffer_seconds + block_seconds:
                recorded = self.now - block_seconds
            times = recorded + block_seconds * np.arange(BLOCK) / BLOCK
            samples = np.stack([source(times), STAMP * times], axis=1).astype(np.float32)
            self.relay.capture(samples, self.now - recorded, lost and self._flags)
            recorded += block_seconds

    def _work(self, held_up):
        blocks = 0
        while True:
            if self.relay._blocks.empty():
                yield self.now + 0.001
                continue
            blocks += 1
            yield held_up(self.now + (0.0001 if blocks % 6 else STEP_SECONDS))
            self.relay.work()

    def _play(self, held_up):
        device, sounds = self.relay.output, 0.002
        while True:
            yield held_up(sounds - device.buffer_seconds + BLOCK_SECONDS)
            if device in self._reopened:
                self._reopened.clear()
                yield (sounds := self.now + REOPENING_SECONDS)
            if lost := self.now > sounds:
                sounds = self.now
            samples = np.empty((BLOCK, 2), np.float32)
            self.relay.play(samples, sounds - self.now, lost and self._flags)
            self._heard.append((sounds, samples))
            sounds += BLOCK_SECONDS

    def _check(self):
        while True:
            self.statuses.append(self.relay.status(0))
            for device in self.relay.input, self.relay.output:
                if self.relay.is_due_a_resize(device):
                    self.relay.resize(device)
                    self._reopened.add(device)
            yield self.now + CHECK_SECONDS
