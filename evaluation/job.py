"""The whole evaluation: from folders and systems to tables and a report."""

from collections.abc import Sequence
from pathlib import Path

from tqdm import tqdm

from diffbuf.evaluation import report
from diffbuf.evaluation.summary import compare, summarise
from diffbuf.evaluation.systems import UNPROCESSED, System, score_systems
from diffbuf.files.pairing import Pair, find_pairs, find_recordings, paired_folders

REPORTS = ("files.csv", "summary.csv", "differences.csv", "plot.png")


def find_set(folder: Path, noisy: Path | None) -> tuple[list[Pair], bool]:
    """The recordings to score, and whether they have clean references. If not, each pairs with itself."""
    if noisy:
        return find_pairs(folder, noisy), True
    if any(path.is_dir() for kind in ("clean*", "noisy*") for path in folder.glob(kind)):
        return find_pairs(*paired_folders(folder)), True
    return [Pair(name, path, path) for name, path in find_recordings(folder).items()], False


def prepare_report(output: Path, overwrite: bool) -> None:
    """Make the report's folder, unless that would lose an earlier report."""
    if not overwrite and any((output / name).exists() for name in REPORTS):
        raise FileExistsError(f"{output} already holds a report. Pass --overwrite to replace it.")
    output.mkdir(parents=True, exist_ok=True)


def evaluate(
    pairs: Sequence[Pair], reference: bool, systems: Sequence[System], mos: bool, output: Path | None
) -> str:
    """Score the input and ``systems``, write the report to ``output``, and return its tables."""
    if not (reference or mos):
        raise ValueError("Without clean references, DistillMOS is the only measure. Leave out --no-mos.")
    baseline, systems = systems[0] if len(systems) > 1 else UNPROCESSED, [UNPROCESSED, *systems]
    running = score_systems(pairs, systems, mos, reference)
    scores = list(tqdm(running, total=len(pairs) * len(systems), unit="file", leave=False, disable=None))
    summaries, differences = summarise(scores, systems), compare(scores, systems, baseline)
    text = f"{report.format_table(summaries)}\nMeans over {len(pairs)} files, ± the 95% confidence interval."
    if differences:
        text += f"\n\n{report.format_table(differences, differences=True)}\n"
        text += f"Differences from {baseline.name}, file by file. One within its interval may be chance."
    if output:
        files_csv, summary_csv, differences_csv, plot = (output / name for name in REPORTS)
        report.write_csv(files_csv, map(report.file_row, scores))
        report.write_csv(summary_csv, map(report.summary_row, summaries))
        report.write_csv(
            differences_csv, (report.summary_row(row) | {"baseline": baseline.name} for row in differences)
        )
        report.write_plot(plot, summaries)
    return text
