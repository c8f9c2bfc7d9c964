"""``diffbuf evaluate``: score models, and other tools' output, on recordings."""

from pathlib import Path
from typing import Any

import click

from diffbuf.cli.options import options_except

FOLDER = click.Path(exists=True, file_okay=False, path_type=Path)


def whole_numbers(text: str) -> list[int]:
    return sorted({int(part) for part in text.split(",")})


@click.command()
@click.argument("folder", type=FOLDER)
@click.argument("noisy", type=FOLDER, required=False)
@click.option(
    "-o",
    "--output",
    type=click.Path(file_okay=False, path_type=Path),
    help="Folder for the scores as CSV files, and a plot.",
)
@click.option("--overwrite", is_flag=True, help="Replace an earlier report in that folder.")
@click.option("--sweep", type=whole_numbers, metavar="D,D,...", help="Score each of these look-aheads.")
@click.option(
    "--compare", type=FOLDER, multiple=True, help="Also score this folder of another tool's output."
)
@click.option("--no-model", is_flag=True, help="Score only the noisy files and the --compare folders.")
@click.option("--no-mos", is_flag=True, help="Leave out DistillMOS, which is slow and needs PyTorch.")
@click.option(
    "--model", "models", multiple=True, metavar="NAME|FILE", help="A bundled or exported model. Repeatable."
)
@options_except("model")
def evaluate(
    folder: Path,
    noisy: Path | None,
    output: Path | None,
    overwrite: bool,
    sweep: list[int] | None,
    compare: tuple[Path, ...],
    no_model: bool,
    no_mos: bool,
    models: tuple[str, ...],
    settings: dict[str, Any],
) -> None:
    """Score models on noisy recordings, and compare them.

    FOLDER holds clean/ and noisy/. If NOISY is given, FOLDER holds the clean files themselves. The measures
    are PESQ, ESTOI, SI-SDR, SI-SIR, SI-SAR, DistillMOS and the SNR above 8.5 kHz. A FOLDER of noisy
    recordings alone is scored with DistillMOS.
    """
    from diffbuf.evaluation import job
    from diffbuf.evaluation.systems import folder_system, model_systems

    if sweep and (no_model or settings.keys() & {"lookahead_frames", "latency_ms"}):
        raise click.UsageError("--sweep does not go with --lookahead-frames, --latency-ms or --no-model.")
    if no_model and models:
        raise click.UsageError("--no-model does not go with --model.")
    pairs, reference = job.find_set(folder, noisy)
    if output:
        job.prepare_report(output, overwrite)
    systems = [] if no_model else model_systems(models, settings, sweep or ())
    for system in systems:
        click.echo(system.description, err=True)
    systems += [folder_system(other, pairs) for other in dict.fromkeys(compare)]
    click.echo(job.evaluate(pairs, reference, systems, not no_mos, output))
