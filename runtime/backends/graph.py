"""A network's graph in a form that is easy to rewrite."""

import copy
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import onnx
from onnx import helper, numpy_helper


class TensorType(NamedTuple):
    dtype: np.dtype[Any]
    shape: tuple[int | None, ...]
    """None stands for a size that is not fixed, such as a free batch axis."""


@dataclass
class Graph:
    """The nodes that turn the tensors ``x`` and ``y``, and the state, into ``out`` and the next state."""

    nodes: list[onnx.NodeProto]
    """In an order in which they can run."""
    constants: dict[str, np.ndarray]
    types: dict[str, TensorType]
    """Of the other tensors."""
    state: dict[str, str]
    """For each state input, the tensor that is its next value."""
    start_values: dict[str, int] = field(default_factory=dict)
    """What fills a state before the first call, where that is not zero."""

    def add(self, kind: str, inputs: Sequence[str | np.ndarray], output: str, **attributes: Any) -> str:
        """Append a node and return its output. Arrays among ``inputs`` become constants."""
        names = [value if isinstance(value, str) else f"{output}/{i}" for i, value in enumerate(inputs)]
        self.constants |= {
            name: value for name, value in zip(names, inputs, strict=True) if not isinstance(value, str)
        }
        self.nodes.append(helper.make_node(kind, names, [output], output, **attributes))
        return output

    def copy(self) -> "Graph":
        """A graph that can be rewritten without changing this one. Nodes and arrays are shared."""
        return Graph(**{name: copy.copy(value) for name, value in vars(self).items()})

    def starting_state(self) -> dict[str, np.ndarray]:
        """The state of one signal before its first call."""
        return {
            name: np.full([size or 1 for size in kind.shape], self.start_values.get(name, 0), kind.dtype)
            for name, kind in ((name, self.types[name]) for name in self.state)
        }

    def makers(self) -> dict[str, onnx.NodeProto]:
        """The node that computes each tensor. A later one replaces an earlier one."""
        return {name: node for node in self.nodes for name in node.output}

    def tidy(self) -> None:
        """Put the nodes in order, and drop all on which ``out`` does not depend, now or through state."""
        makers, nodes, seen = self.makers(), [], set()
        pending: list[str | onnx.NodeProto] = ["out"]
        later: list[str] = []
        while pending or later:
            item = pending.pop() if pending else later.pop()
            if not isinstance(item, str):
                nodes.append(item)
            elif item not in seen:
                seen.add(item)
                if item in self.state:
                    later.append(self.state[item])
                elif node := makers.get(item):
                    seen.update(node.output)
                    pending += [node, *reversed(node.input)]
        # State is saved as soon as it is known, while its source is still in the cache.
        place = dict.fromkeys(seen, 0.0)
        saving = set(self.state.values()) - {name for node in nodes for name in node.input}
        for index, node in enumerate(nodes):
            early = saving.issuperset(node.output)
            place |= dict.fromkeys(
                node.output, max(place[name] for name in node.input) + 0.5 if early else index + 1
            )
        self.nodes = sorted(nodes, key=lambda node: place[node.output[0]])
        self.constants = {name: value for name, value in self.constants.items() if name in seen}
        self.state = {old: new for old, new in self.state.items() if old in seen}

    def serialise(
        self, nodes: Sequence[onnx.NodeProto], inputs: Iterable[str], outputs: Iterable[str]
    ) -> bytes:
        """An ONNX model of these nodes."""
        model = new_model()
        model.graph.node.extend(nodes)
        for values, names in ((model.graph.input, inputs), (model.graph.output, outputs)):
            values.extend(value_info(name, self.types[name]) for name in names)
        for name in dict.fromkeys(name for node in nodes for name in node.input if name in self.constants):
            model.graph.initializer.append(numpy_helper.from_array(self.constants[name], name))
        return bytes(model.SerializeToString())


def new_model() -> onnx.ModelProto:
    """An empty model with the operator sets of model files, and ONNX Runtime's own."""
    opsets = [helper.make_opsetid("", 17), helper.make_opsetid("com.microsoft", 1)]
    return helper.make_model(onnx.GraphProto(name="diffbuf"), ir_version=8, opset_imports=opsets)


def value_info(name: str, kind: TensorType) -> onnx.ValueInfoProto:
    return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(kind.dtype), kind.shape)


def attributes_of(node: onnx.NodeProto) -> dict[str, Any]:
    return {attribute.name: helper.get_attribute_value(attribute) for attribute in node.attribute}
