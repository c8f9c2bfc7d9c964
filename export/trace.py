"""Traces a rewritten network into the model file's graph."""

import copy
import io
import json
import warnings
from collections.abc import Sequence

import numpy as np
import onnx
import torch
from onnx import TensorProto, helper, numpy_helper
from torch import Tensor, nn

from diffbuf.export.operators import CUT, MARK_DOMAIN
from diffbuf.export.rewrites import rewrite
from diffbuf.export.traced_call import StateLayout, TracedCall
from diffbuf.models import BCNCSNpp, Checkpoint, State
from diffbuf.runtime.model_file import CUTS_KEY, EXACT_PREFIX, NEXT_PREFIX, WEIGHT_PREFIX

OPSET = 17  # every operator in use has a CUDA kernel at this version


class _Step(nn.Module):
    """The network with tensors alone as inputs and outputs."""

    def __init__(self, checkpoint: Checkpoint, x: Tensor, t: Tensor) -> None:
        super().__init__()
        self.network, self.config = copy.deepcopy(checkpoint.network).cpu().eval(), checkpoint.config
        names = {id(weight): name for name, weight in self.network.named_parameters()}
        rewrite(self.network)
        self.traced_names = {names[id(weight)]: name for name, weight in self.named_parameters()}
        """The tracer's name for each of the checkpoint's tensors."""
        # A first call without a past shows what the layers carry.
        first = State() if self.config.carried else None
        self._run(x, x, t, first)
        self.layout = StateLayout(first.saved if first else [])
        self.empty_state = [torch.zeros_like(pack) for pack in self.layout.pack(first.saved if first else [])]

    def forward(self, x: Tensor, y: Tensor, t: Tensor, *packed: Tensor) -> list[Tensor]:
        state = self.layout.unpack(packed) if packed else None
        return [self._run(x, y, t, state), *self.layout.pack(state.saved if state else [])]

    def _run(self, x: Tensor, y: Tensor, t: Tensor, state: State | None) -> Tensor:
        network = self.network
        if not isinstance(network, BCNCSNpp):
            out: Tensor = network(x, y, t)
            return out
        blocks = y.shape[2] // self.config.call_frames if self.config.carried else 1
        return network.run(x, y, t, TracedCall(y, blocks, network.embed(t), state, network.settings))


def trace(checkpoint: Checkpoint) -> onnx.ModelProto:
    config = checkpoint.config
    x = torch.zeros(1, 2, config.call_frames, config.front_end.bins)
    t = torch.ones(1, config.call_frames)
    with torch.no_grad(), warnings.catch_warnings():
        warnings.simplefilter("ignore")  # the tracer warns of every size that is made a constant on purpose
        step = _Step(checkpoint, x, t).eval()
        frames: str | int = "frames" if config.carried else config.call_frames
        spectrum: list[str | int] = ["batch", 2, frames, config.front_end.bins]
        state: dict[str, list[str | int]] = {
            name: ["batch", *pack.shape[1:]]
            for name, pack in zip(step.layout.names, step.empty_state, strict=True)
        }
        inputs: dict[str, Sequence[str | int]] = {"x": spectrum, "y": spectrum, "t": list(t.shape), **state}
        outputs: dict[str, Sequence[str | int]] = {
            "out": spectrum,
            **{NEXT_PREFIX + name: shape for name, shape in state.items()},
        }
        # The TorchScript tracer keeps the graph as it is written here and takes seconds; dynamo does neither.
        torch.onnx.export(
            step,
            (x, x.clone(), t, *step.empty_state),
            file := io.BytesIO(),  # type: ignore[arg-type]
            dynamo=False,
            opset_version=OPSET,
            export_params=False,
            do_constant_folding=False,
            input_names=list(inputs),
            output_names=list(outputs),
            dynamic_axes={
                name: {axis: size for axis, size in enumerate(shape) if isinstance(size, str)}
                for name, shape in (inputs | outputs).items()
            },
        )
    model = onnx.load_model_from_string(file.getvalue())
    graph = model.graph
    # Declared anew: the tracer lists the weights as inputs, and drops the inputs that a network ignores.
    for values, shapes in ((graph.input, inputs), (graph.output, outputs)):
        del values[:]
        values.extend(
            helper.make_tensor_value_info(name, TensorProto.FLOAT, shape) for name, shape in shapes.items()
        )
    cuts = _tidy(graph)
    _add_weights(graph, checkpoint.network.state_dict(), step.traced_names)
    helper.set_model_props(model, checkpoint.metadata() | {CUTS_KEY: json.dumps(cuts)})
    del model.opset_import[:]
    model.opset_import.append(helper.make_opsetid("", OPSET))
    model.producer_name = "diffbuf"
    return model


def _tidy(graph: onnx.GraphProto) -> list[str]:
    """Store each constant once, shorten the names, and carry out the marks. Returns the tensors to cut at."""
    constants: dict[bytes, str] = {}
    names: dict[str, str] = {value.name: value.name for value in graph.output}
    # A tensor may go to float16 from a convolution of the signal on, until a mark says otherwise.
    signal, half = {"x", "y"}, set[str]()
    nodes, cuts = [], []
    for index, node in enumerate(graph.node):
        if node.op_type == "Constant":
            tensor = node.attribute[0].t
            key = tensor.SerializeToString()
            if key not in constants:
                tensor.name = constants[key] = f"c{index}"
                graph.initializer.append(tensor)
            names[node.output[0]] = constants[key]
            continue
        if of_signal := not signal.isdisjoint(node.input):
            signal.update(node.output)
        marks_precision = node.domain == MARK_DOMAIN and node.op_type != CUT
        if (of_signal and node.op_type == "Conv") or not (marks_precision or half.isdisjoint(node.input)):
            half.update(node.output)
        if node.domain == MARK_DOMAIN:
            names[node.output[0]] = names[node.input[0]]
            cuts += [names[node.input[0]]] * (node.op_type == CUT)
            continue
        node.name = f"{EXACT_PREFIX * half.isdisjoint(node.output)}{node.op_type}_{index}"
        node.input[:] = [names.get(name, name) for name in node.input]
        node.output[:] = [names.setdefault(name, f"v{index}_{i}") for i, name in enumerate(node.output)]
        nodes.append(node)
    kept = onnx.GraphProto(node=nodes)
    del graph.node[:], graph.value_info[:]
    graph.node.extend(kept.node)
    return cuts


def _add_weights(graph: onnx.GraphProto, weights: dict[str, Tensor], traced_names: dict[str, str]) -> None:
    """Add every tensor under its own name, as float16 where that loses nothing."""
    used = {name for node in graph.node for name in node.input}
    for name, tensor in weights.items():
        values = tensor.cpu().numpy()
        with np.errstate(over="ignore"):
            half = values.astype(np.float16)
        graph.initializer.append(
            numpy_helper.from_array(half if np.array_equal(half, values) else values, WEIGHT_PREFIX + name)
        )
        if (traced := traced_names[name]) in used:
            graph.node.insert(
                0, helper.make_node("Cast", [WEIGHT_PREFIX + name], [traced], to=TensorProto.FLOAT)
            )
