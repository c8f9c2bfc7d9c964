"""The network on ONNX Runtime's CPU provider."""

import ctypes
import os
import sys
import threading
from collections.abc import Sequence

import numpy as np
import onnx

from diffbuf.runtime.backends.network import Past
from diffbuf.runtime.backends.pinning import pinned
from diffbuf.runtime.backends.stages import Session, cut, staggered, whole
from diffbuf.runtime.dsp.arrays import Floats
from diffbuf.runtime.model_file import ModelFile


def cores() -> int:
    """The CPU cores that this process may use."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _return_memory() -> None:
    """Loading frees several copies of the weights, which glibc would keep."""
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)


class CpuNetwork:
    """A past holds an array for each state input."""

    device = "cpu"
    max_batch = 4  # beyond this, the features leave the cache
    long_call_after: float = 128
    """The steps after which a stream is long enough to repay loading a graph of several blocks."""
    _can_be_cut = True

    def __init__(self, model: ModelFile, frames_per_step: int, threads: int) -> None:
        self._model, self._frames_per_step = model, frames_per_step
        # Where no estimate is fed back, threads take successive calls. Otherwise they share each operator.
        self._staged = threads > 1 and frames_per_step == model.config.call_frames and self._can_be_cut
        self._call_threads, self._operator_threads = (threads, 1) if self._staged else (1, threads)
        self._sessions: dict[int, list[Session]] = {}
        self._loading = threading.Lock()

    def plan(self, waiting: int, done: int) -> tuple[int, int]:
        blocks = self.max_batch if done >= self.long_call_after and waiting >= self.max_batch else 1
        return waiting // blocks, blocks

    def run(self, x: Floats, y: Floats, pasts: Sequence[Past], calls: int = 1) -> tuple[Floats, list[Past]]:
        frames = x.shape[2] // calls
        stages = self._stages(frames // self._model.config.call_frames)
        rows = [
            past or {name: zero for stage in stages for name, zero in stage.empty.items()} for past in pasts
        ]
        state = dict(rows[0])
        if len(rows) > 1:
            state = {name: np.concatenate([row[name] for row in rows]) for name in state}
        parts = [
            {"x": x[:, :, at : at + frames], "y": y[:, :, at : at + frames]}
            for at in range(0, x.shape[2], frames)
        ]
        out = np.concatenate(staggered(stages, parts, state, self._call_threads), 2)
        return out, [{name: value[i : i + 1] for name, value in state.items()} for i in range(len(rows))]

    def warm_up(self, batch: int) -> None:
        self._stages(1)

    def _stages(self, blocks: int) -> list[Session]:
        if blocks not in self._sessions:
            with self._loading:
                if blocks not in self._sessions:
                    self._sessions[blocks] = self._load(blocks)
                    _return_memory()
        return self._sessions[blocks]

    def _load(self, blocks: int) -> list[Session]:
        stages = (cut if self._staged else whole)(self._graph(blocks), list(self._model.state_shapes))
        return [Session(stage, self._operator_threads) for stage in stages]

    def _graph(self, blocks: int) -> onnx.ModelProto:
        return pinned(self._model, self._frames_per_step, blocks)
