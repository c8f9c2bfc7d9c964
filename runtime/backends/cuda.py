"""The network on ONNX Runtime's CUDA provider, replayed from captured CUDA graphs.

Streams are placed in groups of up to 32 channels, which share calls. A group has its own pools of state
and its own captured graphs, and keeps them. So more streams add groups, and never disturb the others.
"""

import itertools
import weakref
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import cast

import numpy as np
import onnxruntime as ort

from diffbuf.runtime.backends import cuda_graph
from diffbuf.runtime.backends.cuda_thread import thread_of
from diffbuf.runtime.backends.network import State, session_options
from diffbuf.runtime.backends.pinning import pinned
from diffbuf.runtime.dsp.arrays import Floats
from diffbuf.runtime.model_file import ModelFile

PROVIDER = "CUDAExecutionProvider"
MEMORY = "cuda"
GROUP_CHANNELS = 32
LONG_CALL_BLOCKS = 32
_EMPTY, _SCRATCH = 0, 1  # the slot that stays zero, and the one that padding rows write to


def open_session(model: bytes, index: int, half: bool = False) -> ort.InferenceSession:
    """A session that raises rather than run any node on the CPU. Call it on the GPU's thread."""
    options = session_options()
    options.add_session_config_entry("session.disable_cpu_ep_fallback", "1")
    # TF32 would round float32 convolutions. Without it, the provider uses no tensor cores for float16 either.
    settings = {"enable_cuda_graph": 1, "use_tf32": int(half), "cudnn_conv_algo_search": "HEURISTIC"}
    if index:  # naming a device makes ONNX Runtime print a line about plug-ins
        settings["device_id"] = index
    session = ort.InferenceSession(model, options, [(PROVIDER, settings)], enable_fallback=0)
    session.disable_fallback()
    if session.get_providers()[0] != PROVIDER:
        raise RuntimeError("ONNX Runtime chose the CPU.")
    return session


@dataclass(eq=False)
class _Group:
    """The bookkeeping of one group. Its lists change in finalisers, so only by appending and popping."""

    free_slots: list[int]
    free_channels: list[None]


@dataclass(eq=False)
class _Reservation:
    """A stream's channels in a group, which are free again when none of its states is left."""

    group: _Group
    channels: int

    def __del__(self) -> None:
        self.group.free_channels.extend([None] * self.channels)


@dataclass(eq=False)
class _CudaState(State):
    """One row of its group's pools."""

    reservation: _Reservation
    slot: int

    def __del__(self) -> None:
        if self.slot != _EMPTY:
            self.reservation.group.free_slots.append(self.slot)


@dataclass
class _Capture:
    """The fixed buffers of one captured graph."""

    binding: ort.IOBinding
    options: ort.RunOptions
    host: dict[str, np.ndarray]
    inputs: dict[str, ort.OrtValue]
    out: ort.OrtValue


@dataclass
class _DeviceObjects:
    """All that lives on the GPU. Only its thread may touch these, or drop them."""

    captures: dict[tuple[_Group, int, int], _Capture] = field(default_factory=dict)
    """By group, rows and blocks."""
    pools: dict[_Group, dict[str, ort.OrtValue]] = field(default_factory=dict)
    sessions: dict[int, ort.InferenceSession] = field(default_factory=dict)
    """By blocks."""

    def clear(self) -> None:
        for objects in vars(self).values():
            objects.clear()


