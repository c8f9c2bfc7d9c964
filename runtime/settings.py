"""A stream's settings: how omitted ones are chosen, how all are checked, and which may change."""

import math
import operator
from dataclasses import dataclass, replace

from diffbuf.runtime.config import ModelConfig

# For carried models: the best quality for its cost at each latency.
_EVERYDAY = ((1, 0), (1, 1), (2, 1), (2, 2), (4, 2), (4, 4), (8, 4))
_EVERYDAY_SHORT = (
    (1, 0),
    (2, 0),
    (2, 1),
    (2, 2),
)  # a buffer of 4 frames is for calls, where cost counts more


def latency_ms(config: ModelConfig, frames_per_step: int, lookahead_frames: int) -> float:
    front_end = config.front_end
    return 1000 * front_end.latency_samples(frames_per_step, lookahead_frames) / front_end.sample_rate


def step_choices(config: ModelConfig) -> list[int]:
    """Every valid m."""
    size = config.buffer_frames
    return [1] if config.step == "dsm" else [m for m in range(1, size + 1) if size % m == 0]


def latency_choices(config: ModelConfig) -> list[tuple[int, int]]:
    """The pairs (m, d) that ``latency_ms`` chooses from, by rising latency."""
    size = config.buffer_frames
    if config.step == "dsm":
        return [(1, size - 1)]
    if config.carried:
        return [
            (m, d)
            for m, d in (_EVERYDAY_SHORT if size == 4 else _EVERYDAY)
            if size % m == 0 and m + d <= size
        ]
    return [(1, d) for d in range(size)]


def check_lookahead(config: ModelConfig, frames_per_step: int, lookahead_frames: int) -> int:
    size = config.buffer_frames
    if config.step == "dsm" and lookahead_frames != size - 1:
        raise ValueError(
            f"This model uses score matching (DSM), where a frame is clean only after all {size} reverse "
            f"steps. Its lookahead_frames is fixed at {size - 1}, and cannot be {lookahead_frames}."
        )
    if not 0 <= operator.index(lookahead_frames) <= size - frames_per_step:
        raise ValueError(
            f"With frames_per_step={frames_per_step} and a buffer of {size} frames, lookahead_frames "
            f"must be from 0 to {size - frames_per_step}, not {lookahead_frames}."
        )
    return lookahead_frames


def choose_step(
    config: ModelConfig, m: int | None, d: int | None, limit_ms: float | None, offline: bool
) -> tuple[int, int]:
    """The frames per step (m) and the look-ahead (d), with what the caller left out filled in."""
    size, steps = config.buffer_frames, step_choices(config)
    if limit_ms is not None:
        if (m, d) != (None, None):
            raise ValueError("Give latency_ms, or frames_per_step and lookahead_frames, but not both.")
        choices = latency_choices(config)
        if not (fitting := [pair for pair in choices if latency_ms(config, *pair) <= limit_ms]):
            reason = " (score matching, DSM, has a fixed lag)" * (config.step == "dsm")
            least = latency_ms(config, *choices[0])
            raise ValueError(f"latency_ms must be at least {least:g} for this model{reason}, not {limit_ms}.")
        return fitting[-1]
    usual = config.defaults
    usual_m, usual_d = (
        (size, 0) if offline and config.carried else (usual.frames_per_step, usual.lookahead_frames)
    )
    if m is None:
        m = max([step for step in steps if step <= min(usual_m, size - (d or 0))], default=1)
    elif operator.index(m) not in steps:
        reason = (
            "score matching (DSM) takes one frame a step" if config.step == "dsm" else f"divisors of {size}"
        )
        raise ValueError(f"frames_per_step must be one of {steps} ({reason}), not {m}.")
    if d is None:
        d = min(usual.lookahead_frames if m != usual_m else usual_d, size - m)
    return m, check_lookahead(config, m, d)


@dataclass(frozen=True)
class Settings:
    """The settings of a stream, checked. A change makes a new object, so any thread may swap it in."""

    config: ModelConfig
    frames_per_step: int
    lookahead_frames: int
    max_attenuation_db: float | None
    mix: float
    seed: int
    link_channels: bool

    def __post_init__(self) -> None:
        if operator.index(self.seed) < 0:
            raise ValueError(f"seed must be 0 or more, not {self.seed}.")
        check_lookahead(self.config, self.frames_per_step, self.lookahead_frames)
        if not 0 <= self.mix <= 1:
            raise ValueError(f"mix must be from 0 (the input) to 1 (all cleaned), not {self.mix}.")
        if self.max_attenuation_db is not None and not self.max_attenuation_db >= 0:
            raise ValueError(
                f"max_attenuation_db must be 0 or more (or None for no limit), not {self.max_attenuation_db}."
            )

    @property
    def dry_share(self) -> float:
        """The share of the input in the output."""
        limit = math.inf if self.max_attenuation_db is None else self.max_attenuation_db
        return 1 - self.mix * (1 - math.pow(10, -limit / 20))


class Controls:
    """The properties of an ``Enhancer``, where they apply to new streams, and of a running ``Stream``."""

    _settings: Settings

    @property
    def frames_per_step(self) -> int:
        """The frames that enter per network call."""
        return self._settings.frames_per_step

    @property
    def lookahead_frames(self) -> int:
        """The least number of later frames that the network sees before it emits one.

        When it changes on a running stream, a short crossfade skips or repeats audio.
        """
        return self._settings.lookahead_frames

    @lookahead_frames.setter
    def lookahead_frames(self, frames: int) -> None:
        self._settings = replace(self._settings, lookahead_frames=frames)

    @property
    def max_attenuation_db(self) -> float | None:
        """The most by which noise is lowered. None is no limit."""
        return self._settings.max_attenuation_db

    @max_attenuation_db.setter
    def max_attenuation_db(self, decibels: float | None) -> None:
        self._settings = replace(self._settings, max_attenuation_db=decibels)

    @property
    def mix(self) -> float:
        """The share of the cleaned signal. The rest is the input, delayed to match."""
        return self._settings.mix

    @mix.setter
    def mix(self, share: float) -> None:
        self._settings = replace(self._settings, mix=share)

    @property
    def seed(self) -> int:
        return self._settings.seed

    @property
    def link_channels(self) -> bool:
        """Whether a voice that several channels share is kept at its place between them."""
        return self._settings.link_channels

    @property
    def latency_ms(self) -> float:
        """The algorithmic latency. Resampling adds about 2 ms, which ``Stream.latency_samples`` includes."""
        return latency_ms(self._settings.config, self.frames_per_step, self.lookahead_frames)
