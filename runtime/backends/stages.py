"""Cuts a pinned graph into consecutive stages, so that cores can work on successive calls at once.

Up to half of a call goes to operators that are too short to share among threads. But a layer needs
only its own state from the previous call, so a call can start while that one is in its later layers.
"""

import functools
import itertools
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np
import onnx
import onnxruntime as ort
from onnx import helper

from diffbuf.runtime.backends.network import session_options
from diffbuf.runtime.backends.pinning import model_like
from diffbuf.runtime.dsp.arrays import Floats
from diffbuf.runtime.model_file import NEXT_PREFIX

Tensors = dict[str, Floats]


@dataclass(frozen=True)
class Stage:
    """Takes its inputs, by name, from those of the call and from the earlier stages."""

    model: onnx.ModelProto
    state: dict[str, str]
    """For each of its state inputs, the output that is the next value."""


def whole(model: onnx.ModelProto, state_names: list[str]) -> list[Stage]:
    return [Stage(model, {name: NEXT_PREFIX + name for name in state_names})]


def cut(model: onnx.ModelProto, state_names: list[str]) -> Iterator[Stage]:
    graph, described = model.graph, _describe_values(model)
    constants = {tensor.name: tensor for tensor in graph.initializer}

    # Packed state spans all layers. Without the nodes that unpack and pack it, each layer has its own.
    splits = {node.input[0]: node.output for node in graph.node if node.input[0] in state_names}
    joins = {node.output[0]: node.input for node in graph.node if node.output[0].startswith(NEXT_PREFIX)}
    state = {
        old: new for name in splits for old, new in zip(splits[name], joins[NEXT_PREFIX + name], strict=True)
    }
    nodes = [node for node in graph.node if node.input[0] not in splits and node.output[0] not in joins]
    made_at = {name: index for index, node in enumerate(nodes) for name in node.output}
    last_use = {name: index for index, node in enumerate(nodes) for name in node.input} | {"out": len(nodes)}

    # Where a norm starts, no state is half updated and no fused operators are parted. A block has two
    # norms, and the output one. The last block is the slowest, so it gets a stage to itself.
    norms = [
        i for i, node in enumerate(nodes) if node.op_type == "ReduceSum" and nodes[i - 1].op_type != "Mul"
    ]
    for start, stop in itertools.pairwise([0, *sorted(norms[-3::-4]), len(nodes)]):
        own = {old: new for old, new in state.items() if start <= made_at[new] < stop}
        used = dict.fromkeys(name for node in nodes[start:stop] for name in node.input if name)
        outputs = [name for name, at in made_at.items() if start <= at < stop <= last_use.get(name, 0)]
        part = helper.make_graph(
            nodes[start:stop],
            "stage",
            [described[name] for name in used if name not in constants and made_at.get(name, -1) < start],
            [described[name] for name in dict.fromkeys([*outputs, *own.values()])],
            [constants[name] for name in used if name in constants],
        )
        yield Stage(model_like(model, part), own)


def _describe_values(model: onnx.ModelProto) -> dict[str, onnx.ValueInfoProto]:
    """Each tensor's type and shape. Inference copies its model, so it is not given the kernels."""
    graph = model.graph
    kernels = [
        helper.make_tensor_value_info(t.name, t.data_type, t.dims)
        for t in graph.initializer
        if len(t.dims) == 4
    ]
    others = [tensor for tensor in graph.initializer if len(tensor.dims) != 4]
    light = helper.make_graph(graph.node, "light", [*graph.input, *kernels], graph.output, others)
    graph = onnx.shape_inference.infer_shapes(model_like(model, light)).graph
    return {value.name: value for value in (*graph.input, *graph.value_info, *graph.output)}


@functools.cache
def _share_memory() -> None:
    """One arena for all sessions. With one each, every stage would keep room for every thread."""
    memory = ort.OrtMemoryInfo("Cpu", ort.OrtAllocatorType.ORT_ARENA_ALLOCATOR, 0, ort.OrtMemType.DEFAULT)
    ort.create_and_register_allocator(memory, None)


class Session:
    """One loaded stage."""

    def __init__(self, stage: Stage, threads: int) -> None:
        graph, options = stage.model.SerializeToString(), session_options(threads)
        _share_memory()
        options.add_session_config_entry("session.use_env_allocators", "1")
        self._session = ort.InferenceSession(graph, options, ["CPUExecutionProvider"], enable_fallback=0)
        self._session._model_bytes = None  # a copy of all weights, kept only to change providers
        self._state = stage.state
        shapes = {value.name: value.shape for value in self._session.get_inputs()}
        self._inputs = [name for name in shapes if name not in stage.state]
        self._outputs = [value.name for value in self._session.get_outputs()]
        self.empty = {name: np.zeros((1, *shapes[name][1:]), np.float32) for name in stage.state}

    def run(self, tensors: Tensors, state: Tensors) -> Tensors:
        """Add this stage's results to one call's ``tensors``, and update its part of ``state``."""
        own = {name: state[name] for name in self._state}
        results = self._session.run(self._outputs, {name: tensors[name] for name in self._inputs} | own)
        tensors = tensors | own | dict(zip(self._outputs, results, strict=True))
        state.update({old: tensors[new] for old, new in self._state.items()})
        return tensors


def staggered(stages: list[Session], calls: list[Tensors], state: Tensors, threads: int) -> list[Floats]:
    """The outputs of successive calls. Each enters a stage as soon as the call before it has left that."""
    if threads == 1 or len(calls) == 1:
        return [
            functools.reduce(lambda so_far, stage: stage.run(so_far, state), stages, call)["out"]
            for call in calls
        ]
    left = [threading.Semaphore(len(stages)), *(threading.Semaphore(0) for _ in calls)]

    def run(index: int, tensors: Tensors) -> Floats:
        try:
            for stage in stages:
                left[index].acquire()
                tensors = stage.run(tensors, state)
                left[index + 1].release()
            return tensors["out"]
        finally:
            left[index + 1].release(len(stages))  # after a failure, the next call must not wait forever

    with ThreadPoolExecutor(threads, "diffbuf") as pool:
        return list(pool.map(run, range(len(calls)), calls))
