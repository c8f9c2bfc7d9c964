"""Runs a chain between a microphone and a speaker or a virtual microphone."""

import atexit
import contextlib
import threading
from collections.abc import Callable
from typing import Self

from diffbuf.plugin_bridge.effect import DiffusionBuffer
from diffbuf.plugin_bridge.group import AnyPlugin
from diffbuf.plugin_bridge.live.device_stream import DeviceStream
from diffbuf.plugin_bridge.live.devices import (
    PIPEWIRE_CYCLE,
    USUAL_CYCLE,
    Device,
    common_sample_rate,
    find_device,
)
from diffbuf.plugin_bridge.live.model_choice import ModelChoice
from diffbuf.plugin_bridge.live.relay import Relay
from diffbuf.plugin_bridge.live.route import Route
from diffbuf.plugin_bridge.live.sound_server import is_pipewire, leads_to_server, watch_server
from diffbuf.plugin_bridge.live.status import LiveStatus
from diffbuf.plugin_bridge.live.virtual_mic import open_virtual_mic, virtual_mic_device
from diffbuf.plugin_bridge.live.warm_up import measure_chain
from diffbuf.plugin_bridge.vst3.shadow import parts_of

MIN_BUFFER_MS, MAX_BUFFER_MS = 15, 2000
CHECK_SECONDS = 0.5


class Live:
    """Plays the microphone through ``chain``, with as little delay as the machine allows::

        with Live(Pedalboard([DiffusionBuffer(), Compressor()])) as live:
            while True:
                print(live.wait(1))

    Entering the block warms the chain up, measures it and starts the audio. A chain that is too slow
    raises RuntimeError. The chain's settings may be changed while it runs.

    An effect that names no model and sets no latency uses the model ``live`` at 48 ms until the run
    ends. If the default is too slow here, a cheaper setting takes over, with a warning.

    Args:
        chain: A ``Pedalboard``, a ``Chain`` or a single effect.
        input_device: A number or part of a name from ``list_devices()``. Default: the system's.
        output_device: Likewise. Use headphones: a loudspeaker feeds back into the microphone.
        sample_rate: In Hz. Default: 48000, or else a rate that both devices take.
        channels: Of both devices.
        buffer_ms: The time allowed for processing and for irregular devices. It adds to the delay.
            By default it starts small, grows after dropouts and shrinks again in pauses.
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
        if buffer_ms is not None and not MIN_BUFFER_MS <= buffer_ms <= MAX_BUFFER_MS:
            raise ValueError(f"buffer_ms must be from {MIN_BUFFER_MS} to {MAX_BUFFER_MS}, not {buffer_ms}.")
        if virtual_mic is not None:
            if output_device is not None:
                raise ValueError("Choose either an output device or a virtual microphone.")
            output_device = virtual_mic_device(virtual_mic)
        self.chain, self.channels = chain, channels
        self._input, self._output = find_device(input_device, "input"), find_device(output_device, "output")
        self.sample_rate = common_sample_rate(self._input, self._output, channels, sample_rate)
        self._is_on_server = leads_to_server(self._input["name"]) or leads_to_server(self._output["name"])
        self._cycle = PIPEWIRE_CYCLE if self._is_on_server and is_pipewire() else USUAL_CYCLE
        self._block_frames = round(self._cycle.block_seconds * self.sample_rate)
        self._buffer_seconds = None if buffer_ms is None else buffer_ms / 1000
        self._virtual_mic = virtual_mic
        self._effects: list[DiffusionBuffer] = []
        self._other_latency_samples = 0  # of the chain's plug-ins besides those effects
        self._relay: Relay | None = None
        self._final_status: LiveStatus | None = None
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
        if self._final_status is not None:
            return self._final_status
        if self._relay is None:
            raise RuntimeError("The audio has not started. Use this object in a with block, or call start().")
        # The effects' latency can change on the way, so it is read afresh.
        return self._relay.status((self._other_latency_samples + self._effect_latency()) / self.sample_rate)

    def start(self) -> None:
        """Measure the chain and start the audio, which then runs in the background until ``stop``."""
        if self._running is not None:
            raise RuntimeError("The audio is running already.")
        self._ended.clear()
        with contextlib.ExitStack() as running:
            running.callback(self._ended.set)
            relay = self._prepare_chain(running)
            self._repeat(running, relay.work, pause_seconds=0)
            self._open_devices(running, relay)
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

    def _prepare_chain(self, running: contextlib.ExitStack) -> Relay:
        """Choose the effects' models until ``running`` closes, and measure the chain."""
        self._effects = [part for part in parts_of(self.chain) if isinstance(part, DiffusionBuffer)]
        choices = [ModelChoice(effect) for effect in self._effects]
        running.callback(self.chain.reset)  # its containers have to learn the restored latency
        for choice in choices:
            running.callback(choice.restore)
        rate, channels = self.sample_rate, self.channels
        timing = measure_chain(self.chain, choices, rate, channels, self._block_frames)
        self._other_latency_samples = timing.latency_samples - self._effect_latency()
        self._relay = Relay(
            self.chain, rate, channels, self._cycle, timing.slow_block_seconds, self._buffer_seconds
        )
        self._final_status = None
        running.callback(self._keep_final_status)
        return self._relay

    def _open_devices(self, running: contextlib.ExitStack, relay: Relay) -> None:
        """Start both devices, and look after them until ``running`` closes."""
        routes = Route("source"), Route("sink")
        if self._virtual_mic is not None:
            routes = running.enter_context(
                open_virtual_mic(self._virtual_mic, self.sample_rate, self.channels)
            )
        # Two streams, because a duplex one corrupts audio on a busy machine without any flag.
        audio_format = self.sample_rate, self.channels, self._block_frames
        streams = {
            relay.input: DeviceStream(self._input, routes[0], *audio_format, relay.capture),
            relay.output: DeviceStream(self._output, routes[1], *audio_format, relay.play),
        }
        for timing, stream in streams.items():
            running.callback(stream.close)
            stream.open(timing.buffer_seconds)
        server_has_news = running.enter_context(watch_server()) if self._is_on_server else lambda: False

        def check() -> None:
            if server_has_news():
                for route in routes:
                    route.check()
            for timing, stream in streams.items():
                stream.check()
                if relay.is_due_a_resize(timing):
                    stream.close()
                    relay.resize(timing)
                    stream.open(timing.buffer_seconds)

        check()
        self._repeat(running, check, CHECK_SECONDS)

    def _keep_final_status(self) -> None:
        self._final_status = self.status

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
