"""Runs a chain between a microphone and a speaker or a virtual microphone."""

import atexit
import contextlib
import threading
from collections.abc import Callable
from typing import Self

from diffbuf.plugin_bridge.group import AnyPlugin
from diffbuf.plugin_bridge.live.devices import (
    BUFFER_SECONDS,
    Device,
    DeviceStream,
    common_sample_rate,
    find_device,
)
from diffbuf.plugin_bridge.live.relay import LiveStatus, Relay
from diffbuf.plugin_bridge.live.sound_server import Route
from diffbuf.plugin_bridge.live.virtual_mic import open_virtual_mic, virtual_mic_device
from diffbuf.plugin_bridge.live.warm_up import effects_in, measure_chain

BLOCK_SECONDS = 0.01
JITTER_SECONDS = 1.5 * BUFFER_SECONDS  # input can come a whole device buffer at once, and output half of one
MAX_BUFFER_MS = 2000
CHECK_SECONDS = 0.5


class Live:
    """Plays the microphone through ``chain``, at a constant delay::

        with Live(Pedalboard([DiffusionBuffer(), Compressor()])) as live:
            while True:
                print(live.wait(1))

    Entering the block warms the chain up, measures it and starts the audio. If an effect was given no
    model and ``base`` cannot keep up, it changes to ``small`` with a warning. A chain that is still
    too slow raises RuntimeError. The chain's settings may be changed while it runs.

    Args:
        chain: A ``Pedalboard``, a ``Chain`` or a single effect.
        input_device: A number or part of a name from ``list_devices()``. Default: the system's.
        output_device: Likewise. Use headphones: a loudspeaker feeds back into the microphone.
        sample_rate: In Hz. Default: 48000, or else a rate that both devices take.
        channels: Of both devices.
        buffer_ms: The time allowed for processing and for irregular devices. It adds to the delay;
            raise it if there are dropouts. Default: chosen from the measurement.
        virtual_mic: Play into a new microphone of this name, which other programs can choose,
            instead of an output device. Needs PulseAudio or PipeWire.

    Raises:
        ValueError: A device does not exist, or does not take the format.
        RuntimeError: PortAudio is missing. Failures of the running audio, such as a vanished
            device or the chain's own exceptions, are raised by ``wait`` or on leaving the block.
    """

    def __init__(
        self,
        chain: AnyPlugin,
        input_device: Device = None,
        output_device: Device = None,
        *,
        sample_rate: int | None = None,
        channels: int = 1,
        buffer_ms: float | None = None,
        virtual_mic: str | None = None,
    ) -> None:
        least_buffer_ms = 3000 * BLOCK_SECONDS
        if buffer_ms is not None and not least_buffer_ms <= buffer_ms <= MAX_BUFFER_MS:
            raise ValueError(
                f"buffer_ms must be from {least_buffer_ms:g} to {MAX_BUFFER_MS}, not {buffer_ms}."
            )
        if virtual_mic is not None:
            if output_device is not None:
                raise ValueError("Choose either an output device or a virtual microphone.")
            output_device = virtual_mic_device(virtual_mic)
        self.chain, self.channels = chain, channels
        self._input, self._output = find_device(input_device, "input"), find_device(output_device, "output")
        self.sample_rate = common_sample_rate(self._input, self._output, channels, sample_rate)
        self._buffer_ms, self._virtual_mic = buffer_ms, virtual_mic
        self._effects = effects_in(chain)
        self._relay: Relay | None = None
        self._fixed_seconds = 0.0
        self._running: contextlib.ExitStack | None = None
        self._ended = threading.Event()
        self._errors: list[BaseException] = []

    def __enter__(self) -> Self:
        self.start()
        return self

    def __exit__(self, *exception: object) -> None:
        self.stop()

    def describe(self) -> str:
        """One line that names the devices and the format."""
        output = f"the virtual microphone {self._virtual_mic}" if self._virtual_mic else self._output["name"]
        return f"From {self._input['name']} to {output}, {self.channels} channel(s) at {self.sample_rate} Hz"

    @property
    def status(self) -> LiveStatus:
        """Levels, delay, load and dropouts: now, or as they were when the run stopped."""
        if self._relay is None:
            raise RuntimeError("The audio has not started. Use this object in a with block, or call start().")
        return self._relay.status(self._fixed_seconds + self._effect_latency() / self.sample_rate)

    def start(self) -> None:
        """Measure the chain and start the audio, which then runs in the background until ``stop``."""
        if self._running is not None:
            raise RuntimeError("The audio is running already.")
        rate, channels, block_frames = (
            self.sample_rate,
            self.channels,
            round(BLOCK_SECONDS * self.sample_rate),
        )
        timing = measure_chain(self.chain, rate, channels, block_frames)
        buffer_seconds = 2 * BLOCK_SECONDS + 1.5 * timing.slow_block_seconds + JITTER_SECONDS
        if self._buffer_ms is not None:
            buffer_seconds = self._buffer_ms / 1000
        relay = self._relay = Relay(self.chain, rate, channels, block_frames, round(buffer_seconds * rate))
        # The effects' share of the latency can change on the way, so the status adds it afresh.
        self._fixed_seconds = (timing.latency_samples - self._effect_latency()) / rate
        self._ended.clear()
        with contextlib.ExitStack() as running:
            running.callback(self._ended.set)
            routes = Route("source"), Route("sink")
            if self._virtual_mic is not None:
                routes = running.enter_context(open_virtual_mic(self._virtual_mic, rate, channels))
            self._repeat(running, relay.work, pause_seconds=0)
            # Two streams, because a duplex one corrupts audio on a busy machine without any flag.
            sides = zip((self._input, self._output), routes, (relay.capture, relay.play), strict=True)
            for device, route, callback in sides:
                stream = DeviceStream(device, route, rate, channels, block_frames, callback)
                running.callback(stream.close)
                stream.check()
                self._repeat(running, stream.check, CHECK_SECONDS)
            # Only the output's buffer stays full. The input's is emptied as soon as it holds a block.
            self._fixed_seconds += stream.latency_seconds
            self._running = running.pop_all()
        atexit.register(self.stop)

    def wait(self, seconds: float | None = None) -> LiveStatus:
        """Sleep for ``seconds``, or until ``stop``, and return the status. Raises if the audio fails."""
        if self._running is not None:
            self._ended.wait(seconds)
        if self._errors:
            self.stop()
        return self.status

    def stop(self) -> None:
        """Close the devices and remove the virtual microphone. Raises if the audio had failed."""
        atexit.unregister(self.stop)
        errors, running, self._running = self._errors[:1], self._running, None
        if running is not None:
            running.close()
        self._errors.clear()
        if errors:
            raise errors[0]

    def _effect_latency(self) -> int:
        return sum(effect.latency_samples or 0 for effect in self._effects)

    def _repeat(self, running: contextlib.ExitStack, job: Callable[[], None], pause_seconds: float) -> None:
        """Call ``job`` again and again on a new thread, until it fails or ``running`` closes."""
        done = threading.Event()

        def run() -> None:
            try:
                while not done.wait(pause_seconds):
                    job()
            except BaseException as error:
                self._errors.append(error)
                self._ended.set()

        thread = threading.Thread(target=run, name="diffbuf live", daemon=True)
        thread.start()
        running.callback(thread.join)
        running.callback(done.set)
