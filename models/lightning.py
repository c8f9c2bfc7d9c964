"""Reads the Lightning checkpoints of the paper's authors, without their code."""

import pickle
import warnings
import zipfile
from collections import ChainMap
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from diffbuf.models.bc_ncsnpp import BCSettings
from diffbuf.models.checkpoint import Checkpoint
from diffbuf.models.ncsnpp import NCSNppSettings
from diffbuf.runtime.config import Defaults, ModelConfig, Step, check_choice
from diffbuf.runtime.dsp.front_end import FrontEnd, LevelMode
from diffbuf.runtime.sde import BBED, OUVE

Options = Mapping[str, Any]

# Every checkpoint names this class. It is never instantiated, so an empty stand-in will do.
_DATA_MODULE = "sgmse.data_module.SpecsDataModule"
_UNSUPPORTED_SWITCHES = ("abs_pe", "bwr", "no_group_norm", "force_group_norm")

# What the authors' code assumes for an absent key. It has two branches, which differ in some.
_BOTH_BRANCHES = {
    "loss_type": "mse",
    "output_scale": "time",
    "t_eps": 0.03,
    "diff_buffer_range": (5, 35),
    "num_frames": 256,
    "window": "hann",
    "transform_type": "exponent",
    "spec_abs_exponent": 0.5,
    "spec_factor": 0.15,
    "channels": (128, 256, 256, 256, 256),
    "strides": (2, 2, 2, 2),
    "num_resnet_blocks": 1,
    "causal": True,
    "fir": True,
    "force_cum_group_norm": False,
    "discriminative": False,
    "dilation_freq": 1,
    "activation": "silu",
    "time_emb_reduction": "conv",
}
_MAIN_BRANCH = {
    "diff_buffer_length_inference": 15,
    "n_fft": 638,
    "hop_length": 160,
    "normalize": "not",
    "nf": 128,
    "num_res_blocks": 2,
    "ch_mult": (1, 1, 2, 2, 2, 2, 2),
}
_OLD_BRANCH = {
    "diff_buffer_length_inference": 128,
    "n_fft": 510,
    "hop_length": 128,
    "normalize": "noisy",
    "nf": 96,
    "num_res_blocks": 1,
    "ch_mult": (1, 2, 2, 2),
}


def read_lightning(path: Path, ema: bool, overrides: Options) -> Checkpoint:
    """``overrides`` replaces ``buffer_frames``, ``window_frames`` or ``t_max`` of the stored settings."""
    contents = _unpickle(path)
    try:
        stored, tensors = contents["hyper_parameters"], contents["state_dict"]
        old_branch = any(name.startswith("mrstftloss.") for name in tensors)  # only that branch has this loss
        options = ChainMap(stored, _OLD_BRANCH if old_branch else _MAIN_BRANCH, _BOTH_BRANCHES)
        settings = _network_settings(options)
        config = _model_config(options, settings, old_branch, overrides)
        weights = {
            name.removeprefix("dnn.").removeprefix("_orig_mod."): tensor
            for name, tensor in tensors.items()
            if name.startswith("dnn.") and not name.endswith((".counts", ".inv_div"))
        }
        # The raw weights go first in any case: only they have names to report as missing.
        checkpoint = Checkpoint.from_weights(settings, weights, config)
        if ema and contents.get("ema") is None:
            warnings.warn("The checkpoint has no EMA weights, so its raw weights are used.", stacklevel=2)
        elif ema:
            checkpoint = Checkpoint.from_weights(settings, _averaged(weights, contents["ema"]), config)
    except KeyError as error:
        raise ValueError(
            f"It has no {error.args[0]!r}, which a Diffusion Buffer checkpoint needs."
        ) from error
    except TypeError as error:
        raise ValueError(f"A stored setting has the wrong type: {error}") from error
    return checkpoint


def _unpickle(path: Path) -> dict[str, Any]:
    if not zipfile.is_zipfile(path):
        raise ValueError("It is truncated, or is not a PyTorch checkpoint.")
    try:
        with torch.serialization.safe_globals([(type("DataModule", (), {}), _DATA_MODULE)]):
            if unsafe := torch.serialization.get_unsafe_globals_in_checkpoint(path):
                raise ValueError(
                    f"Reading it would run code ({', '.join(sorted(unsafe))}), so it is refused."
                )
            contents = torch.load(path, map_location="cpu", weights_only=True)
    except (RuntimeError, EOFError, pickle.UnpicklingError) as error:
        raise ValueError(
            f"It is damaged, or holds more than weights: {str(error).splitlines()[0]}"
        ) from error
    if not isinstance(contents, dict):
        raise ValueError("It is not a Lightning checkpoint.")
    return contents


