"""How omitted settings are filled in, and how bad ones and bad audio are refused."""

import copy
import json
import pickle

import numpy as np
import onnx
import pytest
from support import STORED, noise, write_gain_model

from diffbuf.runtime import Enhancer
from diffbuf.runtime.buffer import Noise


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, (4, 2, 112)),
        ({"offline": True}, (16, 0, 272)),
        ({"offline": True, "lookahead_frames": 2}, (8, 2, 176)),
        ({"frames_per_step": 16}, (16, 0, 272)),
        ({"frames_per_step": 1}, (1, 2, 64)),
        ({"lookahead_frames": 13}, (2, 13, 256)),
        ({"lookahead_frames": 15}, (1, 15, 272)),
        ({"latency_ms": 32}, (1, 0, 32)),
        ({"latency_ms": 79}, (2, 1, 64)),
        ({"latency_ms": 112, "offline": True}, (4, 2, 112)),
        ({"latency_ms": 1000}, (8, 4, 208)),
    ],
)
def test_omitted_settings(identity_model, settings, expected):
    enhancer = Enhancer(identity_model, "cpu", **settings)
    assert (enhancer.frames_per_step, enhancer.lookahead_frames, round(enhancer.latency_ms)) == expected


@pytest.mark.parametrize(
    "settings",
    [
        *({"frames_per_step": value} for value in (0, 3, 32)),
        *({"lookahead_frames": value} for value in (-1, 16)),
        *({"latency_ms": value} for value in (20, np.nan)),
        *({"mix": value} for value in (-0.1, 1.1, np.nan)),
        *({"noise_scale": value} for value in (-1, np.inf, np.nan)),
        {"lookahead_frames": 13, "frames_per_step": 4},
        {"latency_ms": 100, "frames_per_step": 2},
        {"max_attenuation_db": -12},
        {"threads": 0},
        {"seed": -1},
        {"device": "gpu"},
        {"precision": "int4"},
        {"precision": "fp16"},
    ],
)
def test_a_bad_setting_is_named(identity_model, settings):
    with pytest.raises(ValueError, match=next(iter(settings))):
        Enhancer(identity_model, **{"device": "cpu", **settings})


@pytest.mark.parametrize(
    ("audio", "rate", "error", "message"),
    [
        (np.zeros(100, np.int16), 16000, TypeError, "32768"),
        ([0.0] * 100, 16000, TypeError, "NumPy array"),
        (noise((2, 2, 100)), 16000, ValueError, "1-D"),
        (noise((2, 2)), 16000, ValueError, "Cannot tell"),
        (noise((500, 600)), 16000, ValueError, "32 channels"),
        (noise(16000, level=3000), 16000, ValueError, "32768"),
        *((noise(100), rate, ValueError, "sample rate") for rate in (0, -16000, 48, 1e9, np.nan)),
    ],
)
def test_bad_audio_is_refused_with_the_cause(identity_model, audio, rate, error, message):
    with pytest.raises(error, match=message):
        Enhancer(identity_model, "cpu").enhance(audio, rate)


def test_a_bad_block_leaves_every_stream_where_it_was(identity_model):
    enhancer, audio = Enhancer(identity_model, "cpu"), noise(4000)
    mono, stereo = enhancer.stream(16000), enhancer.stream(16000, 2)
    with pytest.raises(ValueError, match=r"\(2, frames\).*Transpose"):
        enhancer.process_many([mono, stereo], [audio, noise((4000, 2))])
    for streams in ([mono, mono], [mono, Enhancer(identity_model, "cpu").stream(16000)]):
        with pytest.raises(ValueError, match="from this enhancer"):
            enhancer.process_many(streams, [audio, audio])
    assert np.array_equal(mono.process(audio), enhancer.stream(16000).process(audio))


def test_files_that_are_not_models_are_refused_with_advice(identity_model, tmp_path):
    with pytest.raises(FileNotFoundError, match="base, small, live"):
        Enhancer("large")
    for contents in (b"", b"PK\x03\x04 a checkpoint", identity_model.read_bytes()[:100]):
        (tmp_path / "model.onnx").write_bytes(contents)
        with pytest.raises(ValueError, match="diffbuf export"):
            Enhancer(tmp_path / "model.onnx")
    model = onnx.load(identity_model)
    onnx.helper.set_model_props(model, {"diffbuf.format": "3"})
    onnx.save(model, tmp_path / "model.onnx")
    with pytest.raises(ValueError, match="Upgrade diffbuf"):
        Enhancer(tmp_path / "model.onnx")


