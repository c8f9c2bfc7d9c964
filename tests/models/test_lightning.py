"""Reading the paper authors' checkpoint format, from files that the tests write."""

import os
import sys
import types
from unittest import mock

import numpy as np
import pytest
import torch
from click.testing import CliRunner
from support import in_blocks, noise, snr_db

from diffbuf.cli.main import main
from diffbuf.export import export_checkpoint
from diffbuf.models import BCNCSNpp, BCSettings, load_checkpoint
from diffbuf.runtime import Enhancer
from diffbuf.runtime.config import Defaults
from diffbuf.runtime.dsp.front_end import FrontEnd
from diffbuf.runtime.sde import BBED, OUVE

OPTIONS = {
    **{"backbone": "bc_ncsnpp", "channels": [4, 8], "strides": [2], "fir": False, "output_scale": "no"},
    **{"sde": "bbed", "k": 2.0, "theta": 0.1, "T_sampling": 0.9, "t_eps": 0.05, "loss_type": "onestep"},
    **{"diff_buffer_range": [6, 7], "num_frames": 16, "n_fft": 62, "hop_length": 20, "window": "sqrthann"},
}


@pytest.fixture
def write(tmp_path):
    """Writes a checkpoint whose averaged weights are half its raw ones."""

    def write(edit=lambda contents: None, prefix="dnn.", **options):
        torch.manual_seed(0)
        head = "predictive" if options.get("discriminative") else "direct"
        weights = BCNCSNpp(BCSettings((4, 8), (2,), head, 512, 128)).state_dict()
        module = types.ModuleType("sgmse.data_module")
        module.SpecsDataModule = type("SpecsDataModule", (), {"__module__": module.__name__})
        contents = {
            "hyper_parameters": {**OPTIONS, "data_module_cls": module.SpecsDataModule, **options},
            "state_dict": {
                f"{prefix}out_layers.0.counts": torch.zeros(1),
                **{prefix + name: tensor for name, tensor in weights.items()},
            },
            "ema": {"shadow_params": [tensor / 2 for tensor in weights.values()]},
        }
        edit(contents)
        with mock.patch.dict(sys.modules, {"sgmse": module, module.__name__: module}):
            torch.save(contents, tmp_path / "their.ckpt")
        return tmp_path / "their.ckpt"

    return write


@pytest.mark.parametrize("prefix", ["dnn.", "dnn._orig_mod."])
def test_averaged_weights_are_the_default(write, prefix):
    averaged, raw = (
        load_checkpoint(write(prefix=prefix), ema=ema).network.state_dict() for ema in (True, False)
    )
    torch.testing.assert_close(averaged, {name: tensor / 2 for name, tensor in raw.items()})


def test_settings_come_from_the_file(write):
    config = load_checkpoint(write(transform_type="log", spec_factor=0.3)).config
    assert config.front_end == FrontEnd(16000, 62, 20, "sqrthann", "log", 0.5, 0.3, "none")
    assert (config.step, config.buffer_frames, config.window_frames) == ("dp", 6, 16)
    assert (config.sde, config.t_min, config.t_max) == (BBED(2.0, 0.1), 0.05, 0.9)
    assert config.defaults == Defaults(1, 5, 1.0)
    config = load_checkpoint(write(sde="ouve", sigma_max=0.7, loss_type="mse", output_scale="time")).config
    assert (config.sde, config.t_max, config.step, config.history_time) == (OUVE(0.1, 0.05, 0.7), 1, "dsm", 1)


def test_the_old_branch_has_its_own_names_and_defaults(write):
    path = write(
        lambda contents: contents["state_dict"].update({"mrstftloss.stft_losses.0.window": torch.ones(4)}),
        loss_type="data_pred_loss",
        diff_gate_range=[5, 35],
        diff_gate_length_inference=9,
    )
    config = load_checkpoint(path).config
    assert (config.step, config.buffer_frames, config.front_end.level) == ("dp", 9, "peak")


def test_options_override_b_k_and_t(write, tmp_path):
    arguments = ["export", str(write()), "-o", str(tmp_path / "m.onnx"), "-B", "20", "-K", "24", "-T", "0.7"]
    assert "Relative error against PyTorch" in CliRunner().invoke(main, arguments).output
    enhancer = Enhancer(tmp_path / "m.onnx", "cpu")
    assert (enhancer.config.buffer_frames, enhancer.config.window_frames, enhancer.config.t_max) == (
        20,
        24,
        0.7,
    )
    assert (enhancer.frames_per_step, enhancer.lookahead_frames, enhancer.noise_scale) == (1, 9, 1)


