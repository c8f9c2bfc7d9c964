"""``diffbuf evaluate``: score a model, and other tools' output, on paired recordings."""

from pathlib import Path
from typing import Any

import click

from diffbuf.cli.options import enhancer_options

FOLDER = click.Path(exists=True, file_okay=False, path_type=Path)
REPORTS = ("files.csv", "summary.csv", "plot.png")


def whole_numbers(text: str) -> list[int]:
    return sorted({int(part) for part in text.split(",")})


@click.command()
@click.argument("folder", type=FOLDER)
@click.argument("noisy", type=FOLDER, required=False)
@click.option(
    "-o",
    "--output",
    type=click.Path(file_okay=False, path_type=Path),
    help=f"Folder for {', '.join(REPORTS)}.",
)
@click.option("--overwrite", is_flag=True, help="Replace an earlier report in that folder.")
@click.option("--sweep", type=whole_numbers, metavar="D,D,...", help="Score each of these look-aheads.")
@click.option(
    "--compare", type=FOLDER, multiple=True, help="Also score this folder of another tool's output."
)
@click.option("--no-model", is_flag=True, help="Score only the noisy files and the --compare folders.")
@click.option("--no-mos", is_flag=True, help="Leave out DistillMOS, which is slow and needs PyTorch.")
@enhancer_options
def evaluate(
    folder: Path,
    noisy: Path | None,
    output: Path | None,
    overwrite: bool,
    sweep: list[int] | None,
    compare: tuple[Path, ...],
    no_model: bool,
    no_mos: bool,
    settings: dict[str, Any],
) -> None:
    """Score a model on paired clean and noisy recordings.

    FOLDER holds clean/ and noisy/. If NOISY is given, FOLDER holds the clean files themselves.
    The measures are PESQ, ESTOI, SI-SDR, SI-SIR, SI-SAR and DistillMOS, all at 16 kHz.
    """
    from tqdm import tqdm

    from diffbuf.evaluation import report
    from diffbuf.evaluation import systems as scoring
    from diffbuf.files.pairing import find_pairs, paired_folders
    from diffbuf.runtime import Enhancer

    if sweep and (no_model or settings.keys() & {"lookahead_frames", "latency_ms"}):
        raise click.UsageError("--sweep does not go with --lookahead-frames, --latency-ms or --no-model.")
    if output and not overwrite and any((output / name).exists() for name in REPORTS):
        raise FileExistsError(f"{output} already holds a report. Pass --overwrite to replace it.")
    pairs = find_pairs(*((folder, noisy) if noisy else paired_folders(folder)))
    systems = [scoring.UNPROCESSED]
    if not no_model:
        # The longest look-ahead settles the frames per step, which then hold for the whole sweep.
        enhancer = Enhancer(**(settings | {"lookahead_frames": sweep[-1]} if sweep else settings))
        click.echo(enhancer.describe(), err=True)
        systems += [scoring.model_system(enhancer, d) for d in sweep or [enhancer.lookahead_frames]]
    systems += [scoring.folder_system(other, pairs) for other in dict.fromkeys(compare)]
    if output:
        output.mkdir(parents=True, exist_ok=True)

    running = scoring.score_systems(pairs, systems, mos=not no_mos)
    scores = list(tqdm(running, total=len(pairs) * len(systems), unit="file", leave=False, disable=None))
    summaries = scoring.summarise(scores, systems)
    click.echo(report.format_table(summaries))
    click.echo(f"Means over {len(pairs)} files, ± the 95% confidence interval.")
    if output:
        files_csv, summary_csv, plot = (output / name for name in REPORTS)
        report.write_csv(files_csv, map(report.file_row, scores))
        report.write_csv(summary_csv, map(report.summary_row, summaries))
        report.write_plot(plot, summaries)
