"""Export: the rewrites are exact for every kind of network, and a failure damages nothing."""

import subprocess
import sys

import numpy as np
import onnx
import onnxruntime
import pytest
import soundfile
import torch
from support import REPOSITORY, noise, noisy_speech, snr_db

from diffbuf.export import export_checkpoint, exporter
from diffbuf.models import BCNCSNpp, BCSettings, Checkpoint, NCSNpp, NCSNppSettings, load_checkpoint
from diffbuf.runtime import Enhancer
from diffbuf.runtime.backends.pinning import pinned
from diffbuf.runtime.backends.stages import Stage
from diffbuf.runtime.config import ModelConfig
from diffbuf.runtime.dsp.front_end import FrontEnd
from diffbuf.runtime.model_file import ModelFile, locate

NARROW = FrontEnd(n_fft=62, hop=32)
CARRIED, WINDOW = ModelConfig(NARROW), ModelConfig(NARROW, window_frames=48, history_time=1.0)
KINDS = {
    "carried": (BCSettings((8, 4, 12, 32, 8)), CARRIED),
    "carried FIR": (BCSettings((8, 4, 8), (1, 4), "direct", fir=True, blocks_per_level=2), CARRIED),
    "carried dilated": (BCSettings((4, 8, 4), (4, 2), dilation=2, divide_by_time=True), CARRIED),
    "short buffer": (
        BCSettings((4, 8, 8, 4), (2, 1, 1), frame_spacings=(1, 1, 2, 4)),
        ModelConfig(NARROW, buffer_frames=4),
    ),
    "odd strides": (BCSettings((4, 8, 8), (3, 1), "direct", time_reduction="resample"), WINDOW),
    "symmetric": (BCSettings((4, 8, 8), (2, 4), "direct", causal=False, activation="sigmoid"), WINDOW),
    "group norm": (BCSettings((4, 8), (2,), "direct", causal=False, cumulative_norm=False, fir=True), WINDOW),
    "32 groups and more": (BCSettings((4, 140), (2,), "direct"), WINDOW),
    "predictive without time": (BCSettings((4, 8), (2,), "predictive", use_time=False), WINDOW),
    "deep NCSN++": (NCSNppSettings(4, (1, 1, 2, 1, 2), 2), ModelConfig(window_frames=32, history_time=1.0)),
}


def random_checkpoint(kind):
    torch.manual_seed(0)
    settings, config = KINDS[kind]
    network = BCNCSNpp(settings) if isinstance(settings, BCSettings) else NCSNpp(settings)
    for parameter in network.parameters():  # norms start as ones and zeros, which would hide mistakes
        parameter.data += 0.05 * torch.randn_like(parameter)
    return Checkpoint(network, config)


@pytest.mark.parametrize("kind", KINDS)
def test_every_kind_of_network_exports_exactly_and_streams(kind, tmp_path):
    checkpoint, path = random_checkpoint(kind), tmp_path / "model.onnx"
    assert export_checkpoint(checkpoint, path).relative_error < 3e-5
    one, two = (Enhancer(path, "cpu", threads=n, offline=True).enhance(noise(2000), 16000) for n in (1, 2))
    assert snr_db(one, two) > 100
    stored = load_checkpoint(path).network.state_dict()
    torch.testing.assert_close(stored, checkpoint.network.state_dict(), rtol=0, atol=0)
    # CUDA would run these on the CPU, or lacks an engine for some of their shapes.
    nodes = pinned(ModelFile(path), 1, rows=None).nodes
    assert not {node.op_type for node in nodes} & {"Shape", "Range", "ConvTranspose"}


def test_the_file_runs_unpinned_with_any_times_batch_and_blocks():
    session, network = onnxruntime.InferenceSession(locate("small")), load_checkpoint("small").network
    x, y = noise((2, 3, 2, 5 * 16, 256))
    t = np.random.default_rng(0).random((1, 16), np.float32)
    state = {
        name: np.zeros((3, *shape), np.float32) for name, shape in ModelFile("small").state_shapes.items()
    }
    (out,) = session.run(["out"], {"x": x, "y": y, "t": t, **state})
    assert snr_db(network(*map(torch.from_numpy, (x, y, t))).detach(), out) > 90


