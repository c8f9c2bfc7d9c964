"""Warms a chain up before a live run, and finds out whether it can keep up."""

import time
import warnings
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from diffbuf.plugin_bridge.group import AnyPlugin
from diffbuf.plugin_bridge.live.model_choice import ModelChoice

SAFE_LOAD = 0.7
REMEDY = "Try the model small, a higher latency_ms, more threads or a GPU."


@dataclass(frozen=True)
class ChainTiming:
    """The speed and the latency of a chain."""

    load: float
    """Processing time over the audio's duration."""
    slow_block_seconds: float
    """The time of a block in which the network runs."""
    latency_samples: int


def measure_chain(
    chain: AnyPlugin, choices: Sequence[ModelChoice], sample_rate: int, channels: int, block_frames: int
) -> ChainTiming:
    """Measure ``chain`` with the best of its effects' ``choices``, or with cheaper ones if it is too slow."""
    for choice in choices:
        choice.use_best()
    timing = _measure(chain, sample_rate, channels, block_frames)
    if timing.load > SAFE_LOAD and (
        cheaper := [text for choice in choices if (text := choice.use_cheaper())]
    ):
        _warn(f"The default model is too slow here (load {timing.load:.0%}). Using {' and '.join(cheaper)}.")
        timing = _measure(chain, sample_rate, channels, block_frames)
    if timing.load >= 1:
        raise RuntimeError(
            f"Too slow for live audio: one second takes {timing.load:.1f} s to process. {REMEDY}"
        )
    if timing.load > SAFE_LOAD:
        _warn(f"Processing barely keeps up (load {timing.load:.0%}), so expect dropouts. {REMEDY}")
    return timing


def _measure(chain: AnyPlugin, sample_rate: int, channels: int, block_frames: int) -> ChainTiming:
    noise = np.random.default_rng(0)
    withheld: list[int] = []

    def time_blocks(seconds: float) -> list[float]:
        """The time of each block in ``seconds`` of audio, or in as long on the clock."""
        taken: list[float] = []
        while len(taken) * block_frames < seconds * sample_rate and sum(taken) < seconds:
            block = 0.05 * noise.standard_normal((channels, block_frames), np.float32)
            start = time.perf_counter()
            withheld.append(block_frames - chain(block, sample_rate, reset=False).shape[1])
            taken.append(time.perf_counter() - start)
        return taken

    chain.reset()
    time_blocks(0.5)
    taken = time_blocks(1.5)
    chain.reset()
    # Each part holds a step of the network. The median leaves out other programs' interruptions.
    slow_seconds = np.median([part.max() for part in np.array_split(taken, min(len(taken), 5))])
    return ChainTiming(float(np.mean(taken)) * sample_rate / block_frames, float(slow_seconds), sum(withheld))


def _warn(message: str) -> None:
    warnings.warn(message, RuntimeWarning, stacklevel=4)
