"""Prepares a pinned graph for CUDA: few launches, optionally float16, and its state kept on the device."""

import math
from collections import defaultdict
from collections.abc import Sequence

import numpy as np
from onnx import helper

from diffbuf.runtime.backends.graph import Graph, TensorType, attributes_of
from diffbuf.runtime.model_file import EXACT_PREFIX

_HALF, _SINGLE, _DOUBLE = map(np.dtype, (np.float16, np.float32, np.float64))
_MOST_CONCAT_INPUTS = 32  # the provider cannot capture more


def prepare(graph: Graph, half: bool) -> None:
    """Change ``graph``, whose state then consists of pools. It gains the inputs ``reads`` and ``writes``."""
    if half:
        _to_float16(graph)
    _merge_lookups(graph)
    _pool_state(graph)
    graph.tidy()


def _merge_lookups(graph: Graph) -> None:
    """Tables that are read at the same rows become one table."""
    lookups = defaultdict(list)
    for node in graph.nodes:
        if (
            node.op_type == "Gather"
            and node.input[0] in graph.constants
            and not attributes_of(node).get("axis")
        ):
            lookups[node.input[1], graph.constants[node.input[0]].dtype].append(node)
    for (rows, dtype), nodes in lookups.items():
        tables = [graph.constants[node.input[0]] for node in nodes]
        table = np.concatenate([table.reshape(len(table), -1) for table in tables], 1)
        _unflatten(
            graph, graph.add("Gather", [table, rows], f"{rows}/{dtype}/all"), [n.output[0] for n in nodes]
        )


def _to_float16(graph: Graph) -> None:
    """Convert every node that the file does not mark as exact.

    Tensor cores are used only if TF32 is allowed, and that would round the float32 matrix products of
    the norms' sums. Those run in float64, which it does not touch.
    """
    precision: dict[str, np.dtype[np.floating]] = {}
    for node in graph.nodes:
        exact = _DOUBLE if node.op_type == "MatMul" else _SINGLE
        precision |= dict.fromkeys(node.output, exact if node.name.startswith(EXACT_PREFIX) else _HALF)
    precision |= {old: precision[new] for old, new in graph.state.items()}
    floats = {name for name, kind in graph.types.items() if kind.dtype == _SINGLE}
    for name in floats & precision.keys():
        graph.types[name] = graph.types[name]._replace(dtype=precision[name])

    def cast(name: str, dtype: np.dtype[np.floating], cast_name: str) -> str:
        if name in graph.constants and graph.constants[name].dtype == _SINGLE:
            graph.constants[cast_name] = graph.constants[name].astype(dtype)
            return cast_name
        if name not in floats or graph.types[name].dtype == dtype:
            return name
        return graph.add("Cast", [name], cast_name, to=helper.np_dtype_to_tensor_dtype(dtype))

    for node in list(graph.nodes):
        dtype = precision[node.output[0]]
        for index, name in enumerate(node.input[:1] if node.op_type == "Resize" else node.input):
            node.input[index] = cast(name, dtype, f"{name}/{dtype}")
    if precision["out"] != _SINGLE:
        graph.makers()["out"].output[0] = "out/half"
        graph.add("Cast", ["out/half"], "out", to=helper.np_dtype_to_tensor_dtype(_SINGLE))
        graph.types["out"] = graph.types["out"]._replace(dtype=_SINGLE)


def _pool_state(graph: Graph) -> None:
    """Let each row read its state from slot ``reads[row]`` of a pool and write it to ``writes[row]``.

    A captured CUDA graph has fixed addresses. With the slots as data, one graph serves every chain
    of every stream, and state never leaves the device. There is one pool for each type, updated in place.
    """
    by_type = defaultdict(list)
    for old in graph.state:
        by_type[graph.types[old].dtype].append(old)
    state, graph.state = graph.state, {}
    graph.types["reads"] = TensorType(np.dtype(np.int32), (None,))
    graph.types["writes"] = TensorType(np.dtype(np.int32), (None, 1))
    for dtype, names in by_type.items():
        pool = f"pool/{dtype}"
        size = _unflatten(graph, graph.add("Gather", [pool, "reads"], f"{pool}/read"), names)
        flat = [graph.add("Reshape", [state[old], np.array([0, -1])], f"{old}/next/flat") for old in names]
        while len(flat) > 1:
            parts = [flat[at : at + _MOST_CONCAT_INPUTS] for at in range(0, len(flat), _MOST_CONCAT_INPUTS)]
            flat = [graph.add("Concat", part, f"{part[0]}/joined", axis=1) for part in parts]
        # ScatterND would copy each row on one GPU thread. This takes one for each value.
        slots = graph.add("Expand", ["writes", np.array([1, size])], f"{pool}/slots")
        graph.state[pool] = graph.add("ScatterElements", [pool, slots, *flat], f"{pool}/next")
        graph.types[pool] = graph.types[graph.state[pool]] = TensorType(dtype, (None, size))


def _unflatten(graph: Graph, flat: str, names: Sequence[str]) -> int:
    """Let the tensors ``names`` be consecutive parts of (batch, size), and return that size."""
    shapes = [graph.types[name].shape[1:] for name in names]
    sizes = np.array([math.prod(size or 0 for size in shape) for shape in shapes])
    parts = [f"{name}/flat" for name in names]
    graph.add("Split", [flat, sizes], parts[0], axis=1)
    graph.nodes[-1].output[:] = parts
    for name, part, shape in zip(names, parts, shapes, strict=True):
        graph.add("Reshape", [part, np.array([0, *shape])], name)
    return int(sizes.sum())
