"""The network on ONNX Runtime's CUDA provider, replayed from captured CUDA graphs."""

import itertools
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np
import onnxruntime as ort

from diffbuf.runtime.backends import cuda_graph
from diffbuf.runtime.backends.cuda_graph import POOL_PREFIX
from diffbuf.runtime.backends.network import Past, session_options
from diffbuf.runtime.backends.pinning import pinned
from diffbuf.runtime.dsp.arrays import Floats
from diffbuf.runtime.model_file import NEXT_PREFIX, ModelFile

PROVIDER = "CUDAExecutionProvider"
MEMORY = "cuda"
FIRST_SLOTS = 128
_EMPTY, _SCRATCH = 0, 1  # the slot that stays zero, and the one that padding rows write to

# ONNX Runtime keeps captured graphs per thread, and a capture fails if another thread uses CUDA
# meanwhile. So all of it happens on this thread, wherever the audio arrives.
worker = ThreadPoolExecutor(1, "diffbuf-cuda")


def open_session(graph: bytes, index: int, half: bool = False) -> ort.InferenceSession:
    """A session that raises rather than run any node on the CPU."""
    options = session_options()
    options.add_session_config_entry("session.disable_cpu_ep_fallback", "1")
    settings = {
        "device_id": index,
        "enable_cuda_graph": 1,
        "prefer_nhwc": int(half),  # tensor cores want channels last
        "use_tf32": 0,  # TF32 would make the output depend on the batch
        "cudnn_conv_algo_search": "HEURISTIC",
    }
    session = ort.InferenceSession(graph, options, [(PROVIDER, settings)], enable_fallback=0)
    session.disable_fallback()
    if session.get_providers()[0] != PROVIDER:
        raise RuntimeError("ONNX Runtime chose the CPU.")
    return session


@dataclass
class _Slot:
    """A past: one row of the pools, which is free again when no stream refers to it."""

    index: int
    free: list[int]

    def __del__(self) -> None:
        self.free.append(self.index)


@dataclass
class _Capture:
    """The fixed buffers of one captured graph."""

    binding: ort.IOBinding
    options: ort.RunOptions
    host: dict[str, np.ndarray]
    device: dict[str, ort.OrtValue]
    out: ort.OrtValue


class CudaNetwork:
    max_batch = 32

    def __init__(self, model: ModelFile, frames_per_step: int, index: int, half: bool) -> None:
        self.device = f"cuda:{index}"
        self._model, self._frames_per_step, self._index, self._half = model, frames_per_step, index, half
        self._sessions: dict[int, ort.InferenceSession] = {}
        self._captures: dict[tuple[int, int], _Capture] = {}
        self._graph_ids = itertools.count(1)
        self._pools: dict[str, ort.OrtValue] = {}
        self._slots = 0
        self._free: list[int] = []

    def plan(self, waiting: int, done: int) -> tuple[int, int]:
        return 1, self.max_batch if waiting >= self.max_batch else 1

    def run(self, x: Floats, y: Floats, pasts: Sequence[Past], calls: int = 1) -> tuple[Floats, list[Past]]:
        return worker.submit(self._run, x, y, pasts).result()

    def warm_up(self, batch: int) -> None:
        config = self._model.config
        for rows in {_padded(rows) for rows in range(1, min(batch, self.max_batch) + 1)}:
            if (rows, 1) not in self._captures:
                silence = np.zeros((rows, 2, config.call_frames, config.front_end.bins), np.float32)
                self.run(silence, silence, [None] * rows)

    def _run(self, x: Floats, y: Floats, pasts: Sequence[Past]) -> tuple[Floats, list[Past]]:
        rows, blocks = len(x), x.shape[2] // self._model.config.call_frames
        while len(self._free) < rows:
            self._grow_pools()
        # A call writes to new slots only, so it does no harm that the first one is run twice to capture it.
        slots = [_Slot(self._free.pop(), self._free) for _ in range(rows)]
        capture = self._capture(_padded(rows), blocks)
        host, padding = capture.host, _padded(rows) - rows
        host["x"][:rows], host["y"][:rows] = x, y
        host["reads"][:] = [past.index if past else _EMPTY for past in pasts] + [_EMPTY] * padding
        host["writes"][:, 0] = [slot.index for slot in slots] + [_SCRATCH] * padding
        for name, value in capture.device.items():
            value.update_inplace(host[name])
        self._sessions[blocks].run_with_iobinding(capture.binding, capture.options)
        return capture.out.numpy()[:rows].copy(), list(slots)

    def _upload(self, array: np.ndarray) -> ort.OrtValue:
        return ort.OrtValue.ortvalue_from_numpy(array, MEMORY, self._index)

    def _grow_pools(self) -> None:
        slots = 2 * self._slots or FIRST_SLOTS
        for name, shape in self._model.state_shapes.items():
            pool = np.zeros((slots, *shape), np.float16 if self._half and name != "sums" else np.float32)
            if self._slots:
                pool[: self._slots] = self._pools[name].numpy()
            self._pools[name] = self._upload(pool)
        self._free.extend(range(max(self._slots, _SCRATCH + 1), slots))
        self._slots = slots
        self._captures.clear()  # they hold the old addresses

    def _capture(self, rows: int, blocks: int) -> _Capture:
        if blocks not in self._sessions:
            graph = pinned(self._model, self._frames_per_step, blocks)
            graph = cuda_graph.with_pools(
                cuda_graph.to_float16(graph) if self._half else graph, list(self._pools)
            )
            self._sessions[blocks] = open_session(graph.SerializeToString(), self._index, self._half)
        if (rows, blocks) not in self._captures:
            config = self._model.config
            shape = (rows, 2, blocks * config.call_frames, config.front_end.bins)
            host: dict[str, np.ndarray] = {name: np.zeros(shape, np.float32) for name in "xy"}
            host |= {"reads": np.zeros(rows, np.int64), "writes": np.zeros((rows, 1), np.int64)}
            device = {name: self._upload(array.copy()) for name, array in host.items()}
            binding, out = self._sessions[blocks].io_binding(), self._upload(np.zeros(shape, np.float32))
            for name, value in device.items():
                binding.bind_ortvalue_input(name, value)
            binding.bind_ortvalue_output("out", out)
            for name, pool in self._pools.items():
                binding.bind_ortvalue_input(POOL_PREFIX + name, pool)
                binding.bind_ortvalue_output(NEXT_PREFIX + POOL_PREFIX + name, pool)
            options = ort.RunOptions()
            options.add_run_config_entry("gpu_graph_id", str(next(self._graph_ids)))
            self._captures[rows, blocks] = _Capture(binding, options, host, device, out)
        return self._captures[rows, blocks]


def _padded(rows: int) -> int:
    """Batches are padded to a power of two, so that few graphs are captured."""
    return 1 << (rows - 1).bit_length()
