"""The Diffusion Buffer as a pedalboard effect."""

import copy
import difflib
import inspect
import os
from typing import TYPE_CHECKING, Any

from diffbuf.plugin_bridge.vst3.plugin import PythonPlugin
from diffbuf.runtime import Enhancer, Stream
from diffbuf.runtime.dsp.arrays import Floats

CONTROLS = ("mix", "max_attenuation_db", "lookahead_frames")


class _StreamProcessor:
    """A ``Processor`` with one stream at a time. A reset or a change of format begins another."""

    def __init__(self, enhancer: Enhancer) -> None:
        self.enhancer = enhancer
        self.stream: Stream | None = None
        self.format: tuple[float, int] | None = None
        """The sample rate and channel count of the latest audio."""

    def latency_samples(self, sample_rate: float, channels: int) -> int:
        return self._stream_for(sample_rate, channels).latency_samples

    def present_latency_samples(self) -> int | None:
        return None if self.format is None else self.latency_samples(*self.format)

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
    If no model is named, ``Live`` chooses one for the time of its run.

    pedalboard's containers hold it on Linux, if it was created on the main thread.
    ``diffbuf.plugin_bridge.Chain`` holds it everywhere.

    A copy, or a pickled effect, has the same settings and a fresh state.
    """

    def __init__(
        self, model: str | os.PathLike[str] | Enhancer | None = None, *arguments: Any, **settings: Any
    ) -> None:
        if not isinstance(model, Enhancer):
            enhancer = Enhancer(model, *arguments, **settings)
        elif arguments or settings.keys() - CONTROLS:
            raise TypeError(
                f"With a ready Enhancer, an effect takes only these options: {', '.join(CONTROLS)}."
            )
        else:
            enhancer = copy.copy(model)
            for name, value in settings.items():
                setattr(enhancer, name, value)
        # With no model named, a live run chooses one that suits the other arguments.
        self._arguments_if_no_model: dict[str, Any] | None = None
        if model is None:
            self._arguments_if_no_model = (
                inspect.signature(Enhancer).bind(None, *arguments, **settings).arguments
            )
            del self._arguments_if_no_model["model"]
        self._lookahead_was_set = False
        self._streams = _StreamProcessor(enhancer)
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
        self._set_control("mix", value)

    @property
    def max_attenuation_db(self) -> float | None:
        """The most that the noise is lowered by, or None for no limit."""
        return self.enhancer.max_attenuation_db

    @max_attenuation_db.setter
    def max_attenuation_db(self, value: float | None) -> None:
        self._set_control("max_attenuation_db", value)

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
            self._set_control("lookahead_frames", value, now=not self._processor.latency_is_fixed)
            self._lookahead_was_set = True

    @property
    def latency_samples(self) -> int | None:
        """The present delay, at the sample rate of the latest audio. None before there was any."""
        return self._locked(self._streams.present_latency_samples)

    def __repr__(self) -> str:
        return f"<diffbuf.plugin_bridge.DiffusionBuffer of {self.enhancer!r}>"

    def __reduce__(self) -> tuple[Any, ...]:
        state = {name: getattr(self, name) for name in ("_arguments_if_no_model", "_lookahead_was_set")}
        return self._plain_class(), (self.enhancer,), state

    if not TYPE_CHECKING:  # type checkers would accept every name

        def __getattr__(self, name: str) -> Any:
            raise self._unknown_attribute(name)

        def __setattr__(self, name: str, value: object) -> None:
            # As with pedalboard's effects, only a subclass may add attributes.
            is_subclass = type(self).__module__ != __name__
            if not (is_subclass or name.startswith("_") or hasattr(type(self), name)):
                raise self._unknown_attribute(name)
            super().__setattr__(name, value)

    def _unknown_attribute(self, name: str) -> AttributeError:
        message = f"{type(self).__name__} has no attribute {name!r}."
        public_names = [known for known in dir(DiffusionBuffer) if not known.startswith("_")]
        if not name.startswith("_") and hasattr(Enhancer, name):
            message += f" Did you mean 'enhancer.{name}'?"
        elif similar := difflib.get_close_matches(name, public_names, 1):
            message += f" Did you mean {similar[0]!r}?"
        return AttributeError(f"{message} The settings that can be changed are {', '.join(CONTROLS)}.")

    def _set_control(self, name: str, value: object, now: bool = True) -> None:
        with self._lock:
            setattr(self.enhancer, name, value)
            if now and self._streams.stream is not None:
                setattr(self._streams.stream, name, value)

    def _replace_enhancer(self, enhancer: Enhancer) -> None:
        """Go on with another model and a fresh state. The mix, the limit and a set look-ahead stay."""
        with self._lock:
            enhancer.mix, enhancer.max_attenuation_db = self.mix, self.max_attenuation_db
            if self._lookahead_was_set:
                enhancer.lookahead_frames = self.lookahead_frames
            self._streams.enhancer = enhancer
            self.reset()
