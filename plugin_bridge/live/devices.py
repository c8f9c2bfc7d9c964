"""Finding audio devices through PortAudio."""

from typing import Any, Literal, NamedTuple

Device = int | str | None
"""A number or part of a name from ``list_devices``, or None for the system's default."""


class Cycle(NamedTuple):
    """The length of the blocks that the devices move, and the fewest that their buffers hold."""

    block_seconds: float
    least_blocks: int


USUAL_CYCLE = Cycle(0.005, 4)
"""PulseAudio delivers blocks punctually only if they last whole microseconds."""
PIPEWIRE_CYCLE = Cycle(256 / 48000, 3)
"""PipeWire does so only for a power of two of frames, and holds one more block itself."""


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
