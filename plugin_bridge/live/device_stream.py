"""A running PortAudio stream, which notices when its device has gone."""

from collections.abc import Callable
from typing import Any

from diffbuf.plugin_bridge.live.devices import portaudio
from diffbuf.plugin_bridge.live.route import Route
from diffbuf.runtime.dsp.arrays import Floats

MAX_CHECKS_WITHOUT_AUDIO = 8


class DeviceStream:
    """A stream of ``device`` along ``route``, which says whether it records or plays.

    ``callback`` gets the (frames, channels) to read or fill, the seconds between now and their sound,
    and whether the device lost audio. The stream can be opened again after it was closed.
    """

    def __init__(
        self,
        device: dict[str, Any],
        route: Route,
        sample_rate: int,
        channels: int,
        block_frames: int,
        callback: Callable[[Floats, float, bool], None],
    ) -> None:
        self._name, self._route, self._callback = device["name"], route, callback
        self._format = sample_rate, block_frames, device["index"], channels
        self._block_seconds = block_frames / sample_rate
        self._records = route.kind == "source"
        self._stream: Any = None
        self._nominal_latency_seconds = 0.0
        self._checks_without_audio = 0

    def open(self, buffer_seconds: float) -> None:
        """Start the audio, with a device buffer of about ``buffer_seconds``."""
        sounddevice = portaudio()
        kind = sounddevice.InputStream if self._records else sounddevice.OutputStream
        # PortAudio adds a block, and rounds up. A little less keeps rounding errors from adding more.
        latency_seconds = buffer_seconds - 1.1 * self._block_seconds
        try:
            with self._route.opening():
                self._stream = kind(*self._format, "float32", latency_seconds, callback=self._on_block)
                self._nominal_latency_seconds = self._stream.latency
                self._stream.start()
        except sounddevice.PortAudioError as error:
            raise RuntimeError(f"Cannot open the audio device {self._name!r}: {error.args[0]}") from None

    def check(self) -> None:
        """Raise if the device has gone. Checks are counted, not timed, as the whole process may be paused."""
        self._checks_without_audio += 1
        if self._checks_without_audio > MAX_CHECKS_WITHOUT_AUDIO or not self._stream.active:
            raise RuntimeError(f"The audio device {self._name!r} has stopped. Was it unplugged?")

    def close(self) -> None:
        if self._stream is not None:
            self._stream.close()
            self._stream = None

    def _on_block(self, samples: Floats, frames: int, times: Any, flags: object) -> None:
        self._checks_without_audio = 0
        sound_seconds = times.inputBufferAdcTime if self._records else times.outputBufferDacTime
        if not (sound_seconds and times.currentTime):  # some of PortAudio's host APIs give no times
            latency_seconds = self._nominal_latency_seconds
        elif self._records:
            # A block cannot come before its end was heard, though sound servers report so.
            latency_seconds = max(times.currentTime - sound_seconds, self._block_seconds)
        else:
            latency_seconds = sound_seconds - times.currentTime
        self._callback(samples, latency_seconds, bool(flags))
