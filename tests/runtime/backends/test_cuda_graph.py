"""The graph that CUDA is given."""

from collections import Counter

import numpy as np
import pytest

from diffbuf.runtime.backends import cuda_graph
from diffbuf.runtime.backends.pinning import pinned
from diffbuf.runtime.model_file import ModelFile


def prepared(model, half):
    graph = pinned(ModelFile(model), 4, rows=None)
    cuda_graph.prepare(graph, half)
    return graph


def test_a_step_has_few_operators_and_writes_its_state_in_parallel():
    graph = prepared("small", half=False)
    kinds = Counter(node.op_type for node in graph.nodes if node.op_type not in ("Reshape", "Unsqueeze"))
    biases = sum(node.op_type == "Conv" and len(node.input) > 2 for node in graph.nodes)
    assert kinds.total() + biases - kinds["Sigmoid"] <= 550  # ONNX Runtime makes SiLU one operator
    assert (kinds["ScatterElements"], kinds["ScatterND"], len(graph.state)) == (1, 0, 1)


@pytest.mark.parametrize("model", ["small", "live"])
def test_fp16_has_half_convolutions_and_exact_sums(model):
    graph = prepared(model, half=True)
    makers = graph.makers()
    assert {graph.constants[n.input[1]].dtype for n in graph.nodes if n.op_type == "Conv"} == {np.dtype("f2")}

    def between_sums_and(name):
        node = makers.get(name)
        if node is None or node.op_type == "ReduceSum" or name not in graph.types:
            return [] if node is None or node.op_type != "Cast" else between_sums_and(node.input[0])
        return [node, *(earlier for source in node.input for earlier in between_sums_and(source))]

    norms = [node for node in graph.nodes if node.op_type == "BatchNormalization"]
    assert len(norms) == 21
    for norm in norms:
        types = {node.op_type: graph.types[node.output[0]].dtype for node in between_sums_and(norm.input[4])}
        assert np.float16 not in types.values()
        assert types["MatMul"] == np.float64  # TF32 would round a float32 product
    assert all(graph.types[n.output[0]].dtype == np.float32 for n in graph.nodes if n.op_type == "ReduceSum")
