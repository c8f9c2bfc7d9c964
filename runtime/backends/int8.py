"""The network on the CPU with 8-bit convolutions, calibrated when it is loaded."""

import math
import tempfile
from collections.abc import Iterator
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import onnx
import onnxruntime as ort
from onnxruntime.quantization import QuantFormat, QuantType, quantize_static
from onnxruntime.quantization.quant_utils import add_pre_process_metadata

from diffbuf.runtime.backends.cpu import CpuNetwork
from diffbuf.runtime.backends.network import session_options
from diffbuf.runtime.backends.pinning import pinned
from diffbuf.runtime.dsp.arrays import Floats
from diffbuf.runtime.dsp.level import LEVEL_TARGET
from diffbuf.runtime.dsp.stft import compress
from diffbuf.runtime.model_file import NEXT_PREFIX, ModelFile

_MIN_CHANNELS = 32  # on narrower layers, converting costs more than 8 bits save
_CALIBRATION_BLOCKS = 24


class Int8Network(CpuNetwork):
    long_call_after = math.inf  # a second graph would round differently
    _can_be_cut = False  # the quantiser reorders the nodes

    def _graph(self, blocks: int) -> onnx.ModelProto:
        if self._model.config.front_end.level != "tracker":
            raise ValueError("precision='int8' needs a model with a level tracker, such as the bundled ones.")
        return _quantise(self._model, pinned(self._model, self._frames_per_step, blocks))


def _quantise(model: ModelFile, graph: onnx.ModelProto) -> onnx.ModelProto:
    widths = {tensor.name: tensor.dims[1] for tensor in graph.graph.initializer if len(tensor.dims) == 4}
    convolutions = [node for node in graph.graph.node if node.op_type == "Conv"]
    calls = iter(list(_calibration_calls(model, graph)))  # now, since the quantiser alters the graph
    add_pre_process_metadata(graph)  # folding was that step, and the quantiser complains unless told so
    with tempfile.TemporaryDirectory() as folder:
        quantize_static(
            graph,
            path := Path(folder) / "int8.onnx",
            SimpleNamespace(get_next=lambda: next(calls, None)),
            QuantFormat.QOperator,
            op_types_to_quantize=["Conv"],
            nodes_to_exclude=[node.name for node in convolutions if widths[node.input[1]] < _MIN_CHANNELS],
            per_channel=True,
            reduce_range=True,  # processors without VNNI overflow on full 8-bit weights
            activation_type=QuantType.QUInt8,
        )
        return onnx.load(path)


def _calibration_calls(model: ModelFile, graph: onnx.ModelProto) -> Iterator[dict[str, Floats]]:
    """Inputs that span the range of speech and noise. The level tracker keeps real input inside it."""
    session = ort.InferenceSession(graph.SerializeToString(), session_options(), ["CPUExecutionProvider"])
    rng, config = np.random.default_rng(0), model.config
    frames, bins = config.call_frames, np.arange(config.front_end.bins)
    empty = {name: np.zeros((1, *shape), np.float32) for name, shape in model.state_shapes.items()}
    for block in range(_CALIBRATION_BLOCKS):
        if block % 4 == 0:
            state = empty
        harmonics = np.cos(np.pi * bins / rng.uniform(3, 9)) ** 8 / (1 + bins / 12) ** rng.uniform(0, 3)
        syllable = np.sin(np.arange(frames) / 3 + rng.uniform(0, 7)).clip(0)[:, None] ** 2
        size = harmonics * syllable + 10 ** rng.uniform(-3, 0) / (1 + bins) ** rng.uniform(0, 1.5)
        size *= LEVEL_TARGET / np.sqrt(np.square(size).mean(1).max()) * (1, 0.3, 1, 0.03)[block % 4]
        spectra = compress(size * np.exp(2j * np.pi * rng.random(size.shape)), config.front_end)
        y = np.array([[spectra.real, spectra.imag]], np.float32)
        yield (inputs := {"x": y, "y": y, **state})
        state = dict(zip(empty, session.run([NEXT_PREFIX + name for name in empty], inputs), strict=True))
