"""The network on ONNX Runtime's CPU provider, in float32 or with 8-bit convolutions."""

import ctypes
import os
import sys
import threading
from collections.abc import Sequence
from dataclasses import dataclass
from typing import cast

import numpy as np

from diffbuf.runtime.backends.calibration import ranges_of
from diffbuf.runtime.backends.int8 import quantise
from diffbuf.runtime.backends.network import State
from diffbuf.runtime.backends.pinning import pinned
from diffbuf.runtime.backends.stages import Stage, Tensors, load_stages, run_calls
from diffbuf.runtime.dsp.arrays import Floats
from diffbuf.runtime.model_file import ModelFile

LONG_CALL_BLOCKS = 4  # beyond this, the features leave the cache
LONG_CALL_AFTER = 128
"""The blocks after which a signal is long enough to repay loading a graph of several."""


def cores() -> int:
    """The CPU cores that this process may use."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


@dataclass(frozen=True)
class _CpuState(State):
    tensors: Tensors


class CpuNetwork:
    """A ``Network`` that computes one signal at a time, which keeps its features in the cache."""

    device = "cpu"

    def __init__(self, file: ModelFile, frames_per_step: int, threads: int, precision: str = "fp32") -> None:
        self._file, self._frames_per_step, self.precision = file, frames_per_step, precision
        # Where no estimate is fed back, threads take successive calls. Otherwise they share each operator.
        staged = threads > 1 and frames_per_step == file.config.call_frames and file.cuts
        self._cuts = file.cuts if staged else ()
        self._call_threads, self._operator_threads = (threads, 1) if staged else (1, threads)
        self._stages: dict[int, list[Stage]] = {}
        self._loading = threading.Lock()
        self._start = self._load(1)

    def start(self, channels: int) -> State:
        return self._start

    def plan(self, waiting: int, done: int) -> tuple[int, int]:
        # A longer graph rounds its sums differently, which 8 bits would turn into another output.
        long = self.precision == "fp32" and done >= LONG_CALL_AFTER and waiting >= LONG_CALL_BLOCKS
        return (waiting // LONG_CALL_BLOCKS, LONG_CALL_BLOCKS) if long else (waiting, 1)

    def run(
        self, x: Sequence[Floats], y: Sequence[Floats], states: Sequence[State], calls: int = 1
    ) -> list[tuple[Floats, State]]:
        frames = x[0].shape[1] // calls
        if (blocks := frames // self._file.config.call_frames) not in self._stages:
            with self._loading:
                if blocks not in self._stages:
                    self._load(blocks)
        parts = [np.s_[None, :, at : at + frames] for at in range(0, calls * frames, frames)]
        results: list[tuple[Floats, State]] = []
        for x_row, y_row, state in zip(x, y, states, strict=True):
            tensors = dict(cast(_CpuState, state).tensors)
            inputs = [{"x": x_row[part], "y": y_row[part]} for part in parts]
            outputs = run_calls(self._stages[blocks], inputs, tensors, self._call_threads)
            results.append((np.concatenate(outputs, 2)[0], _CpuState(tensors)))
        return results

    def _load(self, blocks: int) -> State:
        """Load the graph of this many blocks, and return its starting state."""
        graph = pinned(self._file, self._frames_per_step, blocks)
        if self.precision == "int8":
            quantise(graph, ranges_of(self._file, graph).__getitem__)
        self._stages[blocks] = load_stages(graph, self._cuts, self._operator_threads)
        start = _CpuState(graph.starting_state())
        del graph
        _return_memory()
        return start


def _return_memory() -> None:
    """Loading frees several copies of the weights, which glibc would keep."""
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)
