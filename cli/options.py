"""The options that mirror ``Enhancer``'s arguments, shared by every command that runs a model."""

import functools
from collections.abc import Callable
from typing import Any

import click

Command = Callable[..., None]

_OPTIONS: dict[str, dict[str, Any]] = {
    "model": {"metavar": "NAME|FILE", "help": "base (the default), small, live, or an exported .onnx file."},
    "device": {"metavar": "auto|cpu|cuda[:N]", "help": "Where the network runs. Default: auto."},
    "latency_ms": {"type": float, "help": "Use the best settings within this algorithmic latency."},
    "frames_per_step": {"type": int, "help": "Frames that enter per network call."},
    "lookahead_frames": {"type": int, "help": "Later frames that the network sees before it emits one."},
    "max_attenuation_db": {
        "type": float,
        "help": "Lower the noise by at most this much; inf is no limit. Default: 40 for bundled models.",
    },
    "mix": {"type": float, "help": "Share of the cleaned signal, from 0 to 1 (the default)."},
    "noise_scale": {"type": float, "help": "Sampling noise: 0 is deterministic, 1 the paper's sampler."},
    "seed": {"type": int, "help": "Seed of the sampling noise. Default: 0."},
    "threads": {"type": int, "help": "CPU threads for the network."},
    "precision": {
        "metavar": "auto|fp32|fp16|int8",
        "help": "fp32 is exact, and fp16 for CUDA. Default: int8 for bundled models on x86 CPUs.",
    },
    "link_channels": {
        "default": None,
        "help": "Keep a voice at its place between the channels (the default).",
    },
}


def options_except(*left_out: str) -> Callable[[Command], Command]:
    """A decorator that adds the options, and passes those given as one dictionary, ``settings``."""
    names = [name for name in _OPTIONS if name not in left_out]

    def decorate(command: Command) -> Command:
        @functools.wraps(command)
        def with_settings(**arguments: Any) -> None:
            given = {name: value for name in names if (value := arguments.pop(name)) is not None}
            command(settings=given, **arguments)

        decorated: Command = with_settings
        for name in reversed(names):
            flag, is_switch = name.replace("_", "-"), "default" in _OPTIONS[name]
            decorated = click.option(f"--{flag}" + f"/--no-{flag}" * is_switch, **_OPTIONS[name])(decorated)
        return decorated

    return decorate


enhancer_options = options_except()
