"""``Enhancer``: a loaded model, and the ways to send audio through it."""

import math
import operator
import os
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Literal, Self

import numpy as np

from diffbuf.runtime.audio import peak_of, to_channels_first
from diffbuf.runtime.backends.cpu import cores
from diffbuf.runtime.backends.devices import open_network
from diffbuf.runtime.buffer import ReverseStep
from diffbuf.runtime.dsp.arrays import Audio, Floats
from diffbuf.runtime.model_file import BUNDLED, ModelFile
from diffbuf.runtime.settings import Controls, Settings, choose_step
from diffbuf.runtime.shutdown import safe_at_exit
from diffbuf.runtime.stream import Stream, process_together

LIVE_MODEL_UP_TO_MS = 80
_MAX_DEFAULT_THREADS = 4
_SOUND_SETTINGS = (
    "frames_per_step",
    "lookahead_frames",
    "noise_scale",
    "seed",
    "max_attenuation_db",
    "mix",
    "precision",
    "link_channels",
)


class Enhancer(Controls):
    """Removes noise from speech. Its streams share the loaded model, and may run on different threads.

    Args:
        model: ``"base"``, ``"small"``, ``"live"``, or the path of an exported ``.onnx`` file. The default is
            ``"live"`` for a ``latency_ms`` of up to 80, and otherwise ``"base"``.
        device: ``"cpu"``, ``"cuda"``, ``"cuda:N"``, or ``"auto"`` for CUDA where it works.
        frames_per_step: The frames that enter per network call. More is cheaper and later.
        lookahead_frames: The later frames that the network sees before it emits one.
        noise_scale: Multiplies every Gaussian draw: 0 is deterministic, 1 the paper's sampler.
        seed: Each stream's noise starts from it.
        threads: CPU threads of a call. One by default; up to four offline and for window models.
        latency_ms: Chooses ``frames_per_step`` and ``lookahead_frames`` within this algorithmic latency.
        max_attenuation_db: Lowers noise by at most this much. None is no limit, and ``"auto"`` the
            model's own, which is 40 for the bundled ones.
        mix: The share of the cleaned signal. The rest is the input.
        precision: ``"fp32"`` is exact. ``"fp16"`` on CUDA and ``"int8"`` on the CPU are faster. ``"auto"`` is
            int8 for a bundled model on an x86 processor with AVX2, and otherwise fp32.
        link_channels: Keeps a voice that several channels share at its place between them.
        offline: Choose omitted settings for speed, regardless of latency. Use it for recordings.

    An omitted ``frames_per_step``, ``lookahead_frames`` or ``noise_scale`` comes from the model file.

    Raises:
        ValueError: A setting is out of range, or the file is not a model.
        RuntimeError: CUDA was asked for and does not work.
    """

    @safe_at_exit
    def __init__(
        self,
        model: str | os.PathLike[str] | None = None,
        device: str = "auto",
        frames_per_step: int | None = None,
        lookahead_frames: int | None = None,
        noise_scale: float | None = None,
        seed: int = 0,
        threads: int | None = None,
        *,
        latency_ms: float | None = None,
        max_attenuation_db: float | Literal["auto"] | None = "auto",
        mix: float = 1.0,
        precision: str = "auto",
        link_channels: bool = True,
        offline: bool = False,
    ) -> None:
        if model is None:
            model = "live" if latency_ms is not None and latency_ms <= LIVE_MODEL_UP_TO_MS else "base"
        self._file = file = ModelFile(model)
        self._device_asked = device
        self.model_name, self.config = os.fspath(model), file.config
        step, lookahead = choose_step(self.config, frames_per_step, lookahead_frames, latency_ms, offline)
        if max_attenuation_db == "auto":
            max_attenuation_db = self.config.defaults.max_attenuation_db
        self._settings = Settings(self.config, step, lookahead, max_attenuation_db, mix, seed, link_channels)
        if noise_scale is None:
            noise_scale = self.config.defaults.noise_scale
        if not 0 <= noise_scale < math.inf:
            raise ValueError(f"noise_scale must be 0 or more, not {noise_scale}.")
        if threads is None:
            threads = min(cores(), _MAX_DEFAULT_THREADS) if offline or not self.config.carried else 1
        if operator.index(threads) < 1:
            raise ValueError(f"threads must be 1 or more, not {threads}.")
        self._noise_scale, self._threads = noise_scale, threads
        self._step = ReverseStep(self.config, step, noise_scale)
        prefer_int8 = model in BUNDLED and not noise_scale  # their calibration saw no sampling noise
        self._network = open_network(file, step, device, threads, precision, prefer_int8)

    @property
    def device(self) -> str:
        """Where the network runs: ``"cpu"`` or ``"cuda:N"``."""
        return self._network.device

    @property
    def noise_scale(self) -> float:
        return self._noise_scale

    @property
    def threads(self) -> int:
        return self._threads

    @property
    def step_ms(self) -> float:
        """The audio that one network call takes in, and so the time that a live call may take."""
        return 1000 * self.frames_per_step * self.config.front_end.hop / self.config.front_end.sample_rate

    @property
    def needs_peak(self) -> bool:
        """Whether the model was trained on signals divided by their peak."""
        return self.config.front_end.level == "peak"

    @property
    def precision(self) -> str:
        """The arithmetic in use: ``"fp32"``, ``"fp16"`` or ``"int8"``."""
        return self._network.precision

    def fingerprint(self) -> dict[str, Any]:
        """All that decides how the output sounds, as JSON values: the model's hash and the settings."""
        return {"model": self._file.digest, **{name: getattr(self, name) for name in _SOUND_SETTINGS}}

    def __copy__(self) -> Self:
        """An enhancer with settings of its own. The loaded network holds no audio, so it is shared."""
        twin = object.__new__(type(self))
        vars(twin).update(vars(self))
        return twin

    def __deepcopy__(self, memo: object) -> Self:
        return self.__copy__()

    def __getstate__(self) -> dict[str, Any]:
        model = self.model_name if self.model_name in BUNDLED else self._file.path
        return self.fingerprint() | {"path": model, "device": self._device_asked, "threads": self.threads}

    def __setstate__(self, state: dict[str, Any]) -> None:
        digest, path = state.pop("model"), state.pop("path")
        Enhancer.__init__(self, path, **state)
        if path not in BUNDLED and self._file.digest != digest:
            raise ValueError(f"{path} is no longer the model that this Enhancer was pickled with.")

    def describe(self) -> str:
        return (
            f"{self.model_name} on {self.device} in {self.precision}, {self.latency_ms:.0f} ms latency "
            f"(frames_per_step={self.frames_per_step}, lookahead_frames={self.lookahead_frames})"
        )

    def __repr__(self) -> str:
        return f"<Enhancer {self.describe()}>"

    def stream(
        self, sample_rate: float, channels: int = 1, peak: float | None = None, *, channels_last: bool = False
    ) -> Stream:
        """Start a stream, at any rate from 4 to 384 kHz and with up to 32 channels.

        ``peak`` is the whole signal's largest magnitude, if it is known. Only models with ``needs_peak``
        use it, and without it they take the peak so far. With ``channels_last``, blocks are
        (frames, channels), as sounddevice's are.
        """
        return Stream(self._network, self._step, self._settings, sample_rate, channels, peak, channels_last)

    def process_many(self, streams: Sequence[Stream], blocks: Sequence[Audio]) -> list[Floats]:
        """Give each stream its next block, sharing network calls among them.

        Any of this enhancer's streams may take part in any call, with blocks of any length. Each gets
        the output that it would have had alone.
        """
        if len(streams) != len(blocks):
            raise ValueError(f"There are {len(streams)} streams but {len(blocks)} blocks.")
        if len(set(streams)) != len(streams) or any(
            stream._network is not self._network for stream in streams
        ):
            raise ValueError("The streams must come from this enhancer, and each may appear only once.")
        return process_together(streams, blocks)

    def enhance(self, audio: Audio, sample_rate: float) -> Floats:
        """Clean a whole signal.

        Args:
            audio: float32 or float64 with full scale at ±1. In a 2-D array, the shorter axis is the channels.
            sample_rate: In Hz.

        Returns:
            float32, with the shape and alignment of ``audio``.
        """
        return self.enhance_many([audio], [sample_rate])[0]

    def enhance_many(self, signals: Sequence[Audio], sample_rates: Sequence[float]) -> list[Floats]:
        """``enhance`` for several signals, sharing network calls among them."""
        if len(signals) != len(sample_rates):
            raise ValueError(f"There are {len(signals)} signals but {len(sample_rates)} sample rates.")
        layouts = [to_channels_first(audio) for audio in signals]
        streams = [
            self.stream(rate, len(samples), peak_of(samples) if self.needs_peak else None)
            for (samples, _), rate in zip(layouts, sample_rates, strict=True)
        ]
        outputs = process_together(streams, [samples for samples, _ in layouts])
        delays = [stream.latency_samples for stream in streams]
        tails = process_together(
            streams, [np.zeros((s.channels, s.latency_samples), np.float32) for s in streams]
        )
        return [
            restore(np.concatenate([out[:, delay:], tail[:, max(0, delay - out.shape[1]) :]], 1))
            for (_, restore), out, tail, delay in zip(layouts, outputs, tails, delays, strict=True)
        ]

    def enhance_blocks(
        self, blocks: Iterable[Audio], sample_rate: float, channels: int = 1, peak: float | None = None
    ) -> Iterator[Floats]:
        """``enhance`` for a signal that comes in pieces, in constant memory.

        The yielded blocks have other lengths than the given ones, but together they have the signal's
        length and alignment. The other arguments are those of ``stream``.
        """
        stream = self.stream(sample_rate, channels, peak)
        early = stream.latency_samples
        for block in blocks:
            out = stream.process(block)
            yield out[..., early:]
            early = max(0, early - out.shape[-1])
        yield stream.flush()[..., early:]
