"""Measure the bundled models' quality, and draw the model card's plot.

    python benchmarks/quality.py measure EVAL CORPUS
    python benchmarks/quality.py plot

EVAL holds the paired sets voicebank/, impulsive/ and fullband/, and CORPUS the training audio,
speech/ and noise/. DeepFilterNet3 is installed as deepfilternet.py says.
Rows go to results/quality.csv one by one. Those already there are kept: delete the file to start anew.
"""

import csv
import tempfile
from pathlib import Path

import click
import quality_sets
from matplotlib.figure import Figure

from diffbuf.evaluation import report, systems
from diffbuf.evaluation.summary import summarise
from diffbuf.files.pairing import find_pairs, paired_folders
from diffbuf.runtime import Enhancer

RESULTS = Path(__file__).parent / "results" / "quality.csv"
PICTURE = Path(__file__).parent.parent / "docs" / "images" / "quality.png"
PUBLIC_SETS = {"voicebank": "VoiceBank-DEMAND", "impulsive": "Impulsive noise"}

# A setting is a model, its frames per step and its look-ahead, and at times one more argument of Enhancer.
NOISY, PEER, DEFAULT, FILES = ("noisy",), ("DeepFilterNet3",), ("base", 4, 2), ("base", 16, 0)
LATENCIES = [DEFAULT, FILES, ("base", 2, 1), ("small", 4, 2), ("small", 16, 0)]
LATENCIES += [("live", m, d) for m, d in ((2, 1), (2, 0), (1, 0))]
EXACT = [(*setting, "precision", "fp32") for setting in (FILES, ("small", 4, 2), ("live", 2, 1))]
VARIANTS = [(*DEFAULT, "noise_scale", 1), *((*FILES, "max_attenuation_db", limit) for limit in (None, 20))]
BY_KIND = [f"{kind}@{snr}" for kind in quality_sets.KINDS for snr in quality_sets.SNRS_DB] + ["reverberant"]
PLAN = [
    *((name, setting) for setting in (NOISY, PEER, *LATENCIES, *EXACT, *VARIANTS) for name in PUBLIC_SETS),
    *(("fullband", setting) for setting in (NOISY, PEER, FILES, DEFAULT, ("small", 4, 2), ("live", 2, 0))),
    *(("clean", setting) for setting in (NOISY, FILES, ("small", 16, 0), VARIANTS[-1])),
    *((name, setting) for name in BY_KIND for setting in (NOISY, FILES)),
]


def system_for(setting):
    if setting == NOISY:
        return systems.UNPROCESSED
    if setting == PEER:
        import deepfilternet

        return systems.System(
            PEER[0], lambda inputs: [deepfilternet.enhance(*noisy[1:]) for noisy in inputs], 40
        )
    model, m, d, *other = setting
    return systems.model_system(Enhancer(model, "cpu", m, d, threads=1, **dict([other] if other else [])))


def saved_rows():
    if not RESULTS.exists():
        return []
    with RESULTS.open(newline="") as file:
        return [{key: number_or_text(cell) for key, cell in row.items()} for row in csv.DictReader(file)]


def number_or_text(cell):
    try:
        return float(cell) if "." in cell else int(cell)
    except ValueError:
        return cell


@click.group(help=__doc__)
def main():
    pass


@main.command()
@click.argument("eval_folder", type=click.Path(exists=True, path_type=Path))
@click.argument("corpus", type=click.Path(exists=True, path_type=Path))
def measure(eval_folder, corpus):
    public = {name: find_pairs(*paired_folders(eval_folder / name)) for name in (*PUBLIC_SETS, "fullband")}
    rows = saved_rows()
    for name, setting in PLAN:
        key = {"set": name, "setting": " ".join(map(str, setting))}
        if any(key.items() <= row.items() for row in rows):
            continue
        system = system_for(setting)
        with tempfile.TemporaryDirectory() as folder:
            pairs = public.get(name) or quality_sets.build(name, public["voicebank"], corpus, Path(folder))
            scores = list(systems.score_systems(pairs, [system]))
        (summary,) = summarise(scores, [system])
        rows.append(key | report.summary_row(summary))
        report.write_csv(RESULTS, rows)
        click.echo(f"{name}, {key['setting']}: {report.format_table([summary]).splitlines()[1]}")


@main.command()
def plot():
    figure = Figure(figsize=(10, 4), layout="constrained")
    for axes, (name, title) in zip(figure.subplots(1, 2), PUBLIC_SETS.items(), strict=True):
        rows = [row for row in saved_rows() if row["set"] == name and len(row["setting"].split()) <= 3]
        for model, style in (("base", "o-"), ("small", "o-"), ("live", "o-"), (PEER[0], "kD")):
            points = sorted(
                (row["latency_ms"], row["pesq"]) for row in rows if row["setting"].startswith(model)
            )
            axes.plot(*zip(*points, strict=True), style, label=model)
        axes.set(title=title, xlabel="Algorithmic latency (ms)", ylabel="PESQ")
        axes.grid(alpha=0.3)
    axes.legend(loc="lower right")
    figure.savefig(PICTURE, dpi=100)


if __name__ == "__main__":
    main()
