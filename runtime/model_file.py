"""The self-describing ONNX model file. docs/model-file.md specifies it."""

import functools
import hashlib
import json
import math
import os
from collections.abc import Mapping
from pathlib import Path

import onnx
from google.protobuf.message import DecodeError

from diffbuf.runtime.config import ModelConfig

FORMAT_VERSION = 2
"""Format 2 only adds to format 1, which is read as it is."""
BUNDLED = ("base", "small", "live")
WEIGHT_PREFIX = "weights/"
"""Starts the names of the checkpoint's own tensors, which the file holds unchanged."""
NEXT_PREFIX = "next_"
"""Starts the name of the output that is the next call's value of a state input."""
EXACT_PREFIX = "fp32/"
"""Starts the names of the nodes that must stay in float32 when the rest runs in float16."""
CUTS_KEY = "diffbuf.cuts"
"""The metadata that lists, in order, the tensors at which the graph may be cut into stages."""
RANGES_KEY = "diffbuf.ranges"
"""The metadata that holds the int8 calibration, if there is one."""


def locate(model: str | os.PathLike[str]) -> Path:
    """The path of a bundled model's name, or of an existing file."""
    path = Path(__file__).parent / "bundled" / f"{model}.onnx" if model in BUNDLED else Path(model)
    if not path.is_file():
        raise FileNotFoundError(f"There is no file {path}. The bundled models are {', '.join(BUNDLED)}.")
    return path


def read_config(metadata: Mapping[str, str]) -> ModelConfig:
    version = metadata.get("diffbuf.format")
    if version is None:
        raise ValueError("It was not written by diffbuf: it has no diffbuf metadata.")
    if version not in map(str, range(1, FORMAT_VERSION + 1)):
        raise ValueError(
            f"It has format {version}, and this diffbuf reads up to {FORMAT_VERSION}. Upgrade diffbuf."
        )
    try:
        return ModelConfig.from_json(metadata["diffbuf.config"])
    except (AttributeError, KeyError, TypeError) as error:
        raise ValueError(f"Its metadata is damaged ({error}).") from error


def _check_graph(graph: onnx.GraphProto, config: ModelConfig, cuts: list[str]) -> None:
    """Raise unless the metadata describes this graph."""
    inputs = {value.name: value.type.tensor_type.shape.dim for value in graph.input}
    if [len(inputs.get(name, ())) for name in "xyt"] != [4, 4, 2]:
        raise ValueError("Its graph lacks the inputs x, y and t.")
    frames, bins = inputs["t"][1].dim_value, inputs["y"][3].dim_value
    if bins != config.front_end.bins:
        raise ValueError(f"Its graph has {bins} bins, which n_fft {config.front_end.n_fft} does not give.")
    if frames != config.call_frames or (len(inputs) > 3 and not config.carried):
        raise ValueError(
            f"Its graph has blocks of {frames} frames{' and state' * (len(inputs) > 3)}, but the metadata "
            f"has buffer_frames {config.buffer_frames} and window_frames {config.window_frames}."
        )
    made = [name for node in graph.node for name in node.output]
    if not isinstance(cuts, list) or [name for name in made if name in cuts] != cuts:
        raise ValueError(f"Its {CUTS_KEY} are not tensors of its graph, in order.")


class ModelFile:
    """An exported model. It is read once, so the file may change or vanish afterwards."""

    def __init__(self, model: str | os.PathLike[str]) -> None:
        self.path = locate(model).absolute()
        self._bytes = self.path.read_bytes()
        try:
            proto = self.load()
            self.metadata = {entry.key: entry.value for entry in proto.metadata_props}
            self.config = read_config(self.metadata)
            self.cuts: list[str] = json.loads(self.metadata.get(CUTS_KEY, "[]"))
            _check_graph(proto.graph, self.config, self.cuts)
        except (DecodeError, ValueError) as error:
            reason = "It is truncated, or is not ONNX." if isinstance(error, DecodeError) else error
            raise ValueError(
                f"{self.path} is not a usable model. {reason} "
                "A checkpoint is converted with: diffbuf export CHECKPOINT -o model.onnx"
            ) from error
        weights = [tensor for tensor in proto.graph.initializer if tensor.name.startswith(WEIGHT_PREFIX)]
        self.parameters = sum(math.prod(tensor.dims) for tensor in weights)
        self.state_shapes = {
            value.name: tuple(axis.dim_value for axis in value.type.tensor_type.shape.dim[1:])
            for value in proto.graph.input
            if value.name not in ("x", "y", "t")
        }
        """The state inputs, each with the shape of one row."""

    @functools.cached_property
    def digest(self) -> str:
        """The SHA-256 of the file as it was read."""
        return hashlib.sha256(self._bytes).hexdigest()

    def load(self) -> onnx.ModelProto:
        return onnx.load_model_from_string(self._bytes)
