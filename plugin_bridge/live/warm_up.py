"""Warms a chain up before a live run, and finds out whether it can keep up."""

import time
import warnings
from dataclasses import dataclass

import numpy as np

from diffbuf.plugin_bridge.effect import DiffusionBuffer
from diffbuf.plugin_bridge.group import AnyPlugin
from diffbuf.plugin_bridge.vst3.shadow import parts_of

SAFE_LOAD = 0.7
REMEDY = "Try the model small, a higher latency_ms, more threads or a GPU."


@dataclass(frozen=True)
class ChainTiming:
    load: float
    """Processing time over the audio's duration."""
    slow_block_seconds: float
    """The time of a block in which the network runs."""
    latency_samples: int


def effects_in(chain: AnyPlugin) -> list[DiffusionBuffer]:
    return [plugin for plugin in parts_of(chain) if isinstance(plugin, DiffusionBuffer)]


def measure_chain(chain: AnyPlugin, sample_rate: int, channels: int, block_frames: int) -> ChainTiming:
    """Measure ``chain``, first changing to the smaller model where that is needed and allowed."""
    timing = _measure(chain, sample_rate, channels, block_frames)
    if timing.load > SAFE_LOAD and sum(effect._fall_back_to_small() for effect in effects_in(chain)):
        _warn(f"The model base is too slow here (load {timing.load:.0%}), so small is used instead.")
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

    def times(seconds: float) -> list[float]:
        taken: list[float] = []
        while len(taken) * block_frames < seconds * sample_rate and sum(taken) < seconds:
            block = 0.05 * noise.standard_normal((channels, block_frames), np.float32)
            start = time.perf_counter()
            withheld.append(block_frames - chain(block, sample_rate, reset=False).shape[1])
            taken.append(time.perf_counter() - start)
        return taken

    chain.reset()
    times(0.5)
    taken = times(1.5)
    chain.reset()
    second_slowest = min(sorted(taken)[-2:])  # the slowest is often some other program's fault
    return ChainTiming(float(np.mean(taken)) * sample_rate / block_frames, second_slowest, sum(withheld))


def _warn(message: str) -> None:
    warnings.warn(message, RuntimeWarning, stacklevel=4)
