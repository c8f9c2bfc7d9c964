"""Reads every kind of checkpoint, and writes our own."""

import os
from dataclasses import replace
from pathlib import Path

import torch
from onnx import numpy_helper
from safetensors import SafetensorError, safe_open
from safetensors.torch import save

from diffbuf.models.bc_ncsnpp import BCSettings
from diffbuf.models.checkpoint import Checkpoint
from diffbuf.models.lightning import read_lightning
from diffbuf.runtime.atomic import atomic_path
from diffbuf.runtime.config import Defaults, ModelConfig
from diffbuf.runtime.model_file import WEIGHT_PREFIX, ModelFile, locate


def load_checkpoint(
    source: str | os.PathLike[str],
    *,
    ema: bool = True,
    use_time: bool = True,
    buffer_frames: int | None = None,
    window_frames: int | None = None,
    t_max: float | None = None,
) -> Checkpoint:
    """Load a network and its settings. No file can run code.

    Args:
        source: A bundled model's name, a ``.safetensors`` checkpoint, an exported ``.onnx`` model,
            or a Lightning checkpoint of the paper's authors (any other extension).
        ema: Take a Lightning checkpoint's averaged weights, as the authors' evaluation does.
        use_time: False runs a predictive network without its time embedding.
        buffer_frames: Overrides B of a window model.
        window_frames: Overrides K of a window model.
        t_max: Overrides T, the largest diffusion time, of a window model.

    Raises:
        ValueError: The file is damaged, or asks for something that is not implemented.
    """
    path = locate(source)
    overrides = {"buffer_frames": buffer_frames, "window_frames": window_frames, "t_max": t_max}
    given = {name: value for name, value in overrides.items() if value is not None}
    try:
        if reader := {".onnx": _read_model_file, ".safetensors": _read_safetensors}.get(path.suffix.lower()):
            checkpoint = reader(path)
            if given:
                checkpoint = replace(checkpoint, config=_override(checkpoint.config, given))
        else:
            checkpoint = read_lightning(path, ema, given)
        return checkpoint if use_time else _without_time(checkpoint)
    except (ValueError, SafetensorError) as error:
        raise ValueError(f"Cannot load {path}: {error}") from error


def save_checkpoint(checkpoint: Checkpoint, path: str | os.PathLike[str]) -> None:
    """Write a ``.safetensors`` file, atomically."""
    weights = {name: value.cpu().contiguous() for name, value in checkpoint.network.state_dict().items()}
    with atomic_path(path) as scratch:
        scratch.write_bytes(save(weights, checkpoint.metadata()))


def _read_model_file(path: Path) -> Checkpoint:
    model = ModelFile(path)
    weights = {
        tensor.name.removeprefix(WEIGHT_PREFIX): torch.tensor(numpy_helper.to_array(tensor))
        for tensor in model.load().graph.initializer
        if tensor.name.startswith(WEIGHT_PREFIX)
    }
    return Checkpoint.from_metadata(model.metadata, weights)


def _read_safetensors(path: Path) -> Checkpoint:
    with safe_open(path, "pt") as file:
        return Checkpoint.from_metadata(file.metadata() or {}, file.get_tensors())


def _override(config: ModelConfig, given: dict[str, float]) -> ModelConfig:
    if config.carried:
        raise ValueError("B, K and T can be overridden for window models only, and this one carries state.")
    config = replace(config, **given)  # type: ignore[arg-type]
    return replace(config, defaults=Defaults.of_paper(config.step, config.buffer_frames))


def _without_time(checkpoint: Checkpoint) -> Checkpoint:
    settings = checkpoint.network.settings
    if not (isinstance(settings, BCSettings) and settings.head == "predictive"):
        raise ValueError("Only a predictive network can run without the diffusion time (--no-time).")
    weights = checkpoint.network.state_dict()
    return Checkpoint.from_weights(replace(settings, use_time=False), weights, checkpoint.config)
