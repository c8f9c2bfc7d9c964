"""A graph on the CPU as consecutive stages, so that cores can work on successive calls at once.

Up to half of a call goes to operators that are too short to share among threads. But a layer needs
only its own state from the previous call, so a call can start while that one is in its later layers.
"""

import functools
import threading
from collections.abc import Sequence

import numpy as np
import onnx
import onnxruntime as ort
from onnx import helper

from diffbuf.runtime.backends.graph import Graph
from diffbuf.runtime.backends.network import session_options
from diffbuf.runtime.dsp.arrays import Floats

Tensors = dict[str, Floats]

# They would move int8's conversions to slower places, and repeat them.
_HARMFUL_OPTIMISERS = [
    "TransposeOptimizer",
    "TransposeOptimizer_CPUExecutionProvider",
    "EnsureUniqueDQForNodeUnit",
]


class Stage:
    """Some of a graph's nodes, loaded. ``needed_later`` names the tensors that later stages read."""

    def __init__(
        self, graph: Graph, nodes: list[onnx.NodeProto], needed_later: set[str], threads: int
    ) -> None:
        nodes = _pack_state(graph, nodes)
        made = [name for node in nodes for name in node.output]
        read = {name for node in nodes for name in node.input if name}
        self._state = [old for old, new in graph.state.items() if new in made]
        self._inputs = sorted(read - {*made, *graph.constants, *self._state})
        self._outputs = [name for name in made if name in needed_later]
        self._fetched = [*self._outputs, *(graph.state[old] for old in self._state)]
        options = session_options(threads)
        _share_memory()
        options.add_session_config_entry("session.use_env_allocators", "1")
        options.add_session_config_entry("session.disable_quant_qdq", "1")
        self._session = ort.InferenceSession(
            graph.serialise(nodes, [*self._inputs, *self._state], self._fetched),
            options,
            ["CPUExecutionProvider"],
            enable_fallback=0,
            disabled_optimizers=_HARMFUL_OPTIMISERS,
        )
        self._session._model_bytes = None  # a copy of all weights, kept only to change providers

    def run(self, tensors: Tensors, state: Tensors) -> None:
        """Add this stage's results to one call's ``tensors``, and replace its part of ``state``."""
        feed = {name: state[name] for name in self._state} | {name: tensors[name] for name in self._inputs}
        results = self._session.run(self._fetched, feed)
        tensors.update(zip(self._outputs, results, strict=False))
        state.update(zip(self._state, results[len(self._outputs) :], strict=True))


def _pack_state(graph: Graph, nodes: list[onnx.NodeProto]) -> list[onnx.NodeProto]:
    """The nodes, with their norms' sums as one state. Each input costs more than copying those does."""
    made = {name for node in nodes for name in node.output}
    names = [old for old, new in graph.state.items() if new in made and graph.types[old].shape[2:] == (1,)]
    if not names:
        return nodes
    sizes, pack = [graph.types[name].shape[1] or 0 for name in names], f"{names[0]}/pack"
    graph.constants[f"{pack}/sizes"] = np.array(sizes)
    split = helper.make_node("Split", [pack, f"{pack}/sizes"], names, axis=1)
    join = helper.make_node("Concat", [graph.state.pop(name) for name in names], [f"{pack}/next"], axis=1)
    graph.state[pack] = join.output[0]
    graph.types[pack] = graph.types[join.output[0]] = graph.types[names[0]]._replace(shape=(1, sum(sizes), 1))
    return [split, *nodes, join]


@functools.cache
def _share_memory() -> None:
    """One arena for all sessions. With one each, every stage would keep room for every thread."""
    memory = ort.OrtMemoryInfo("Cpu", ort.OrtAllocatorType.ORT_ARENA_ALLOCATOR, 0, ort.OrtMemType.DEFAULT)
    ort.create_and_register_allocator(memory, None)


def load_stages(graph: Graph, cuts: Sequence[str], threads: int) -> list[Stage]:
    """One stage up to each tensor in ``cuts``, and one for the rest. Each operator gets ``threads``."""
    # A node belongs to the first stage that needs it. One that only saves state joins its sources.
    needed_by = {name: index for index, name in enumerate([*cuts, "out"])}
    for node in reversed(graph.nodes):
        if users := [needed_by[name] for name in node.output if name in needed_by]:
            for name in (*node.input, *node.output):
                needed_by[name] = min(needed_by.get(name, len(cuts)), *users)
    parts: list[list[onnx.NodeProto]] = [[] for _ in range(len(cuts) + 1)]
    for node in graph.nodes:
        if node.output[0] not in needed_by:
            sources = (needed_by.get(name, 0) for name in node.input if name not in graph.constants)
            needed_by |= dict.fromkeys(node.output, max(sources))
        parts[needed_by[node.output[0]]].append(node)

    stages, needed_later = [], {"out"}
    for nodes in reversed(parts):
        stages.append(Stage(graph, nodes, needed_later, threads))
        needed_later = needed_later | {name for node in nodes for name in node.input}
    return stages[::-1]


def run_calls(stages: list[Stage], calls: list[Tensors], state: Tensors, threads: int) -> list[Floats]:
    """The outputs of successive calls. Each enters a stage as soon as the call before it has left that."""
    threads, outputs = min(threads, len(calls)), {}
    # Thread k takes every call whose index is k modulo the threads, and hands each stage on to thread k + 1.
    turns = [threading.Semaphore(0) for _ in range(threads)] if threads > 1 else []
    errors: list[BaseException] = []

    def work(first: int) -> None:
        try:
            for index in range(first, len(calls), threads):
                tensors = dict(calls[index])
                for stage in stages:
                    if turns and index:
                        turns[first].acquire()
                    if errors:
                        return
                    stage.run(tensors, state)
                    if turns:
                        turns[(first + 1) % threads].release()
                outputs[index] = tensors["out"]
        except BaseException as error:
            errors.append(error)
            for turn in turns:
                turn.release()

    # Plain threads, because an executor takes no work once the main thread has ended.
    others = [threading.Thread(target=work, args=(first,), name="diffbuf") for first in range(1, threads)]
    for other in others:
        other.start()
    work(0)
    for other in others:
        other.join()
    if errors:
        raise errors[0]
    return [outputs[index] for index in range(len(calls))]