def test_what_is_assumed_is_said(write):
    with pytest.warns(UserWarning, match="no EMA"):
        load_checkpoint(write(lambda contents: contents.pop("ema")))
    with pytest.warns(UserWarning, match="fs=48000"):
        load_checkpoint(write(fs=48000))


@pytest.mark.parametrize(
    ("options", "named"),
    [
        *[({switch: True}, switch) for switch in ("abs_pe", "bwr", "no_group_norm", "force_group_norm")],
        *[({name: value}, f"{name}.*{value}") for name, value in [("sde", "ouvp"), ("backbone", "dcunet")]],
        *[
            ({name: "clean"}, f"{name}.*clean")
            for name in ("normalize", "output_scale", "loss_type", "window")
        ],
        *[({name: "other"}, name) for name in ("activation", "time_emb_reduction", "transform_type")],
        ({"channels": [4, 12]}, "down_layers.0.Conv_0.weight has shape"),
        ({"num_frames": 15}, "multiple of 2 frames"),
        ({"n_fft": 64}, "n_fft 64"),
        ({"diff_buffer_range": [16, 17]}, "B is 16 and K is 16"),
        ({"T_sampling": 1.0}, "t_max"),
        ({"k": None}, "wrong type"),
        ({"edit": lambda c: c["hyper_parameters"].pop("T_sampling")}, "T_sampling"),
        ({"edit": lambda c: c.pop("hyper_parameters")}, "hyper_parameters"),
        ({"edit": lambda c: c["state_dict"].pop("dnn.in_layer.bias")}, "in_layer.bias is missing"),
        ({"edit": lambda c: c["state_dict"].update({"dnn.extra": torch.ones(1)})}, "extra has no place"),
        ({"edit": lambda c: c["ema"]["shadow_params"].pop()}, "shadow_params"),
        ({"edit": lambda c: c["ema"]["shadow_params"][0].fill_(np.nan)}, "temp_enc.W holds NaN"),
    ],
)
def test_what_cannot_be_run_is_refused_by_name(write, options, named):
    with pytest.raises(ValueError, match=named):
        load_checkpoint(write(**options))


def test_a_file_that_would_run_code_is_refused_unrun(write, tmp_path):
    class MakesFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    with pytest.raises(ValueError, match=r"would run code.*mkdir"):
        load_checkpoint(write(callback=MakesFolder()))
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("name", ["cut.ckpt", "cut.safetensors", "cut.onnx"])
def test_a_truncated_file_gives_one_line(write, tmp_path, name):
    (tmp_path / name).write_bytes(write().read_bytes()[:5000])
    result = CliRunner().invoke(main, ["export", str(tmp_path / name), "-o", str(tmp_path / "m.onnx")])
    assert result.exit_code == 1
    assert name in result.output
    assert len(result.output.splitlines()) == 1
    assert not (tmp_path / "m.onnx").exists()


def test_only_a_predictive_network_goes_without_time(write):
    assert not load_checkpoint(write(discriminative=True), use_time=False).network.settings.use_time
    with pytest.raises(ValueError, match="predictive"):
        load_checkpoint(write(), use_time=False)


def test_score_matching_refuses_another_lag_with_the_reason(write, tmp_path):
    path = export_checkpoint(write(loss_type="mse", output_scale="time"), tmp_path / "m.onnx").path
    for settings in ({"lookahead_frames": 2}, {"frames_per_step": 2}, {"latency_ms": 5}):
        with pytest.raises(ValueError, match="score matching"):
            Enhancer(path, "cpu", **settings)
    with pytest.raises(ValueError, match="score matching"):
        Enhancer(path, "cpu").stream(16000).lookahead_frames = 0


def test_peak_normalisation_is_whole_signal_offline_and_causal_in_streams(write, tmp_path):
    plain, peaked = (
        Enhancer(export_checkpoint(write(normalize=mode), tmp_path / f"{mode}.onnx").path, "cpu", threads=1)
        for mode in ("not", "noisy")
    )
    audio = noise(2000) * np.linspace(0.1, 1, 2000, dtype=np.float32)
    peak = np.abs(audio).max()
    assert snr_db(peak * plain.enhance(audio / peak, 16000), peaked.enhance(audio, 16000)) > 80
    streamed = in_blocks(peaked.stream(16000), audio, [77])
    assert snr_db(streamed[:1000], in_blocks(peaked.stream(16000), audio[:1400], [500])[:1000]) > 80
    assert snr_db(streamed, 8 * in_blocks(peaked.stream(16000), audio / 8, [77])) > 80
    assert not peaked.enhance(0 * audio, 16000).any()
    assert not in_blocks(peaked.stream(16000), 0 * audio, [77]).any()
