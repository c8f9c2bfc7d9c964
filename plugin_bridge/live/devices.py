"""Finding and opening audio devices through PortAudio."""

import contextlib
from collections.abc import Callable
from typing import Any, Literal

from diffbuf.plugin_bridge.live.sound_server import Route
from diffbuf.runtime.dsp.arrays import Floats

Device = int | str | None
"""A number or part of a name from ``list_devices``, or None for the system's default."""

BUFFER_SECONDS = 0.04
"""The buffer asked of each device. Python callbacks sometimes have to wait for the GIL."""
SILENT_CHECKS = 8


def portaudio() -> Any:
    """The ``sounddevice`` module. It is imported late, because that fails without PortAudio."""
    try:
        import sounddevice
    except OSError as error:
        raise RuntimeError(
            "Live audio needs the PortAudio library. On Debian and Ubuntu: sudo apt install libportaudio2"
        ) from error
    return sounddevice


def list_devices() -> str:
    """A table of the audio devices, in which ``>`` and ``<`` mark the default input and output."""
    return str(portaudio().query_devices()) or "No audio devices were found."


def find_device(device: Device, kind: Literal["input", "output"]) -> dict[str, Any]:
    """sounddevice's description of ``device``."""
    sounddevice = portaudio()
    try:
        return dict(sounddevice.query_devices(device, kind))
    except (ValueError, sounddevice.PortAudioError) as error:
        cause = error if isinstance(error, ValueError) else f"There is no {kind} device {device}"
        if device is None:
            cause = f"There is no default {kind} device"
        raise ValueError(f"{cause}. List the devices with: diffbuf live --list-devices") from None


def common_sample_rate(
    source: dict[str, Any], sink: dict[str, Any], channels: int, wanted: int | None
) -> int:
    """``wanted``, or else a usual rate, after checking that both devices take it."""
    sounddevice = portaudio()
    rates = [48000, source["default_samplerate"], sink["default_samplerate"]] if wanted is None else [wanted]
    for rate in rates:
        try:
            sounddevice.check_input_settings(source["index"], channels, samplerate=rate)
            sounddevice.check_output_settings(sink["index"], channels, samplerate=rate)
        except sounddevice.PortAudioError as error:
            cause = error.args[0]
        else:
            return int(rate)
    raise ValueError(
        f"{source['name']!r} and {sink['name']!r} do not both take {channels} channel(s) at {rates[0]} Hz: "
        f"{cause}. Choose other devices, or another sample rate or channel count."
    )


class DeviceStream:
    """A running stream of ``device`` along ``route``, which says whether it records or plays.

    ``callback`` gets the (frames, channels) to read or fill, and whether the device lost audio.
    """

    def __init__(
        self,
        device: dict[str, Any],
        route: Route,
        sample_rate: int,
        channels: int,
        block_frames: int,
        callback: Callable[[Floats, bool], None],
    ) -> None:
        def on_block(samples: Floats, frames: int, times: object, flags: object) -> None:
            self._silent_checks = 0
            callback(samples, bool(flags))

        sounddevice = portaudio()
        kind = sounddevice.InputStream if route.kind == "source" else sounddevice.OutputStream
        options = {"dtype": "float32", "latency": BUFFER_SECONDS, "callback": on_block}
        self._name, self._route, self._silent_checks = device["name"], route, 0
        with contextlib.ExitStack() as on_failure:
            try:
                with route.opening(self._name):
                    self._stream = kind(sample_rate, block_frames, device["index"], channels, **options)
                    on_failure.callback(self.close)
                    self._stream.start()
            except sounddevice.PortAudioError as error:
                raise RuntimeError(f"Cannot open the audio device {self._name!r}: {error.args[0]}") from None
            on_failure.pop_all()
        self.latency_seconds: float = self._stream.latency

    def check(self) -> None:
        """Raise if the device has gone. Checks are counted, not timed, as the whole process may be paused."""
        self._silent_checks += 1
        if self._silent_checks > SILENT_CHECKS or not self._stream.active:
            raise RuntimeError(f"The audio device {self._name!r} has stopped. Was it unplugged?")
        self._route.check()

    def close(self) -> None:
        self._stream.close()
