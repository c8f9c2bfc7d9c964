"""Agreement with the recorded outputs of the paper's systems and with the research prototype."""

import importlib.util
import json

import numpy as np
import onnxruntime
import pytest
import torch
from support import noisy_speech, snr_db

from diffbuf.export import export_checkpoint
from diffbuf.models import load_checkpoint
from diffbuf.runtime import Enhancer
from diffbuf.runtime.buffer import Noise
from diffbuf.runtime.sde import BBED, OUVE

CASES = ["bc_dp", "bc_dsm_g32", "sym_dp", "bc_predictive", "ncsnpp_dsm_published_layout"]
EXACT_DB = 80  # a relative error of 1e-4
END = -768  # the authors' loop leaves its last frame empty


def network_snr(shared, tmp_path, case, key, **options):
    recorded = np.load(shared / "authors" / f"{case}.npz")
    x, y, expected = (
        np.concatenate([z.real, z.imag], 1).mT for z in map(recorded.get, ("net_x_t", "net_y", key))
    )
    path = tmp_path / "call.onnx"
    export_checkpoint(shared / "authors" / f"{case}.ckpt", path, window_frames=y.shape[2], **options)
    (out,) = onnxruntime.InferenceSession(path).run(
        None, {"x": x.copy(), "y": y.copy(), "t": recorded["net_t"]}
    )
    return snr_db(expected, out)


@pytest.mark.parametrize("case", CASES)
def test_network_output(shared, tmp_path, case):
    assert network_snr(shared, tmp_path, case, "net_out") > EXACT_DB


def test_network_output_without_time(shared, tmp_path):
    assert network_snr(shared, tmp_path, "bc_predictive", "net_out_no_t", use_time=False) > EXACT_DB


@pytest.mark.parametrize("case", CASES)
def test_streamed_audio(shared, tmp_path, monkeypatch, case):
    recorded = np.load(shared / "authors" / f"{case}.npz")
    settings = json.loads(str(recorded["settings"]))
    path = export_checkpoint(shared / "authors" / f"{case}.ckpt", tmp_path / "model.onnx").path
    monkeypatch.setattr(Noise, "__call__", lambda _, shape: np.full(shape, recorded["const_noise"]))
    runs = {"audio_out": (settings["B"], 0), "audio_out_const_noise": (settings["B"], 1)}
    runs |= {f"audio_out_d{delay}": (delay, 0) for delay in settings["delays"]}
    for key, (delay, noise_scale) in runs.items():
        enhancer = Enhancer(path, "cpu", lookahead_frames=delay - 1, noise_scale=noise_scale, threads=1)
        snr = snr_db(recorded[key][:END], enhancer.enhance(recorded["audio_in"], 16000)[:END])
        print(f"{case} {key}: {snr:.0f} dB")
        assert snr > EXACT_DB


def test_sde_tables(shared):
    for table in json.loads((shared / "authors" / "bbed_ouve_tables.json").read_text())["tables"]:
        values = table["params"]
        sde = BBED(values["k"], values["theta"]) if table["sde"] == "bbed" else OUVE()
        for name in ("mean_factor", "std", "drift", "diffusion"):
            np.testing.assert_allclose(
                getattr(sde, name)(np.array(table["t"])), table[name], rtol=1e-6, atol=1e-7
            )


@pytest.mark.parametrize(
    ("name", "m", "d"),
    [
        *(("small", m, d) for m, d in [(1, 9), (2, 1), (4, 2), (8, 8), (16, 0)]),
        ("base", 4, 2),
        ("base", 16, 0),
    ],
)
def test_the_runtime_equals_the_prototype(shared, name, m, d):
    spec = importlib.util.spec_from_file_location("prototype", shared / "prototype" / "net.py")
    spec.loader.exec_module(prototype := importlib.util.module_from_spec(spec))
    audio = noisy_speech()[4000:20000]
    audio[1500] = 8  # a bang, so that the level's cap takes effect
    network = prototype.load(shared / "checkpoints" / f"{name}.safetensors")
    network.load_state_dict(load_checkpoint(name).network.state_dict())
    expected = prototype.enhance(network, torch.from_numpy(audio)[None], m, [d])[d][0]
    snr = snr_db(
        expected, Enhancer(name, "cpu", m, d, precision="fp32", max_attenuation_db=None).enhance(audio, 16000)
    )
    print(f"{name} {m} {d}: {snr:.0f} dB")
    assert snr > 80