def _network_settings(options: Options) -> BCSettings | NCSNppSettings:
    check_choice("backbone", options["backbone"], ("bc_ncsnpp", "ncsnpp"))
    check_choice("output_scale", options["output_scale"], ("time", "no"))
    for switch in _UNSUPPORTED_SWITCHES:
        if options.get(switch):
            raise ValueError(f"It was trained with the option {switch}, which is not implemented.")
    divide_by_time = options["output_scale"] == "time"
    if options["backbone"] == "ncsnpp":
        return NCSNppSettings(
            options["nf"], tuple(options["ch_mult"]), options["num_res_blocks"], divide_by_time
        )
    return BCSettings(
        channels=tuple(options["channels"]),
        strides=tuple(options["strides"]),
        head="predictive" if options["discriminative"] else "direct",
        time_dim=512,
        fourier=128,
        decay=1.0,
        blocks_per_level=options["num_resnet_blocks"],
        causal=bool(options["causal"]),
        cumulative_norm=bool(options["causal"] or options["force_cum_group_norm"]),
        fir=bool(options["fir"]),
        dilation=options["dilation_freq"],
        activation=options["activation"],
        time_reduction=options["time_emb_reduction"],
        divide_by_time=divide_by_time,
    )


def _model_config(
    options: Options, settings: BCSettings | NCSNppSettings, old_branch: bool, overrides: Options
) -> ModelConfig:
    check_choice("sde", options["sde"], ("bbed", "ouve"))
    check_choice("loss_type", options["loss_type"], ("mse", "onestep", "data_pred_loss"))
    step: Step = "dsm" if options["loss_type"] == "mse" else "dp"
    if isinstance(settings, BCSettings) and settings.head == "predictive":
        if step == "dsm":
            raise ValueError("A discriminative network cannot estimate a score, yet its loss_type is 'mse'.")
        step = "predictive"

    sde: BBED | OUVE
    if options["sde"] == "bbed":
        sde, t_max = BBED(options["k"], options["theta"]), options["T_sampling"]
    else:
        names = ("theta", "sigma_min", "sigma_max")
        sde, t_max = OUVE(**{name: options[name] for name in names if old_branch or name in options}), 1.0

    # Training draws B from a range that excludes its upper end. The first revisions say "gate" for "buffer".
    low, high = options.get("diff_gate_range", options["diff_buffer_range"])
    validation = options.get("diff_gate_length_inference", options["diff_buffer_length_inference"])
    sizes = {
        "buffer_frames": low if high - low == 1 else validation,
        "window_frames": options["num_frames"],
        "t_max": t_max,
        **overrides,
    }
    return ModelConfig(
        front_end=_front_end(options),
        sde=sde,
        step=step,
        t_min=options["t_eps"],
        # Their divisor shares memory with the time vector, so making it 1 in the history makes t 1 there.
        history_time=1.0 if settings.divide_by_time else 0.0,
        # These loops shift their table of deviations in place at each start-up step.
        inflated_start_noise=step == "dsm" or old_branch,
        defaults=Defaults.of_paper(step, sizes["buffer_frames"]),
        **sizes,
    )


def _front_end(options: Options) -> FrontEnd:
    levels: dict[str, LevelMode] = {"not": "none", "noisy": "peak"}
    check_choice("normalize", options["normalize"], tuple(levels))
    check_choice("transform_type", options["transform_type"], ("exponent", "log", "none"))
    if options.get("fs", 16000) != 16000:
        warnings.warn(
            f"The checkpoint says fs={options['fs']}. It will run at 16 kHz, as in the authors' evaluation.",
            stacklevel=2,
        )
    # remove_bins is left out on purpose: the authors apply it in training and never when streaming.
    return FrontEnd(
        n_fft=options["n_fft"],
        hop=options["hop_length"],
        window=options["window"],
        compression=options["transform_type"],
        exponent=options["spec_abs_exponent"],
        factor=options["spec_factor"],
        level=levels[options["normalize"]],
    )


def _averaged(weights: Mapping[str, Tensor], ema: Options) -> dict[str, Tensor]:
    # The averages have no names. They follow the stored order and include the frozen Fourier vector.
    shadows = ema["shadow_params"]
    if len(shadows) != len(weights):
        raise ValueError(
            f"Its EMA list (shadow_params) has {len(shadows)} tensors for {len(weights)} parameters. "
            "Use --no-ema for the raw weights."
        )
    return dict(zip(weights, shadows, strict=True))
