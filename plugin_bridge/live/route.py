"""The device behind one of our streams on a sound server."""

import contextlib
import os
import re
import uuid
from collections.abc import Collection, Iterator

from diffbuf.plugin_bridge.live.sound_server import Kind, pactl, server_devices


class Route:
    """The source or sink of one stream of ours. The server moves a stream unasked when its device goes away.

    Args:
        kind: Whether the stream records from a source or plays into a sink.
        device: Where to open it. Default: where the server likes.
        avoid: Devices from which to move it back.
    """

    def __init__(self, kind: Kind, device: str | None = None, avoid: Collection[str] = ()) -> None:
        self.kind, self._device, self._avoid = kind, device, avoid
        self._stream_kind = "source-output" if kind == "source" else "sink-input"
        self._tag = uuid.uuid4().hex
        self._device_index: str | None = None
        # The server remembers moves by name, and ours should not steer runs that choose no device.
        self._application = "diffbuf" if device is None else "diffbuf-virtual-mic"

    @contextlib.contextmanager
    def opening(self) -> Iterator[None]:
        """A block in which to open the stream. It sets the environment that the server's clients read."""
        properties = f"application.name={self._application} diffbuf.route={self._tag}"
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

    def check(self) -> None:
        """Raise if the stream's device has gone. A move to another one that the user chose is fine."""
        found = self._find_stream()
        if found is None or found["device"] == self._device_index:
            return
        devices = server_devices(self.kind)
        if self._device is not None and self._device not in devices.values():
            raise RuntimeError(f"The audio device {self._device!r} has gone. Was it unplugged?")
        device = devices.get(found["device"])
        if device in self._avoid and self._device is not None:
            pactl(f"move-{self._stream_kind}", found["stream"], self._device)
        elif device is not None:
            self._device_index, self._device = found["device"], device

    def _find_stream(self) -> re.Match[str] | None:
        """The indexes of our ``stream`` and of its ``device``, if the server has it."""
        for entry in pactl("list", f"{self._stream_kind}s").split("\n\n"):
            if self._tag in entry:
                return re.search(r"#(?P<stream>\d+)\n.*?\t(Source|Sink): (?P<device>\d+)", entry, re.DOTALL)
        return None
