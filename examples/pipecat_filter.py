"""A Pipecat input filter, which cleans the caller's audio before voice detection and transcription.

Needs diffbuf.runtime and pipecat-ai. Copy this file into your bot, and give each transport a filter:

    enhancer = Enhancer(latency_ms=48)  # loaded once, for all calls
    params = TransportParams(audio_in_enabled=True, audio_in_filter=DiffbufFilter(enhancer))

FilterEnableFrame switches it on and off. FilterUpdateSettingsFrame sets mix and max_attenuation_db.
"""

import asyncio
import copy

from pipecat.audio.filters.base_audio_filter import BaseAudioFilter
from pipecat.frames.frames import FilterControlFrame, FilterEnableFrame, FilterUpdateSettingsFrame

from diffbuf.runtime import Enhancer, Stream


class DiffbufFilter(BaseAudioFilter):
    """Removes noise from one transport's audio. Each frame keeps its length, and comes later by the latency.

    Args:
        enhancer: The model, which any number of filters may share.
        channels: The transport's ``audio_in_channels``, which Pipecat does not tell its filters.
    """

    stream: Stream
    """From the start of the transport on. Its ``voice_share`` tells how much of the audio is voice."""

    def __init__(self, enhancer: Enhancer, channels: int = 1) -> None:
        self._enhancer = copy.copy(enhancer)  # the same network, with settings of its own
        self._channels, self._enabled = channels, True

    async def start(self, sample_rate: int) -> None:
        self.stream = await asyncio.to_thread(self._enhancer.stream, sample_rate, self._channels)

    async def stop(self) -> None:
        """A stream holds only memory, so there is nothing to close."""

    async def process_frame(self, frame: FilterControlFrame) -> None:
        if isinstance(frame, FilterEnableFrame):
            self._enabled = frame.enable
        elif isinstance(frame, FilterUpdateSettingsFrame):
            if unknown := frame.settings.keys() - {"mix", "max_attenuation_db"}:
                raise ValueError(f"The settings are mix and max_attenuation_db, not {sorted(unknown)}.")
            for name, value in frame.settings.items():
                setattr(self._enhancer, name, value)
        self.stream.max_attenuation_db = self._enhancer.max_attenuation_db
        # Switched off, the stream runs on and plays its input, so no audio is skipped or repeated.
        self.stream.mix = self._enhancer.mix if self._enabled else 0.0

    async def filter(self, audio: bytes) -> bytes:
        # A step of the network takes some milliseconds, for which the event loop must not wait.
        return await asyncio.to_thread(self.stream.process_pcm16, audio)
