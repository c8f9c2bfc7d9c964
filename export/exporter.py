"""``export_checkpoint``: from a checkpoint to a verified model file."""

import copy
import math
import os
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path

import onnx
import torch

from diffbuf.export.calibrate import measure_ranges
from diffbuf.export.trace import trace
from diffbuf.export.verify import TOLERANCE, relative_error
from diffbuf.models import Checkpoint, load_checkpoint
from diffbuf.models.layers import FourierFeatures
from diffbuf.runtime.atomic import atomic_path
from diffbuf.runtime.backends.calibration import ranges_to_json
from diffbuf.runtime.config import ModelConfig
from diffbuf.runtime.dsp.arrays import Audio
from diffbuf.runtime.model_file import RANGES_KEY, ModelFile, locate


@dataclass(frozen=True)
class ExportReport:
    path: Path
    config: ModelConfig
    parameters: int
    relative_error: float
    """The largest relative L2 error of the file against PyTorch, on fresh random inputs."""


def export_checkpoint(
    checkpoint: str | os.PathLike[str] | Checkpoint,
    output: str | os.PathLike[str],
    *,
    ema: bool = True,
    use_time: bool = True,
    buffer_frames: int | None = None,
    window_frames: int | None = None,
    t_max: float | None = None,
    half_weights: bool = False,
    max_attenuation_db: float | None = None,
    calibration: Iterable[tuple[Audio, float]] | None = None,
) -> ExportReport:
    """Write an ONNX model that ``Enhancer`` runs, after checking it against PyTorch.

    A failed export leaves no file, and an existing ``output`` as it was.

    Args:
        checkpoint: Anything that ``diffbuf.models.load_checkpoint`` reads, or its result.
        output: The ``.onnx`` file to write.
        ema, use_time, buffer_frames, window_frames, t_max: As in ``load_checkpoint``.
        half_weights: Round the weights to float16, which halves the file. Arithmetic stays float32.
        max_attenuation_db: The limit that the model is to have by default. None keeps the checkpoint's.
        calibration: Pairs of noisy mono audio and its sample rate, on which to measure and store the
            ranges for ``precision="int8"``. A few minutes of varied voices and noises are enough.

    Raises:
        ValueError: The checkpoint is damaged or asks for something that is not implemented.
        RuntimeError: The exported network disagrees with PyTorch.
    """
    output = Path(output)
    if output.suffix.lower() != ".onnx":
        raise ValueError(f"The output must be an .onnx file, not {output}.")
    if not isinstance(checkpoint, Checkpoint):
        if output.exists() and output.samefile(locate(checkpoint)):
            raise ValueError(f"{output} is the input. Choose another output.")
        checkpoint = load_checkpoint(
            checkpoint,
            ema=ema,
            use_time=use_time,
            buffer_frames=buffer_frames,
            window_frames=window_frames,
            t_max=t_max,
        )
    elif (ema, use_time, buffer_frames, window_frames, t_max) != (True, True, None, None, None):
        raise ValueError("This checkpoint is loaded already. Give those options to load_checkpoint.")
    checkpoint = replace(checkpoint, network=copy.deepcopy(checkpoint.network).cpu().eval())
    if half_weights:
        _round_weights(checkpoint.network)
    if max_attenuation_db is not None:
        limit = None if max_attenuation_db == math.inf else max_attenuation_db
        defaults = replace(checkpoint.config.defaults, max_attenuation_db=limit)
        checkpoint = replace(checkpoint, config=replace(checkpoint.config, defaults=defaults))
    with atomic_path(output) as scratch:
        model = trace(checkpoint)
        onnx.checker.check_model(model)
        scratch.write_bytes(model.SerializeToString())
        error = relative_error(checkpoint, written := ModelFile(scratch))
        if not error < TOLERANCE:
            raise RuntimeError(
                f"The ONNX network differs from PyTorch by {error:.1e} (limit {TOLERANCE:.0e}). "
                "Nothing was written."
            )
        if calibration is not None:
            model.metadata_props.add(
                key=RANGES_KEY, value=ranges_to_json(measure_ranges(written, calibration))
            )
            scratch.write_bytes(model.SerializeToString())
    return ExportReport(output, written.config, written.parameters, error)


def _round_weights(network: torch.nn.Module) -> None:
    for module in network.modules():
        if not isinstance(module, FourierFeatures):  # rounded frequencies would be another embedding
            for parameter in module.parameters(recurse=False):
                parameter.data = parameter.data.half().float()
