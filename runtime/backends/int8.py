"""Rewrites a graph's convolutions to 8 bits, for the CPU, given the range of each tensor's channels."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import onnx

from diffbuf.runtime.backends.graph import Graph, TensorType, attributes_of
from diffbuf.runtime.dsp.arrays import Floats

_CHANNELS_LAST, _CHANNELS_FIRST = [0, 2, 3, 1], [0, 3, 1, 2]
_MIDDLE = 128
_LARGEST_WEIGHT = 63  # processors without VNNI overflow on full 8-bit weights
_FEWEST_CHANNELS = 16


class _Quantised(NamedTuple):
    """A uint8 tensor, channels last, that stands for (value - zero) * scale, with a scale a channel."""

    name: str
    scales: Floats
    zero: int


def quantise(graph: Graph, range_of: Callable[[str], Floats]) -> None:
    """Change ``graph``. ``range_of`` gives the lowest and highest value of a tensor, as (2, channels).

    The first and last convolutions are narrow, and stay in float32 with the norms and the head.
    """
    quantiser = _Quantiser(graph, range_of)
    for node in reversed(list(graph.nodes)):  # so that a whole is found before its phases
        if out := quantiser.computed(name := node.output[0]):
            ordered = graph.add("Transpose", [out.name], f"{out.name}/first", perm=_CHANNELS_FIRST)
            graph.add("DequantizeLinear", [ordered, *_parameters(out)], name)  # replaces the node
    graph.tidy()


def _parameters(tensor: _Quantised) -> list[np.ndarray]:
    return [tensor.scales, np.full(len(tensor.scales), tensor.zero, np.uint8)]


class _Quantiser:
    """Makes the 8-bit twin of a tensor, as far upstream as its values are merely moved."""

    def __init__(self, graph: Graph, range_of: Callable[[str], Floats]) -> None:
        self._graph, self._range_of, self._makers = graph, range_of, graph.makers()
        self._twins: dict[tuple[str, int | None], _Quantised] = {}

    def computed(self, name: str, scales: Floats | None = None) -> _Quantised | None:
        """The twin of a wide convolution's output, or of several that are interleaved. Otherwise None."""
        if not self._is_computed(name):
            return None
        if (name, _MIDDLE) in self._twins:
            return self._twins[name, _MIDDLE]
        node = self._makers[name]
        out = (
            self._calibrated(name, _MIDDLE)
            if scales is None
            else _Quantised(self._new_name(name, _MIDDLE), scales, _MIDDLE)
        )
        self._twins[name, _MIDDLE] = out
        if node.op_type == "Conv":
            self._convolve(node, out)
            return out
        # Channels last, interleaving bins or frames only joins long runs of bytes.
        phases = [twin.name for part in self._phases(node) if (twin := self.computed(part, out.scales))]
        axis = attributes_of(self._makers[node.input[0]])["axis"] - 1
        joined = self._graph.add("Concat", phases, f"{out.name}/joined", axis=axis)
        self._graph.add("Reshape", [joined, np.array(self._graph.types[out.name].shape)], out.name)
        return out

    def _is_computed(self, name: str) -> bool:
        if (node := self._makers.get(name)) is None:
            return False
        if node.op_type != "Conv":
            return bool(phases := self._phases(node)) and all(map(self._is_computed, phases))
        kernel, dense = self._graph.constants[node.input[1]], attributes_of(node).get("group", 1) == 1
        return bool(dense and min(kernel.shape[:2]) >= _FEWEST_CHANNELS)

    def _phases(self, node: onnx.NodeProto) -> list[str]:
        """The tensors whose bins or frames this node interleaves, as the exporter writes that."""
        join = self._makers.get(node.input[0]) if node.op_type == "Reshape" else None
        if not (join and join.op_type == "Concat" and attributes_of(join)["axis"] in (3, 4)):
            return []
        shape, makers = self._graph.types[node.output[0]].shape, [self._makers[part] for part in join.input]
        if len(shape) != 4 or shape[1] != self._graph.types[join.output[0]].shape[1]:
            return []
        return [(maker.input if maker.op_type == "Unsqueeze" else maker.output)[0] for maker in makers]

    def _convolve(self, node: onnx.NodeProto, out: _Quantised) -> None:
        constants, source = self._graph.constants, self._twin(node.input[0], None)
        # The operator has one scale for its input and one for its output, so the kernel takes the rest.
        kernel = constants[node.input[1]] * source.scales[:, None, None]
        steps = np.maximum(np.abs(kernel).max((1, 2, 3)), 1e-20) / _LARGEST_WEIGHT
        kernel *= 1 / steps[:, None, None, None]
        one = np.ones((), np.float32)
        inputs: list[Any] = [
            source.name,
            one,
            np.array(source.zero, np.uint8),
            np.rint(kernel, kernel).astype(np.int8),
        ]
        inputs += [steps / out.scales, np.zeros((), np.int8), one, np.array(out.zero, np.uint8)]
        if len(node.input) > 2:
            inputs.append(np.rint(constants[node.input[2]] / steps).clip(-(2**30), 2**30).astype(np.int32))
        self._graph.add(
            "QLinearConv", inputs, out.name, domain="com.microsoft", channels_last=1, **attributes_of(node)
        )

    def _twin(self, name: str, zero: int | None) -> _Quantised:
        """``zero=None`` leaves the zero point to the tensor's range."""
        if twin := self.computed(name):
            return twin
        if (name, zero) not in self._twins:
            node = self._makers.get(name)
            self._twins[name, zero] = (node and self._moved(node, zero)) or self._converted(name, zero)
        return self._twins[name, zero]

    def _converted(self, name: str, zero: int | None) -> _Quantised:
        graph, twin = self._graph, self._calibrated(name, zero)
        narrow = graph.add("QuantizeLinear", [name, *_parameters(twin)], f"{twin.name}/first")
        graph.add("Transpose", [narrow], twin.name, perm=_CHANNELS_LAST)
        return twin

    def _moved(self, node: onnx.NodeProto, zero: int | None) -> _Quantised | None:
        """The twin of a node that pads the bins, joins channels or puts the past before its input."""
        graph, attributes = self._graph, attributes_of(node)
        name = self._new_name(node.output[0], zero)
        if node.op_type == "Pad" and attributes.get("mode", b"constant") != b"constant":
            source, pads = self._twin(node.input[0], zero), graph.constants[node.input[1]].reshape(2, 4)
            graph.add("Pad", [source.name, pads[:, _CHANNELS_LAST].ravel()], name, **attributes)
            return source._replace(name=name)
        if node.op_type == "Concat" and attributes["axis"] == 1:
            parts = [self._twin(part, _MIDDLE) for part in node.input]
            graph.add("Concat", [part.name for part in parts], name, axis=3)
            return _Quantised(name, np.concatenate([part.scales for part in parts]), _MIDDLE)
        if node.op_type == "Concat" and node.input[0] in graph.state:
            source, past = self._twin(node.input[1], zero), self._new_name(node.input[0], zero)
            graph.add("Concat", [past, source.name], name, axis=1)
            bounds = np.array([[-(graph.types[past].shape[1] or 0)], [2**31], [1]])
            graph.state[past] = graph.add("Slice", [name, *bounds], f"{past}/next")
            graph.types[graph.state[past]], graph.start_values[past] = graph.types[past], source.zero
            return source._replace(name=name)
        return None

    def _calibrated(self, name: str, zero: int | None) -> _Quantised:
        low, high = self._range_of(name)
        below, above = np.maximum(-low, 1e-6), np.maximum(high, 1e-6)
        twin = self._new_name(name, zero)
        if zero is None:
            zero = int(np.clip(np.ceil(255 * np.median(below / (below + above))), 1, 254))
        return _Quantised(twin, np.maximum(below / zero, above / (255 - zero)), zero)

    def _new_name(self, name: str, zero: int | None) -> str:
        shape, twin = self._graph.types[name].shape, f"{name}/int8/{zero}"
        self._graph.types[twin] = TensorType(
            np.dtype(np.uint8), tuple(shape[axis] for axis in _CHANNELS_LAST)
        )
        return twin
