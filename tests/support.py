"""Signals, measures and a model for the tests."""

import functools
from importlib import resources
from pathlib import Path

import numpy as np
import onnx
import soundfile
from onnx import TensorProto, helper, numpy_helper
from scipy.signal import resample_poly

from diffbuf.runtime.config import ModelConfig

REPOSITORY = Path(__file__).resolve().parents[1]
STORED = REPOSITORY / "tests" / "stored"


def snr_db(reference, estimate):
    reference, estimate = np.asarray(reference, np.float64), np.asarray(estimate, np.float64)
    assert reference.shape == estimate.shape
    return 10 * np.log10(np.sum(reference**2) / max(np.sum((reference - estimate) ** 2), 1e-300))


def level_db(audio):
    return 10 * np.log10(np.mean(np.square(audio, dtype=np.float64)) + 1e-300)


@functools.cache
def _speech(rate):
    samples, own_rate = soundfile.read(resources.files("diffbuf.cli") / "sample" / "speech.flac")
    return resample_poly(samples, rate, own_rate).astype(np.float32)


def speech(rate=16000):
    """Two synthetic sentences, 5.9 s, with digital silence until 0.3 s and from 2.85 to 3.4 s."""
    return _speech(int(rate)).copy()


def noise(samples, seed=0, level=0.1):
    return level * np.random.default_rng(seed).standard_normal(samples, np.float32)


def noisy_speech(rate=16000):
    clean = speech(rate)
    return clean + noise(len(clean), level=0.02)


def in_blocks(stream, audio, sizes):
    """Feed blocks whose lengths cycle through ``sizes``, and return the aligned output."""
    parts, at = [], 0
    while at < audio.shape[-1]:
        size = sizes[len(parts) % len(sizes)]
        parts.append(stream.process(audio[..., at : at + size]))
        at += size
    return np.concatenate([*parts, stream.flush()], -1)[..., stream.latency_samples :]


def write_gain_model(path, gain=1.0, config=None):
    """A model whose network multiplies the compressed spectrum by ``gain``, a number or one per bin."""
    config = config or ModelConfig()
    spectrum = ["batch", 2, "frames", config.front_end.bins]
    shapes = {"x": spectrum, "y": spectrum, "t": [1, config.call_frames], "out": spectrum}
    *inputs, out = (helper.make_tensor_value_info(name, TensorProto.FLOAT, s) for name, s in shapes.items())
    constant = numpy_helper.from_array(np.asarray(gain, np.float32), "gain")
    graph = helper.make_graph(
        [helper.make_node("Mul", ["y", "gain"], ["out"])], "gain", inputs, [out], [constant]
    )
    model = helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 17)])
    helper.set_model_props(model, {"diffbuf.format": "1", "diffbuf.config": config.to_json()})
    onnx.save(model, path)
    return path
