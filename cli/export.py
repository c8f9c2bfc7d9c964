"""``diffbuf export``"""

from pathlib import Path
from typing import Any

import click


@click.command()
@click.argument("checkpoint")
@click.option("-o", "--output", type=Path, required=True, metavar="MODEL.onnx", help="The file to write.")
@click.option("--ema/--no-ema", default=True, help="Use a Lightning checkpoint's averaged weights (default).")
@click.option("--time/--no-time", "use_time", default=True, help="Give t to a predictive network (default).")
@click.option("-B", "--buffer-frames", type=int, help="Override the buffer length.")
@click.option("-K", "--window-frames", type=int, help="Override the window length.")
@click.option("-T", "--t-max", type=float, help="Override the largest diffusion time.")
@click.option("--half-weights", is_flag=True, help="Round the weights to fp16, which halves the file.")
@click.option("--max-attenuation-db", type=float, help="The limit that the model is to have by default.")
@click.option(
    "--calibrate",
    type=click.Path(exists=True, file_okay=False, path_type=Path),
    help="Store the ranges for --precision int8, measured on this folder of noisy recordings.",
)
def export(checkpoint: str, output: Path, calibrate: Path | None, **options: Any) -> None:
    """Convert a checkpoint to an ONNX model.

    CHECKPOINT is a Lightning .ckpt of the paper's code, a .safetensors file from diffbuf train, an
    exported .onnx model, or the name of a bundled one.
    """
    from diffbuf.export import export_checkpoint
    from diffbuf.files.pairing import find_recordings, own_sample_rate, read_mono

    if calibrate:
        rates = {path: own_sample_rate(path) for path in find_recordings(calibrate).values()}
        options["calibration"] = ((read_mono(path, rate), rate) for path, rate in rates.items())
    report = export_checkpoint(checkpoint, output, **options)
    click.echo(
        f"Wrote {report.path}: {report.parameters:,} parameters, {report.path.stat().st_size / 1e6:.1f} MB"
    )
    click.echo(report.config.describe())
    click.echo(f"Relative error against PyTorch: {report.relative_error:.1e}")