def test_the_example_exports_a_bundled_model_again_and_runs_it(tmp_path):
    audio, example = noisy_speech()[:16000], REPOSITORY / "examples" / "export_and_run.py"
    soundfile.write(tmp_path / "noisy.wav", audio, 16000, "FLOAT")
    subprocess.run([sys.executable, example, "small", "noisy.wav", "clean.wav"], cwd=tmp_path, check=True)
    assert (tmp_path / "clean.onnx").stat().st_size < 4.5e6  # the weights stay fp16
    expected = Enhancer("small", "cpu", offline=True, precision="fp32").enhance(audio, 16000)
    assert snr_db(expected, soundfile.read(tmp_path / "clean.wav")[0]) > 60


def test_a_calibration_and_a_limit_are_stored(tmp_path):
    torch.manual_seed(0)
    checkpoint, path = Checkpoint(BCNCSNpp(BCSettings((16, 16), (2,))), CARRIED), tmp_path / "model.onnx"
    with pytest.raises(ValueError, match="too short"):
        export_checkpoint(checkpoint, path, calibration=[(noise(10), 16000)])
    recordings = [(part, 16000) for part in np.split(noisy_speech()[4000:24000], 5)]
    export_checkpoint(checkpoint, path, max_attenuation_db=25, calibration=recordings)
    exact, rounded = (Enhancer(path, "cpu", precision=precision) for precision in ("auto", "int8"))
    assert (exact.precision, exact.max_attenuation_db) == ("fp32", 25) and "diffbuf.ranges" in ModelFile(
        path
    ).metadata
    assert 20 < snr_db(*(e.enhance(noisy_speech()[4000:12000], 16000) for e in (exact, rounded))) < 80


def test_a_fault_in_the_stages_fails_the_export(tmp_path, monkeypatch):
    run = Stage.run
    monkeypatch.setattr(
        Stage,
        "run",
        lambda self, tensors, state: run(
            self, tensors, state if {"x", "y"} & set(self._inputs) else dict(state)
        ),
    )
    with pytest.raises(RuntimeError, match="differs from PyTorch"):
        export_checkpoint(random_checkpoint("carried"), tmp_path / "model.onnx")


def test_half_weights_are_stored_as_fp16_and_leave_the_checkpoint_alone(tmp_path):
    checkpoint = random_checkpoint("carried")
    before = checkpoint.network.in_layer.weight.clone()
    export_checkpoint(checkpoint, tmp_path / "half.onnx", half_weights=True)
    types = {tensor.name: tensor.data_type for tensor in onnx.load(tmp_path / "half.onnx").graph.initializer}
    assert types["weights/in_layer.weight"] == onnx.TensorProto.FLOAT16
    assert types["weights/temp_enc.W"] == onnx.TensorProto.FLOAT
    assert torch.equal(before, checkpoint.network.in_layer.weight)


@pytest.mark.parametrize("existing", [False, True])
def test_a_wrong_graph_is_caught_and_nothing_is_written(existing, tmp_path, monkeypatch):
    checkpoint, other = random_checkpoint("odd strides"), random_checkpoint("odd strides")
    other.network.in_layer.bias.data += 0.1
    wrong = exporter.trace(other)
    monkeypatch.setattr(exporter, "trace", lambda _: wrong)
    if existing:
        (tmp_path / "model.onnx").write_bytes(b"precious")
    with pytest.raises(RuntimeError, match="differs from PyTorch"):
        export_checkpoint(checkpoint, tmp_path / "model.onnx")
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [b"precious"] * existing


def test_the_checkpoint_is_never_the_output(tmp_path):
    for name in ("model.onnx", "run.ckpt"):
        (tmp_path / name).write_bytes(b"precious")
        with pytest.raises(ValueError, match="output"):
            export_checkpoint(tmp_path / name, tmp_path / name)
        assert (tmp_path / name).read_bytes() == b"precious"
