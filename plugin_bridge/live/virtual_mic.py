"""A microphone that other programs can choose, on PulseAudio and on PipeWire."""

import contextlib
import os
import re
import subprocess
from collections.abc import Iterator

from diffbuf.plugin_bridge.live.devices import portaudio
from diffbuf.plugin_bridge.live.sound_server import PORTAUDIO_DEVICES, Route, pactl, server_devices

# Waits for a line or for the end of its input, which also comes when this process is killed.
_REMOVER = 'trap "" HUP INT TERM; read -r _; pactl unload-module "$1"'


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
            "norewinds=1",  # or PulseAudio lets up to two seconds gather
        ),
        _module(
            "module-remap-source",
            f"master={monitor} source_name={name} source_properties=device.description={name}",
        ),
    ):
        yield Route("source", real_mic, avoid=(name, monitor)), Route("sink", sink)


@contextlib.contextmanager
def _module(*arguments: str) -> Iterator[None]:
    remover = subprocess.Popen(
        ["sh", "-c", _REMOVER, "sh", pactl("load-module", *arguments)],
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        start_new_session=True,
    )
    try:
        yield
    finally:
        remover.communicate(b"\n")
