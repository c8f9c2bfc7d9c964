"""Prepares a folded graph for CUDA: optionally float16, and its state in pools on the device."""

import onnx
from onnx import TensorProto, helper

from diffbuf.runtime.model_file import EXACT_PREFIX, NEXT_PREFIX

POOL_PREFIX = "pool_"


def to_float16(model: onnx.ModelProto) -> onnx.ModelProto:
    """Convert the layers and their past frames. Spectra and the norms' sums stay float32."""
    from onnxruntime.transformers.float16 import convert_float_to_float16
    from onnxruntime.transformers.onnx_model import OnnxModel

    half: onnx.ModelProto = convert_float_to_float16(
        model,
        keep_io_types=["x", "y", "out", "sums", NEXT_PREFIX + "sums"],
        node_block_list=[node.name for node in model.graph.node if node.name.startswith(EXACT_PREFIX)],
        max_finite_val=65504.0,
    )
    # The converter casts every float32 result down and up again, which would round the sums.
    graph = OnnxModel(half)
    graph.remove_cascaded_cast_nodes()
    graph.topological_sort()
    return half


def with_pools(model: onnx.ModelProto, names: list[str]) -> onnx.ModelProto:
    """Let each row read its state from slot ``reads[row]`` of a pool and write it to ``writes[row]``.

    A captured CUDA graph has fixed addresses. With the slots as data, one graph serves every chain
    of every stream, and state never leaves the device. Each pool is updated in place.
    """
    graph = model.graph
    for name in names:
        (state,) = (value for value in graph.input if value.name == name)
        (next_state,) = (value for value in graph.output if value.name == NEXT_PREFIX + name)
        pool = POOL_PREFIX + name
        graph.node.insert(0, helper.make_node("Gather", [pool, "reads"], [name]))
        graph.node.append(
            helper.make_node("ScatterND", [pool, "writes", next_state.name], [NEXT_PREFIX + pool])
        )
        state.name, next_state.name = pool, NEXT_PREFIX + pool
        for value in (state, next_state):
            value.type.tensor_type.shape.dim[0].dim_param = "slots"
    graph.input.append(helper.make_tensor_value_info("reads", TensorProto.INT64, ["batch"]))
    graph.input.append(helper.make_tensor_value_info("writes", TensorProto.INT64, ["batch", 1]))
    return model
