"""Fixes a graph's times and length, and computes once all that follows from those and the weights."""

import numpy as np
import onnx
import onnxruntime as ort
from onnx import helper, numpy_helper

from diffbuf.runtime.backends.graph import Graph, TensorType, new_model, value_info
from diffbuf.runtime.backends.network import session_options
from diffbuf.runtime.model_file import NEXT_PREFIX, ModelFile

_LARGEST_SHAPE_CONSTANT = 256  # elements; shape inference needs the values of no larger one


def pinned(file: ModelFile, frames_per_step: int, blocks: int = 1, rows: int | None = 1) -> Graph:
    """The graph for one schedule and number of blocks. ``rows=None`` leaves the batch axis free."""
    model, config = file.load(), file.config
    spectrum = (2, blocks * config.call_frames, config.front_end.bins)
    known = {"t": config.network_times(frames_per_step).astype(np.float32)[None]}
    nodes = []
    for node in model.graph.node:
        if node.op_type == "Shape" and node.input[0] == "y":  # asked only for the frames
            known[node.output[0]] = np.array([-1, *spectrum], np.int64)
        else:
            nodes.append(node)
    model.graph.initializer.extend(numpy_helper.from_array(value, name) for name, value in known.items())
    shapes = {"x": spectrum, "y": spectrum, **file.state_shapes}
    types = {name: TensorType(np.dtype(np.float32), (rows, *shape)) for name, shape in shapes.items()}
    state = {name: NEXT_PREFIX + name for name in file.state_shapes}
    graph = Graph(*_fold_constants(model, nodes), types, state)
    if rows == 1:
        _drop_single_choices(graph)
    _infer_types(graph)
    _unpack_state(graph)
    graph.tidy()
    return graph


def _fold_constants(
    model: onnx.ModelProto, nodes: list[onnx.NodeProto]
) -> tuple[list[onnx.NodeProto], dict[str, np.ndarray]]:
    """The nodes that depend on the inputs, and the constants that they read. ``model`` is used up.

    ONNX Runtime would fold the others itself, but keeps every intermediate result until it is done,
    which takes several times the weights' memory. Run as a graph of their own, they free it as they go.
    """
    known = {"", *(tensor.name for tensor in model.graph.initializer)}
    constant, live = onnx.GraphProto(), onnx.GraphProto()
    for node in nodes:
        if is_constant := known.issuperset(node.input):
            known.update(node.output)
        (constant if is_constant else live).node.append(node)
    names = sorted({name for node in live.node for name in node.input if name and name in known})
    if not names:
        return list(live.node), {}

    # The weights are large, so the model itself becomes the graph of constants.
    constant.output.extend(map(helper.make_empty_tensor_value_info, names))
    for field in ("node", "input", "output", "value_info"):
        model.graph.ClearField(field)
    model.graph.MergeFrom(constant)
    options = session_options()
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.enable_cpu_mem_arena = options.enable_mem_pattern = False
    options.add_session_config_entry("session.disable_prepacking", "1")
    values = ort.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"]).run(names, {})
    return list(live.node), dict(zip(names, values, strict=True))


def _drop_single_choices(graph: Graph) -> None:
    """A table of one row, which is gathered to give each row of the batch a copy, is that copy."""
    constants = graph.constants
    for node in graph.nodes:
        table = constants.get(node.input[0])
        if table is not None and node.op_type == "Gather" and len(table) == 1:
            constants[node.output[0]] = table
        elif table is not None and node.op_type == "Reshape":
            constants[node.output[0]] = table.reshape(constants[node.input[1]])
    graph.nodes = [node for node in graph.nodes if node.output[0] not in constants]


def _infer_types(graph: Graph) -> None:
    model = new_model()
    model.graph.node.extend(graph.nodes)
    model.graph.input.extend(value_info(*item) for item in graph.types.items())
    for name, value in graph.constants.items():
        if value.size <= _LARGEST_SHAPE_CONSTANT:
            model.graph.initializer.append(numpy_helper.from_array(value, name))
        else:
            model.graph.input.append(value_info(name, TensorType(value.dtype, value.shape)))
    for value in onnx.shape_inference.infer_shapes(model, strict_mode=True).graph.value_info:
        kind = value.type.tensor_type
        shape = tuple(axis.dim_value or None for axis in kind.shape.dim)
        graph.types[value.name] = TensorType(helper.tensor_dtype_to_np_dtype(kind.elem_type), shape)


def _unpack_state(graph: Graph) -> None:
    """A file's state inputs each span several layers. Give each layer its own, which needs no copying."""
    makers = graph.makers()
    for node in list(graph.nodes):
        if node.op_type == "Split" and node.input[0] in graph.state:
            join = makers[graph.state.pop(node.input[0])]
            graph.state |= dict(zip(node.output, join.input, strict=True))
            graph.nodes.remove(node)
