"""``diffbuf train``: train a model from scratch, or fit one to your own recordings."""

from pathlib import Path
from typing import Any

import click

FOLDER = click.Path(exists=True, file_okay=False, path_type=Path)
COUNT, POSITIVE = click.IntRange(min=1), click.FloatRange(min=0, min_open=True)


def widths(text: str) -> tuple[int, ...]:
    return tuple(int(part) for part in text.split(","))


def weighted_pattern(text: str) -> tuple[str, float]:
    pattern, _, factor = text.rpartition("=")
    return pattern, float(factor)


def folder_and_share(text: str) -> tuple[Path, float | None]:
    folder, equals, share = (text, "", "") if Path(text).is_dir() or "=" not in text else text.rpartition("=")
    if not Path(folder).is_dir():
        raise ValueError(f"There is no folder {folder}.")
    return Path(folder), float(share) if equals else None


FOLDERS: dict[str, Any] = {"type": folder_and_share, "multiple": True, "metavar": "FOLDER[=SHARE]"}


@click.command()
@click.option(
    "-o",
    "--output",
    required=True,
    type=click.Path(file_okay=False, path_type=Path),
    help="Folder of the run. If it holds one already, that run is resumed.",
)
@click.option(
    "--speech", "--clean", **FOLDERS, help="Clean voices, to go with --noise or --noisy. Repeatable."
)
@click.option("--noise", **FOLDERS, help="Noise to mix into the voices. Repeatable.")
@click.option("--noisy", type=FOLDER, help="Noisy versions of the clean files, under the same names.")
@click.option("--paired", type=FOLDER, help="A folder that holds clean/ and noisy/.")
@click.option("--validation", type=FOLDER, help="Validate on this paired folder, not on held-out speakers.")
@click.option(
    "--weight",
    type=weighted_pattern,
    multiple=True,
    metavar="PATTERN=FACTOR",
    help="Draw the recordings whose name matches more or less often.",
)
@click.option(
    "--preset", help="tiny, small (the default), base, live, paper-dp, paper-dsm or paper-predictive."
)
@click.option("--channels", type=widths, metavar="C,C,C,C,C", help="Other widths for the preset's network.")
@click.option("--init", metavar="NAME|FILE", help="Fine-tune base, small or a checkpoint instead.")
@click.option(
    "--teacher", metavar="NAME|FILE", help="Learn this model's output in place of the clean voices."
)
@click.option("--steps", type=COUNT, help="Budget in steps. Default: the preset's.")
@click.option("--minutes", type=POSITIVE, help="Budget in time spent on steps.")
@click.option("--batch-size", type=COUNT, help="Examples per step, over all processes.")
@click.option("--learning-rate", type=POSITIVE, help="Peak learning rate.")
@click.option(
    "--ema-decay", type=click.FloatRange(0, 1, max_open=True), help="Average the weights; 0: do not."
)
@click.option("--random-times", is_flag=True, default=None, help="Space a paper recipe's times at random.")
@click.option("--seed", type=int, help="Seed of the weights and the examples. Default: 0.")
@click.option("--device", type=click.Choice(["auto", "cpu", "cuda"]), default="auto", show_default=True)
@click.option("--micro-batch", type=COUNT, help="Examples per pass through the network, to save memory.")
@click.option("--memory-hours", type=POSITIVE, default=12.0, show_default=True, help="Audio held at a time.")
@click.option("--compile/--no-compile", "compiled", default=None, help="Use torch.compile. Default: on CUDA.")
@click.option("--checkpoint-seconds", type=click.FloatRange(min=0), default=120.0, show_default=True)
def train(
    output: Path,
    speech: tuple[tuple[Path, float | None], ...],
    noise: tuple[tuple[Path, float | None], ...],
    noisy: Path | None,
    paired: Path | None,
    validation: Path | None,
    weight: tuple[tuple[str, float], ...],
    preset: str | None,
    channels: tuple[int, ...] | None,
    init: str | None,
    device: str,
    micro_batch: int | None,
    memory_hours: float,
    compiled: bool | None,
    checkpoint_seconds: float,
    **recipe: Any,
) -> None:
    """Train a model, or fine-tune one on your own recordings.

    \b
    diffbuf train --speech voice/ --noise office/ --init base -o run
    diffbuf export run/last.safetensors -o mine.onnx

    For several GPUs: torchrun --nproc-per-node 4 -m diffbuf.cli train ...
    """
    from diffbuf.files.pairing import paired_folders

    if paired and not (speech or noise or noisy):
        clean, noisy = paired_folders(paired)
        speech, paired = ((clean, None),), None
    if paired or not speech or bool(noise) == bool(noisy):
        raise click.UsageError("Give --speech and --noise, or --clean and --noisy, or --paired.")
    if (init and preset not in (None, "live")) or (channels and (init or preset == "live")):
        raise click.UsageError(
            "--init brings its own network, so it does not go with --channels or any --preset but live."
        )

    from diffbuf.training.data import DataSettings, Folder
    from diffbuf.training.loop import Machine, Run
    from diffbuf.training.presets import Plan

    changes = {name: value for name, value in recipe.items() if value is not None}
    if "minutes" in changes:
        changes.setdefault("steps", None)
    if preset == "live":
        plan = Plan.shortening(init or "base", **changes)
    elif init:
        plan = Plan.fine_tuning(init, **changes)
    else:
        plan = Plan.from_preset(preset or "small", channels, **changes)
    voices, noises = ([Folder(*folder) for folder in folders] for folders in (speech, noise))
    data = DataSettings(voices, noises, noisy, validation, dict(weight), memory_hours)
    run = Run(plan, data, output, Machine(device, micro_batch, compiled, checkpoint_seconds))
    run.train()
    if run.is_main:
        click.echo(
            f"Done after {run.progress.step} steps. Next: diffbuf export {run.folder.last} -o model.onnx"
        )
