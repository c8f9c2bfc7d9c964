"""Fixes a graph's times and length, and computes once all that follows from those and the weights."""

import numpy as np
import onnx
import onnxruntime as ort
from onnx import helper, numpy_helper

from diffbuf.runtime.backends.network import session_options
from diffbuf.runtime.model_file import ModelFile


def pinned(file: ModelFile, frames_per_step: int, blocks: int) -> onnx.ModelProto:
    """The graph for one schedule and length, with its constants folded. The batch axis stays free."""
    model = file.load()
    graph, frames = model.graph, blocks * file.config.call_frames
    times = file.config.network_times(frames_per_step).astype(np.float32)
    graph.input.remove(next(value for value in graph.input if value.name == "t"))
    graph.initializer.append(numpy_helper.from_array(times[None], "t"))
    for value in (*graph.input, *graph.output):
        for axis in value.type.tensor_type.shape.dim:
            if axis.dim_param == "frames":
                axis.dim_value = frames
    # The graph asks for a shape only to learn its frames. With a free batch axis that would not fold.
    for node in [node for node in graph.node if node.op_type == "Shape" and node.input[0] == "y"]:
        shape = np.array([-1, 2, frames, file.config.front_end.bins], np.int64)
        graph.initializer.append(numpy_helper.from_array(shape, node.output[0]))
        graph.node.remove(node)
    return fold_constants(model)


def fold_constants(model: onnx.ModelProto) -> onnx.ModelProto:
    """A model with only the nodes that depend on the inputs. The given one is used up.

    ONNX Runtime would fold the others itself, but keeps every intermediate result until it is done,
    which takes several times the weights' memory. Run as a graph of their own, they free it as they go.
    """
    graph = model.graph
    known = {"", *(tensor.name for tensor in graph.initializer)}
    constant, live = [], []
    for node in graph.node:
        if known.issuperset(node.input):
            constant.append(node)
            known.update(node.output)
        else:
            live.append(node)
    names = sorted({name for node in live for name in node.input if name and name in known})
    folded = model_like(model, helper.make_graph(live, graph.name, graph.input, graph.output))

    # The weights are large, so the model itself becomes the graph of constants.
    rest = helper.make_graph(
        constant, "constants", [], [helper.make_empty_tensor_value_info(n) for n in names]
    )
    for field in ("node", "input", "output", "value_info"):
        graph.ClearField(field)
    graph.MergeFrom(rest)
    options = session_options()
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.enable_cpu_mem_arena = options.enable_mem_pattern = False
    options.add_session_config_entry("session.disable_prepacking", "1")
    values = ort.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"]).run(names, {})
    while values:
        folded.graph.initializer.append(numpy_helper.from_array(values.pop(), names.pop()))
    return folded


def model_like(model: onnx.ModelProto, graph: onnx.GraphProto) -> onnx.ModelProto:
    """``graph`` as a model with the versions of ``model``."""
    return helper.make_model(graph, ir_version=model.ir_version, opset_imports=model.opset_import)
