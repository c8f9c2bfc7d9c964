"""A microphone that other programs can choose, on PulseAudio and on PipeWire."""

import contextlib
import os
import re
from collections.abc import Iterator

from diffbuf.plugin_bridge.live.devices import portaudio
from diffbuf.plugin_bridge.live.route import Route
from diffbuf.plugin_bridge.live.sound_server import (
    PORTAUDIO_DEVICES,
    companion,
    is_pipewire,
    pactl,
    server_devices,
)


def virtual_mic_device(name: str) -> str:
    """Check that a virtual microphone can be made, and return the PortAudio device that will lead to it."""
    # The server parses its arguments again, so nothing may get in that it could take for syntax.
    if not re.fullmatch(r"[A-Za-z][A-Za-z0-9_.-]{0,63}", name):
        raise ValueError(
            f"A virtual microphone's name takes a letter, then letters, digits or _.-, not {name!r}."
        )
    try:
        pactl("info")
    except RuntimeError as error:
        raise RuntimeError(f"A virtual microphone needs PulseAudio or PipeWire, on Linux. {error}") from None
    names = {device["name"] for device in portaudio().query_devices()}
    for device in PORTAUDIO_DEVICES:
        if device in names:
            return device
    raise RuntimeError(
        "PortAudio does not see the sound server. On Debian and Ubuntu: sudo apt install libasound2-plugins"
    )


@contextlib.contextmanager
def open_virtual_mic(name: str, sample_rate: int, channels: int) -> Iterator[tuple[Route, Route]]:
    """Make a sink, and a source called ``name`` that offers what it hears.

    Yields our input and output routes. The devices are removed at the end, or when this process is killed.
    """
    if name in server_devices("source").values():
        raise RuntimeError(f"A microphone named {name!r} exists already. Stop it or choose another name.")
    # Asked now, since ours may become the default. The server then moves our own input there as well.
    real_mic = os.environ.get("PULSE_SOURCE") or pactl("get-default-source")
    sink, monitor = f"{name}.sink", f"{name}.sink.monitor"
    with (
        _module(
            "module-null-sink",
            f"sink_name={sink} sink_properties=device.description={sink}",
            f"rate={sample_rate} channels={channels} format=float32le",
            # PulseAudio would let up to two seconds gather. PipeWire rejects the argument after 1.6.
            *([] if is_pipewire() else ["norewinds=1"]),
        ),
        _module(
            "module-remap-source",
            f"master={monitor} source_name={name} source_properties=device.description={name}",
        ),
    ):
        yield Route("source", real_mic, avoid=(name, monitor)), Route("sink", sink)


def _module(*arguments: str) -> contextlib.AbstractContextManager[object]:
    """Load one of the server's modules, for the time of a ``with`` block."""
    index = pactl("load-module", *arguments)
    return companion('trap "" HUP INT TERM; read -r _; pactl unload-module "$1"', index)
