"""The operators of one call once constants are folded, for a plain trace and for the exported graph.

    python benchmarks/node_count.py base

On CUDA, each that is not a mere reshape is at least one kernel launch.
"""

import io
import sys
import tempfile
import warnings

import diffbuf.runtime  # noqa: F401  (first, to turn ONNX Runtime's telemetry off)

# isort: split
import onnx
import onnxruntime
import torch

from diffbuf.models import State, load_checkpoint
from diffbuf.runtime.backends.pinning import pinned
from diffbuf.runtime.model_file import ModelFile

name = sys.argv[1]
checkpoint = load_checkpoint(name)
config = checkpoint.config


class Plain(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.network, self.t = checkpoint.network, torch.tensor(config.network_times()).float()[None]

    def forward(self, x, y, *past):
        state = State(past) if config.carried else None
        return self.network(x, y, self.t, state), *(state.saved if state else ())


spectra = torch.zeros(2, 1, 2, config.call_frames, config.front_end.bins).unbind()
warnings.simplefilter("ignore")
with torch.no_grad():
    torch.onnx.export(Plain().eval(), (*spectra, *Plain()(*spectra)[1:]), file := io.BytesIO(), dynamo=False)
for label, model in {
    "plain trace": onnx.load_from_string(file.getvalue()),
    "exported": pinned(ModelFile(name), 1, 1),
}.items():
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
    with tempfile.TemporaryDirectory() as folder:
        options.optimized_model_filepath = f"{folder}/folded.onnx"
        onnxruntime.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])
        kinds = [node.op_type for node in onnx.load(options.optimized_model_filepath).graph.node]
    kernels = sum(kind not in ("Reshape", "Squeeze", "Unsqueeze") for kind in kinds)
    print(f"{label}: {len(kinds)} nodes, {kernels} of them not reshapes, {len(model.graph.input)} inputs")
