"""What a model needs around its network. Model files and checkpoints store it as JSON."""

import json
from dataclasses import asdict, dataclass, field
from numbers import Integral, Real
from typing import Literal, Self, get_args

import numpy as np

from diffbuf.runtime.dsp.arrays import Times
from diffbuf.runtime.dsp.front_end import Compression, FrontEnd, LevelMode, Window
from diffbuf.runtime.sde import BBED, OUVE, SDES

Step = Literal["dp", "dsm", "predictive"]

_MODEL_RATES = 4_000, 96_000
_LARGEST_FFT = 8192
_MOST_OVERLAP = 32
_LONGEST_BLOCK = 1024


def check_choice(name: str, value: object, choices: tuple[object, ...]) -> None:
    if value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r}.")


def _check_number(name: str, value: float, low: float, high: float, whole: bool = False) -> None:
    is_number = isinstance(value, Integral if whole else Real) and not isinstance(value, bool)
    if not (is_number and low <= value <= high):
        kind = "a whole number" if whole else "a number"
        raise ValueError(f"{name} must be {kind} from {low:g} to {high:g}, not {value!r}.")


def _check_front_end(front_end: FrontEnd) -> None:
    check_choice("window", front_end.window, get_args(Window))
    check_choice("compression", front_end.compression, get_args(Compression))
    check_choice("level", front_end.level, get_args(LevelMode))
    _check_number("The model's sample rate", front_end.sample_rate, *_MODEL_RATES, whole=True)
    _check_number("n_fft", front_end.n_fft, 16, _LARGEST_FFT, whole=True)
    _check_number(
        "The hop", front_end.hop, front_end.n_fft // _MOST_OVERLAP or 1, front_end.n_fft * 7 // 8, whole=True
    )
    _check_number("The compression's exponent", front_end.exponent, 0.05, 4)
    _check_number("The compression's factor", front_end.factor, 1e-4, 1e4)


@dataclass(frozen=True)
class Defaults:
    """The values that ``Enhancer`` takes for omitted options."""

    frames_per_step: int = 4
    lookahead_frames: int = 2
    noise_scale: float = 0.0
    max_attenuation_db: float | None = None

    @classmethod
    def of_paper(cls, step: Step, buffer_frames: int) -> Self:
        return cls(1, buffer_frames - 1 if step == "dsm" else min(9, buffer_frames - 1), 1.0)


@dataclass(frozen=True)
class ModelConfig:
    """Front end, SDE and buffer of a model. The default values are those of ``base``, without its limit."""

    front_end: FrontEnd = field(default_factory=FrontEnd)
    sde: BBED | OUVE = field(default_factory=BBED)
    step: Step = "dp"
    buffer_frames: int = 16
    """B, the frames that are being denoised at any moment."""
    window_frames: int | None = None
    """K, the frames of a call to a window model. A carried model has None and computes B frames."""
    t_min: float = 0.03
    t_max: float = 0.999
    history_time: float = 0.0
    """The time that the network is given for the K - B finished frames."""
    inflated_start_noise: bool = False
    """Whether the frames before the stream's first get the noise of later buffer slots."""
    defaults: Defaults = field(default_factory=Defaults)

    def __post_init__(self) -> None:
        _check_front_end(self.front_end)
        check_choice("step", self.step, get_args(Step))
        _check_number("buffer_frames (B)", self.buffer_frames, 2, _LONGEST_BLOCK, whole=True)
        _check_number("window_frames (K)", self.call_frames, 2, _LONGEST_BLOCK, whole=True)
        for name in ("t_min", "t_max", "history_time"):
            _check_number(name, getattr(self, name), 0, 10)
        if not (self.carried or self.buffer_frames < self.call_frames):
            raise ValueError(
                "The buffer must hold fewer frames than the window: "
                f"B is {self.buffer_frames} and K is {self.window_frames}."
            )
        if not 0 < self.t_min < self.t_max:
            raise ValueError(f"Diffusion times need 0 < t_min < t_max, not {self.t_min} and {self.t_max}.")
        if isinstance(self.sde, BBED) and self.t_max >= 1:
            raise ValueError(f"BBED is undefined from t = 1 on, so t_max (T) cannot be {self.t_max}.")
        defaults = self.defaults
        _check_number("The default frames_per_step", defaults.frames_per_step, 1, _LONGEST_BLOCK, whole=True)
        _check_number(
            "The default lookahead_frames", defaults.lookahead_frames, 0, _LONGEST_BLOCK, whole=True
        )
        _check_number("The default noise_scale", defaults.noise_scale, 0, 100)
        _check_number("The default max_attenuation_db", defaults.max_attenuation_db or 0, 0, 1000)
        for name, value in asdict(self.sde).items():
            _check_number(f"The SDE's {name}", value, 1e-6, 1e3)

    @property
    def carried(self) -> bool:
        return self.window_frames is None

    @property
    def call_frames(self) -> int:
        """The frames of one block, which is what a streaming call computes."""
        return self.buffer_frames if self.window_frames is None else self.window_frames

    @property
    def history_frames(self) -> int:
        return self.call_frames - self.buffer_frames

    def schedule(self, frames_per_step: int = 1) -> Times:
        """The diffusion time of each frame of a block, oldest first; 0 in the history."""
        times = np.linspace(self.t_min, self.t_max, self.buffer_frames)
        times = times[frames_per_step - 1 :: frames_per_step].repeat(frames_per_step)
        return np.pad(times, (self.history_frames, 0))

    def network_times(self, frames_per_step: int = 1) -> Times:
        """The network's input ``t`` for that schedule."""
        times = self.schedule(frames_per_step)
        times[: self.history_frames] = self.history_time
        # The time embedding turns one float32 rounding step into 1e-5 radians.
        return times.astype(np.float32).astype(np.float64)

    def describe(self) -> str:
        front_end = self.front_end
        way = "carried state" if self.carried else f"K = {self.window_frames}"
        return (
            f"Buffer: {self.step.upper()} step, B = {self.buffer_frames}, {way}, "
            f"t from {self.t_min:g} to {self.t_max:g}, {self.sde}\n"
            f"Front end: {front_end.sample_rate} Hz, n_fft {front_end.n_fft}, hop {front_end.hop}, "
            f"{front_end.window} window, compression {front_end.compression}, level {front_end.level}"
        )

    def to_json(self) -> str:
        values = asdict(self)
        values["sde"]["name"] = next(name for name, kind in SDES.items() if isinstance(self.sde, kind))
        return json.dumps(values)

    @classmethod
    def from_json(cls, text: str) -> Self:
        values = json.loads(text)
        return cls(
            front_end=FrontEnd(**values.pop("front_end")),
            sde=SDES[values["sde"].pop("name")](**values.pop("sde")),
            defaults=Defaults(**values.pop("defaults")),
            **values,
        )
