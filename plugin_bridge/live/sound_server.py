"""PulseAudio and PipeWire through ``pactl``, for what PortAudio cannot see behind its one device."""

import contextlib
import os
import re
import subprocess
import uuid
from collections.abc import Collection, Iterator
from typing import Literal

Kind = Literal["source", "sink"]

PORTAUDIO_DEVICES = ("pulse", "pipewire")


def pactl(*arguments: str) -> str:
    try:
        result = subprocess.run(
            ["pactl", *arguments],
            env=os.environ | {"LC_ALL": "C"},  # its output is translated otherwise
            capture_output=True,
            errors="replace",
            timeout=10,
            start_new_session=True,  # or Ctrl-C would look like a failure of the server
        )
    except FileNotFoundError:
        raise RuntimeError(
            "pactl is missing. On Debian and Ubuntu: sudo apt install pulseaudio-utils"
        ) from None
    except subprocess.TimeoutExpired:
        raise RuntimeError("The sound server does not answer.") from None
    if result.returncode:
        raise RuntimeError(f"The sound server failed: {' '.join(result.stderr.split())}")
    return result.stdout.strip()


def server_devices(kind: Kind) -> dict[str, str]:
    """The names of the server's sources or sinks, by index."""
    rows = [line.split("\t") for line in pactl("list", "short", f"{kind}s").splitlines()]
    return {index: name for index, name, *_ in rows}


class Route:
    """Follows one stream of ours, which the server moves unannounced when its device goes away.

    Args:
        kind: Whether the stream records from a source or plays into a sink.
        device: Where to open it. Default: where the server likes.
        avoid: Devices from which to move it back.
    """

    def __init__(self, kind: Kind, device: str | None = None, avoid: Collection[str] = ()) -> None:
        self.kind, self._device, self._avoid = kind, device, avoid
        self._stream_kind = "source-output" if kind == "source" else "sink-input"
        self._tag = uuid.uuid4().hex
        self._index: str | None = None
        self._through_server = False

    @contextlib.contextmanager
    def opening(self, portaudio_device: str) -> Iterator[None]:
        """Open the stream inside this block. The server's client libraries read the environment."""
        # The server remembers moves by name, and ours should not steer runs that choose no device.
        name = "diffbuf" if self._device is None else "diffbuf-virtual-mic"
        properties = f"application.name={name} diffbuf.route={self._tag}"
        values = {"PULSE_PROP_OVERRIDE": properties, "PIPEWIRE_PROPS": f"{{ {properties} }}"}
        if self._device is not None:
            values |= {f"PULSE_{self.kind.upper()}": self._device, "PIPEWIRE_NODE": self._device}
        before = {key: os.environ[key] for key in values if key in os.environ}
        os.environ.update(values)
        try:
            yield
        finally:
            for key in values:
                del os.environ[key]
            os.environ.update(before)
        if portaudio_device in (*PORTAUDIO_DEVICES, "default"):
            with contextlib.suppress(RuntimeError):  # plain ALSA has no server, and no pactl
                self._through_server = self._find_stream() is not None

    def check(self) -> None:
        """Raise if the stream's device has gone. A move to another one that the user chose is fine."""
        found = self._find_stream() if self._through_server else None
        if found is None or found["device"] == self._index:
            return
        devices = server_devices(self.kind)
        if self._device is not None and self._device not in devices.values():
            raise RuntimeError(f"The audio device {self._device!r} has gone. Was it unplugged?")
        device = devices.get(found["device"])
        if device in self._avoid and self._device is not None:
            pactl(f"move-{self._stream_kind}", found["stream"], self._device)
        elif device is not None:
            self._index, self._device = found["device"], device

    def _find_stream(self) -> re.Match[str] | None:
        for entry in pactl("list", f"{self._stream_kind}s").split("\n\n"):
            if self._tag in entry:
                return re.search(r"#(?P<stream>\d+)\n.*?\t(Source|Sink): (?P<device>\d+)", entry, re.DOTALL)
        return None
