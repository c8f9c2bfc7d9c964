"""What a model needs around its network. Model files and checkpoints store it as JSON."""

import json
from dataclasses import asdict, dataclass, field
from typing import Literal, Self, get_args

import numpy as np

from diffbuf.runtime.dsp.arrays import Times
from diffbuf.runtime.dsp.front_end import Compression, FrontEnd, LevelMode, Window
from diffbuf.runtime.sde import BBED, OUVE, SDES

Step = Literal["dp", "dsm", "predictive"]


def check_choice(name: str, value: object, choices: tuple[object, ...]) -> None:
    if value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r}.")


def _check_front_end(front_end: FrontEnd) -> None:
    check_choice("window", front_end.window, get_args(Window))
    check_choice("compression", front_end.compression, get_args(Compression))
    check_choice("level", front_end.level, get_args(LevelMode))
    if not 0 < front_end.hop < front_end.n_fft:
        raise ValueError(f"The hop ({front_end.hop}) must be positive and below n_fft ({front_end.n_fft}).")
    if not (front_end.exponent > 0 and front_end.factor > 0):
        raise ValueError("The compression's exponent and factor must be positive.")


@dataclass(frozen=True)
class Defaults:
    """The values that ``Enhancer`` takes for omitted options."""

    frames_per_step: int = 4
    lookahead_frames: int = 2
    noise_scale: float = 0.0

    @classmethod
    def of_paper(cls, step: Step, buffer_frames: int) -> Self:
        return cls(1, buffer_frames - 1 if step == "dsm" else min(9, buffer_frames - 1), 1.0)


@dataclass(frozen=True)
class ModelConfig:
    """Front end, SDE and buffer of a model. The default values are those of the bundled models."""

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
        if self.buffer_frames < 2 or not (self.carried or self.buffer_frames < self.call_frames):
            raise ValueError(
                "The buffer must hold at least 2 frames, and fewer than the window: "
                f"B is {self.buffer_frames} and K is {self.window_frames}."
            )
        if not 0 < self.t_min < self.t_max:
            raise ValueError(f"Diffusion times need 0 < t_min < t_max, not {self.t_min} and {self.t_max}.")
        if isinstance(self.sde, BBED) and self.t_max >= 1:
            raise ValueError(f"BBED is undefined from t = 1 on, so t_max (T) cannot be {self.t_max}.")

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
