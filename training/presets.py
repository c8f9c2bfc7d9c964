"""What is trained and how: the recipes of the bundled models and of the paper."""

import math
from dataclasses import dataclass, replace
from typing import Any, Self

import torch

from diffbuf.models import BCNCSNpp, BCSettings, Checkpoint, load_checkpoint
from diffbuf.runtime.config import Defaults, ModelConfig, Step, check_choice
from diffbuf.runtime.dsp.front_end import FrontEnd
from diffbuf.training.short_buffer import with_short_buffer

WARM_UP_STEPS = 100


@dataclass(frozen=True)
class Recipe:
    learning_rate: float
    steps: int | None
    minutes: float | None = None
    """The budget is ``steps``, ``minutes``, or whichever ends first."""
    batch_size: int = 64
    """Examples per step, over all processes."""
    muon: bool = True
    """Muon for the hidden convolutions and AdamW for the rest, or else plain Adam."""
    annealing_share: float = 0.7
    """The last part of the budget, over which the learning rate falls to almost zero."""
    ema_decay: float | None = None
    random_times: bool = False
    one_call_share: float = 0.45
    """The examples of a carried model that have m = B, as recordings do."""
    teacher: str | None = None
    """A model whose estimates are learnt in place of the clean speech."""
    seed: int = 0

    def __post_init__(self) -> None:
        if not math.isfinite(self.learning_rate + (self.minutes or 0) + (self.ema_decay or 0)):
            raise ValueError("The learning rate, the minutes and the EMA decay must be finite numbers.")

    def spent(self, step: int, seconds: float) -> float:
        """The spent share of the budget."""
        return max(step / self.steps if self.steps else 0, seconds / 60 / self.minutes if self.minutes else 0)

    def rate(self, step: int, seconds: float) -> float:
        """The learning rate of the step that follows ``step`` finished ones."""
        warm_up = max((step + 1) / WARM_UP_STEPS, 10 * self.spent(step, seconds))  # brief in short runs
        left = max(0, 1 - self.spent(step, seconds))
        annealed = left / self.annealing_share + 0.005 if self.annealing_share else 1
        return self.learning_rate * min(1, warm_up, annealed)


@dataclass(frozen=True)
class Preset:
    network: BCSettings
    config: ModelConfig
    recipe: Recipe


PAPER = Recipe(1e-4, 200_000, batch_size=32, muon=False, annealing_share=0, ema_decay=0.999)
LIVE = Recipe(1.6e-4, 300, batch_size=16, one_call_share=0.2)


def _carried(channels: tuple[int, ...], recipe: Recipe) -> Preset:
    return Preset(BCSettings(channels), ModelConfig(defaults=Defaults(max_attenuation_db=40.0)), recipe)


def _paper(step: Step) -> Preset:
    network = BCSettings(
        (128, 256, 256, 256, 128),
        head="predictive" if step == "predictive" else "direct",
        time_dim=512,
        fourier=128,
        decay=1.0,
        divide_by_time=step == "dsm",  # a score grows as t falls
    )
    config = ModelConfig(
        FrontEnd(level="none"),
        step=step,
        window_frames=64,
        history_time=1.0 if network.divide_by_time else 0.0,
        defaults=Defaults.of_paper(step, ModelConfig.buffer_frames),
    )
    return Preset(network, config, PAPER)


PRESETS = {
    "tiny": _carried((8, 8, 16, 16, 16), Recipe(1e-2, 300, batch_size=4)),
    "small": _carried((16, 32, 48, 64, 96), Recipe(3e-3, 19_408)),
    "base": _carried((32, 64, 96, 128, 192), Recipe(2.2e-3, 25_856)),
    "paper-dp": _paper("dp"),
    "paper-dsm": _paper("dsm"),
    "paper-predictive": _paper("predictive"),
}


@dataclass(frozen=True)
class Plan:
    """The starting weights and the recipe of a run. ``origin`` says in words where they come from."""

    start: Checkpoint
    recipe: Recipe
    origin: str

    @classmethod
    def from_preset(cls, name: str, channels: tuple[int, ...] | None = None, **changes: Any) -> Self:
        """New weights. ``changes`` replace fields of the preset's recipe."""
        check_choice("The preset", name, (*PRESETS, "live"))
        preset = PRESETS[name]
        recipe = replace(preset.recipe, **changes)
        torch.manual_seed(recipe.seed)
        network = BCNCSNpp(replace(preset.network, channels=channels or preset.network.channels))
        _start_near_identity(network)
        origin = f"{name} with channels {','.join(map(str, channels))}" if channels else name
        return cls(Checkpoint(network, preset.config), recipe, origin)

    @classmethod
    def shortening(cls, source: str, **changes: Any) -> Self:
        """The preset ``live``: a model like ``base`` is given a buffer of 4 frames, and fine-tuned."""
        return cls(
            with_short_buffer(load_checkpoint(source)), replace(LIVE, **changes), f"live from {source}"
        )

    @classmethod
    def fine_tuning(cls, source: str, **changes: Any) -> Self:
        """A short run at a low rate, from a bundled model or any file that ``diffbuf export`` reads."""
        start = load_checkpoint(source)
        recipe = Recipe(1.6e-4, None) if start.config.carried else replace(PAPER, learning_rate=3e-5)
        recipe = replace(recipe, steps=1000, batch_size=16)
        if start.config.buffer_frames < ModelConfig.buffer_frames:  # made for streams
            recipe = replace(recipe, one_call_share=LIVE.one_call_share)
        return cls(start, replace(recipe, **changes), f"from {source}")


@torch.no_grad()
def _start_near_identity(network: BCNCSNpp) -> None:
    """Shrink a new network's residual branches and output. A mask starts out at one half."""
    for name, parameter in network.named_parameters():
        if name.endswith(("Conv_1.weight", "Conv_time.weight", "out_layers.3.weight")):
            parameter.mul_(0.2)
    bias = network.get_parameter("out_layers.3.bias").zero_()
    if network.settings.head == "mask":
        bias[0] = 0.5