@pytest.mark.parametrize(
    ("path", "value", "cause"),
    [
        *(("front_end.sample_rate", value, "sample rate") for value in (0, -1, 10**9, 16000.5, "fast", None)),
        *(("front_end.n_fft", value, "n_fft") for value in (0, 126, 10**9)),
        *(("front_end.hop", value, "hop") for value in (0, 62, 0.5, True)),
        *(("front_end.exponent", value, "exponent") for value in (0, 1e9, float("nan"))),
        ("front_end.factor", float("inf"), "factor"),
        ("front_end", [], "damaged"),
        *(("buffer_frames", value, "buffer_frames") for value in (0, 32, 10**9, 16.0)),
        *(("window_frames", value, "window_frames") for value in (64, 10**9)),
        ("t_max", float("inf"), "t_max"),
        ("history_time", "now", "history_time"),
        ("sde.k", 1e300, "SDE's k"),
        ("sde", 3, "damaged"),
        ("defaults.frames_per_step", 0, "frames_per_step"),
        ("defaults.lookahead_frames", -1, "lookahead_frames"),
        ("defaults.noise_scale", "some", "noise_scale"),
        ("defaults.max_attenuation_db", -3, "max_attenuation_db"),
    ],
)
def test_absurd_metadata_is_refused_by_name(tmp_path, path, value, cause):
    model = onnx.load(STORED / "format1.onnx")
    metadata = {entry.key: entry.value for entry in model.metadata_props}
    part = config = json.loads(metadata["diffbuf.config"])
    *parents, name = path.split(".")
    for parent in parents:
        part = part[parent]
    part[name] = value
    onnx.helper.set_model_props(model, metadata | {"diffbuf.config": json.dumps(config)})
    onnx.save(model, tmp_path / "edited.onnx")
    with pytest.raises(ValueError, match=f"not a usable model.*{cause}"):
        Enhancer(tmp_path / "edited.onnx", "cpu")


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, ("base", 4, 2)),
        ({"latency_ms": 48}, ("live", 2, 0)),
        ({"latency_ms": 80}, ("live", 2, 2)),
        ({"latency_ms": 81}, ("base", 2, 2)),
        ({"latency_ms": 48, "model": "base"}, ("base", 1, 1)),
        ({"frames_per_step": 2, "lookahead_frames": 0}, ("base", 2, 0)),
        ({"model": "live"}, ("live", 2, 1)),
    ],
)
def test_an_omitted_model_follows_the_latency(settings, expected):
    enhancer = Enhancer(device="cpu", **settings)
    assert (enhancer.model_name, enhancer.frames_per_step, enhancer.lookahead_frames) == expected
    assert enhancer.max_attenuation_db == 40


def test_none_is_no_limit_and_a_model_may_have_none(identity_model):
    assert Enhancer("small", "cpu", max_attenuation_db=None).max_attenuation_db is None
    assert Enhancer(identity_model, "cpu").max_attenuation_db is None


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda value: pickle.loads(pickle.dumps(value))])
def test_a_copy_has_the_same_settings_as_its_own(duplicate):
    enhancer, audio = Enhancer("small", "cpu", 8, max_attenuation_db=None, link_channels=False), noise(4000)
    enhancer.mix = 0.5
    twin = duplicate(enhancer)
    assert twin.fingerprint() == enhancer.fingerprint()
    assert np.array_equal(twin.enhance(audio, 16000), enhancer.enhance(audio, 16000))
    twin.mix = 1
    assert enhancer.mix == 0.5


def test_a_pickle_refuses_a_model_file_that_has_changed(tmp_path):
    pickled = pickle.dumps(Enhancer(write_gain_model(tmp_path / "model.onnx"), "cpu"))
    write_gain_model(tmp_path / "model.onnx", 0.5)
    with pytest.raises(ValueError, match="no longer the model"):
        pickle.loads(pickled)


def test_a_network_that_gives_nan_raises(tmp_path):
    with pytest.raises(RuntimeError, match="NaN"):
        Enhancer(write_gain_model(tmp_path / "broken.onnx", np.nan), "cpu").enhance(noise(4000), 16000)


def test_the_sampling_noise_is_circular_with_unit_power():
    draws = Noise(0)((200_000,))
    np.testing.assert_allclose(np.cov(draws.real, draws.imag), np.eye(2) / 2, atol=0.01)