class CudaNetwork:
    """A ``Network`` whose state stays on the GPU. Its methods raise ``CudaError`` if that fails."""

    def __init__(self, file: ModelFile, frames_per_step: int, index: int, precision: str = "fp32") -> None:
        self.device, self.precision = f"cuda:{index}", precision
        self._index, self._config, self._thread = index, file.config, thread_of(index)
        self._chains = file.config.buffer_frames // frames_per_step
        self._lengths = (1, LONG_CALL_BLOCKS) if frames_per_step == file.config.call_frames else (1,)
        self._graph_ids = itertools.count(1)
        self._objects = objects = _DeviceObjects()
        weakref.finalize(self, self._thread.submit, objects.clear).atexit = False
        for blocks in self._lengths:
            self._load(file, frames_per_step, blocks)

    def start(self, channels: int) -> State:
        return self._thread.call(lambda: self._reserve(channels))

    def plan(self, waiting: int, done: int) -> tuple[int, int]:
        return 1, LONG_CALL_BLOCKS if waiting >= LONG_CALL_BLOCKS else 1

    def run(
        self, x: Sequence[Floats], y: Sequence[Floats], states: Sequence[State], calls: int = 1
    ) -> list[tuple[Floats, State]]:
        own, blocks = cast(Sequence[_CudaState], states), x[0].shape[1] // self._config.call_frames
        batches = defaultdict(list)
        for row, state in enumerate(own):
            batches[state.reservation.group if blocks == 1 else row].append(row)

        def replay() -> list[tuple[Floats, State]]:
            results: dict[int, tuple[Floats, State]] = {}
            for rows in batches.values():
                results |= dict(
                    zip(rows, self._replay([(x[i], y[i], own[i]) for i in rows], blocks), strict=True)
                )
            return [results[row] for row in range(len(own))]

        return self._thread.call(replay)

    def _load(self, file: ModelFile, frames_per_step: int, blocks: int) -> None:
        graph, half = pinned(file, frames_per_step, blocks, rows=None), self.precision == "fp16"
        cuda_graph.prepare(graph, half)
        self._pools = {name: (graph.types[name], next_name) for name, next_name in graph.state.items()}
        self._inputs = ["x", "y", *(("reads", "writes") if graph.state else ())]
        model = graph.serialise(graph.nodes, [*self._inputs, *graph.state], ["out", *graph.state.values()])
        self._thread.call(
            lambda: self._objects.sessions.update({blocks: open_session(model, self._index, half)})
        )

    def _reserve(self, channels: int) -> State:
        """Find room for a stream, and capture every graph that its group can need with it."""
        roomy = (group for group in self._objects.pools if len(group.free_channels) >= channels)
        group = next(roomy, None) or self._add_group()
        for _ in range(channels):
            group.free_channels.pop()
        state = _CudaState(_Reservation(group, channels), _EMPTY)
        batches = {(_padded(rows), 1) for rows in range(1, GROUP_CHANNELS - len(group.free_channels) + 1)}
        for rows, blocks in sorted(batches | {(1, blocks) for blocks in self._lengths}):
            if (group, rows, blocks) not in self._objects.captures:
                self._objects.captures[group, rows, blocks] = self._capture(group, rows, blocks)
        return state

    def _add_group(self) -> _Group:
        # A channel holds a state for each chain, one more during a call, and perhaps one in a traceback.
        slots = _SCRATCH + 1 + GROUP_CHANNELS * (self._chains + 2)
        group = _Group(list(range(_SCRATCH + 1, slots)), [None] * GROUP_CHANNELS)
        self._objects.pools[group] = {
            name: self._upload(np.zeros((slots, kind.shape[1] or 0), kind.dtype))
            for name, (kind, _) in self._pools.items()
        }
        return group

    def _capture(self, group: _Group, rows: int, blocks: int) -> _Capture:
        shape = (rows, 2, blocks * self._config.call_frames, self._config.front_end.bins)
        host: dict[str, np.ndarray] = {name: np.zeros(shape, np.float32) for name in "xy"}
        host |= {"reads": np.full(rows, _EMPTY, np.int32), "writes": np.full((rows, 1), _SCRATCH, np.int32)}
        inputs = {name: self._upload(host[name].copy()) for name in self._inputs}
        session, out = self._objects.sessions[blocks], self._upload(np.zeros(shape, np.float32))
        binding, options = session.io_binding(), ort.RunOptions()
        for name, value in inputs.items():
            binding.bind_ortvalue_input(name, value)
        binding.bind_ortvalue_output("out", out)
        for name, pool in self._objects.pools[group].items():
            binding.bind_ortvalue_input(name, pool)
            binding.bind_ortvalue_output(self._pools[name][1], pool)
        options.add_run_config_entry("gpu_graph_id", str(next(self._graph_ids)))
        session.run_with_iobinding(binding, options)  # the first run captures
        return _Capture(binding, options, host, inputs, out)

    def _replay(
        self, rows: list[tuple[Floats, Floats, _CudaState]], blocks: int
    ) -> list[tuple[Floats, State]]:
        group = rows[0][2].reservation.group
        capture = self._objects.captures[group, _padded(len(rows)), blocks]
        host, states = capture.host, []
        host["reads"][:], host["writes"][:] = _EMPTY, _SCRATCH
        for index, (x, y, before) in enumerate(rows):
            states.append(after := _CudaState(before.reservation, group.free_slots.pop()))
            host["x"][index], host["y"][index] = x, y
            host["reads"][index], host["writes"][index] = before.slot, after.slot
        for name, value in capture.inputs.items():
            value.update_inplace(host[name])
        self._objects.sessions[blocks].run_with_iobinding(capture.binding, capture.options)
        return list(zip(capture.out.numpy()[: len(rows)].copy(), states, strict=True))

    def _upload(self, array: np.ndarray) -> ort.OrtValue:
        return ort.OrtValue.ortvalue_from_numpy(array, MEMORY, self._index)


def _padded(rows: int) -> int:
    """Batches are padded to a power of two, so that few graphs are captured."""
    return 1 << (rows - 1).bit_length()
