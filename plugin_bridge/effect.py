"""The Diffusion Buffer as a pedalboard effect."""

import copy
import os
from typing import Any

from diffbuf.plugin_bridge.plugin import PythonPlugin
from diffbuf.runtime import Enhancer, Stream
from diffbuf.runtime.dsp.arrays import Floats

CONTROLS = ("mix", "max_attenuation_db", "lookahead_frames")


class _Streams:
    """Runs one stream at a time, and begins another after a reset or when the format changes."""

    def __init__(self, enhancer: Enhancer) -> None:
        self.enhancer = enhancer
        self.stream: Stream | None = None
        self.format: tuple[float, int] | None = None

    def latency_samples(self, sample_rate: float, channels: int) -> int:
        return self._stream_for(sample_rate, channels).latency_samples

    def process(self, block: Floats, sample_rate: float) -> Floats:
        return self._stream_for(sample_rate, len(block)).process(block)

    def reset(self) -> None:
        self.stream = None

    def _stream_for(self, sample_rate: float, channels: int) -> Stream:
        if self.stream is None or self.format != (sample_rate, channels):
            self.stream = self.enhancer.stream(sample_rate, channels)
            self.format = (sample_rate, channels)
        return self.stream


class DiffusionBuffer(PythonPlugin):
    """Removes noise from speech. Use it like any other pedalboard effect::

        board = Pedalboard([HighpassFilter(80), DiffusionBuffer(), Compressor()])
        clean = board(audio, sample_rate)                 # a whole recording
        out = board(block, sample_rate, reset=False)      # the next block of a stream

    It takes the arguments of ``diffbuf.runtime.Enhancer``. In place of the model it also takes a ready
    ``Enhancer``, so that many effects share one loaded network; each still has its own ``mix``,
    ``max_attenuation_db`` and ``lookahead_frames``. Those three can be set at any time, from any thread.

    pedalboard's containers hold it on Linux, if it was created on the main thread.
    ``diffbuf.plugin_bridge.Chain`` holds it everywhere.
    """

    def __init__(
        self, model: str | os.PathLike[str] | Enhancer | None = None, *arguments: Any, **settings: Any
    ) -> None:
        # If no model is named, a live run may fall back on the smaller one.
        self._load_small = (lambda: Enhancer("small", *arguments, **settings)) if model is None else None
        if not isinstance(model, Enhancer):
            enhancer = Enhancer("base" if model is None else model, *arguments, **settings)
        elif arguments or settings.keys() - CONTROLS:
            raise TypeError(
                f"With a ready Enhancer, an effect takes only these options: {', '.join(CONTROLS)}."
            )
        else:
            enhancer = copy.copy(model)
            for name, value in settings.items():
                setattr(enhancer, name, value)
        self._streams = _Streams(enhancer)
        super().__init__(self._streams)

    @property
    def enhancer(self) -> Enhancer:
        """The model, for reading ``device``, ``latency_ms``, ``frames_per_step`` and so on."""
        return self._streams.enhancer

    @property
    def mix(self) -> float:
        """The share of the cleaned signal, from 0 to 1. The rest is the input, delayed to match."""
        return self.enhancer.mix

    @mix.setter
    def mix(self, value: float) -> None:
        self._control("mix", value)

    @property
    def max_attenuation_db(self) -> float | None:
        """The most that the noise is lowered by, or None for no limit."""
        return self.enhancer.max_attenuation_db

    @max_attenuation_db.setter
    def max_attenuation_db(self, value: float | None) -> None:
        self._control("max_attenuation_db", value)

    @property
    def lookahead_frames(self) -> int:
        """The later frames that the network sees before it emits one.

        A change crossfades at once, skipping or repeating a little audio. Inside one of pedalboard's
        own containers, which learn the latency only when a stream begins, it waits for the next reset.
        """
        return self.enhancer.lookahead_frames

    @lookahead_frames.setter
    def lookahead_frames(self, value: int) -> None:
        with self._lock:
            self._control("lookahead_frames", value, now=not self._latency_is_fixed)

    @property
    def latency_samples(self) -> int | None:
        """The present delay, at the sample rate of the latest audio. None before there was any."""
        with self._lock:
            return (
                None if self._streams.format is None else self._streams.latency_samples(*self._streams.format)
            )

    def __repr__(self) -> str:
        return f"<diffbuf.plugin_bridge.DiffusionBuffer of {self.enhancer!r}>"

    def _control(self, name: str, value: object, now: bool = True) -> None:
        with self._lock:
            setattr(self.enhancer, name, value)
            if now and self._streams.stream is not None:
                setattr(self._streams.stream, name, value)

    def _fall_back_to_small(self) -> bool:
        """Change to the smaller model if none was named, and tell whether that happened."""
        if self._load_small is None:
            return False
        controls = {name: getattr(self, name) for name in CONTROLS}
        self._streams.enhancer = self._load_small()
        self._load_small = None
        for name, value in controls.items():
            setattr(self, name, value)
        self.reset()
        return True
