"""Measure the bundled models' quality, and draw the model card's plot.

    python benchmarks/quality.py measure EVAL CORPUS
    python benchmarks/quality.py plot

EVAL holds the paired sets voicebank/ and impulsive/, and CORPUS the training audio, speech/ and noise/.
Rows go to results/quality.csv one by one. Those already there are kept: delete the file to start anew.
"""

import csv
import tempfile
from pathlib import Path

import click
import quality_sets
from matplotlib.figure import Figure

from diffbuf.evaluation import report, systems
from diffbuf.files.pairing import find_pairs, paired_folders
from diffbuf.runtime import Enhancer

RESULTS = Path(__file__).parent / "results" / "quality.csv"
PICTURE = Path(__file__).parent.parent / "docs" / "images" / "quality.png"
GFLOP_PER_CALL = {"small": 0.49, "base": 1.92}
FRAMES_PER_SECOND = 62.5
PUBLIC_SETS = {"voicebank": "VoiceBank-DEMAND", "impulsive": "Impulsive noise"}
DEEPFILTERNET3 = {"latency_ms": 40, "voicebank": 2.69, "impulsive": 2.04}  # see the model card

# A setting is (model, frames per step, look-ahead, noise scale), and at times an attenuation limit in dB.
NOISY, DEFAULT = None, ("base", 4, 2, 0)
SAMPLERS = [DEFAULT, NOISY, ("base", 16, 0, 0), ("base", 4, 2, 1)]
SMALL = [("small", 4, 2, 0), ("small", 4, 2, 1), ("small", 16, 0, 0), ("small", 1, 0, 0), ("small", 1, 9, 0)]
LATENCIES = [(model, m, d, 0) for model in GFLOP_PER_CALL for m, d in ((8, 4), (2, 1))] + [("base", 1, 0, 0)]
BY_KIND = [f"{kind}@{snr}" for kind in quality_sets.KINDS for snr in quality_sets.SNRS_DB] + ["reverberant"]
PLAN = [
    *((name, setting) for setting in SAMPLERS + SMALL for name in PUBLIC_SETS),
    *(("clean", setting) for setting in (DEFAULT, NOISY, ("base", 16, 0, 0), ("small", 4, 2, 0))),
    *(("matched", setting) for setting in SAMPLERS),
    *((name, (*DEFAULT, 20)) for name in (*PUBLIC_SETS, "clean")),
    *((name, setting) for name in BY_KIND for setting in (NOISY, DEFAULT)),
    *((name, setting) for setting in LATENCIES for name in PUBLIC_SETS),
]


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
    public = {name: find_pairs(*paired_folders(eval_folder / name)) for name in PUBLIC_SETS}
    rows = saved_rows()
    for name, setting in PLAN:
        model, m, d, noise_scale, limit_db = (*(setting or ("noisy", "", "", "")), None)[:5]
        label = f"{model} within {limit_db} dB" if limit_db else model
        key = {"set": name, "system": label, "m": m, "d": d, "noise_scale": noise_scale}
        if any(key.items() <= row.items() for row in rows):
            continue
        system = systems.UNPROCESSED
        if setting:
            enhancer = Enhancer(model, "cpu", m, d, noise_scale, threads=1, max_attenuation_db=limit_db)
            system = systems.model_system(enhancer)
        with tempfile.TemporaryDirectory() as folder:
            pairs = public.get(name) or quality_sets.build(name, public["voicebank"], corpus, Path(folder))
            scores = list(systems.score_systems(pairs, [system]))
        (summary,) = systems.summarise(scores, [system])
        rows.append(key | report.summary_row(summary) | key)
        report.write_csv(RESULTS, rows)
        click.echo(f"{name}, noise scale {noise_scale}: {report.format_table([summary]).splitlines()[1]}")


@main.command()
def plot():
    figure = Figure(figsize=(10, 7), layout="constrained")
    grid = figure.subplots(2, 2, sharex="col", sharey="row")
    for (by_latency, by_cost), (name, title) in zip(grid, PUBLIC_SETS.items(), strict=True):
        for model, colour in (("base", "C0"), ("small", "C1")):
            key = {"set": name, "system": model, "noise_scale": 0}
            rows = sorted(
                (r for r in saved_rows() if key.items() <= r.items()), key=lambda r: r["latency_ms"]
            )
            pesq = [row["pesq"] for row in rows]
            costs = [GFLOP_PER_CALL[model] * FRAMES_PER_SECOND / row["m"] for row in rows]
            by_latency.plot([row["latency_ms"] for row in rows], pesq, "o-", color=colour, label=model)
            by_cost.plot(costs, pesq, "o", color=colour)
            for row, cost in zip(rows, costs, strict=True):
                place = {"xytext": (0, 6), "textcoords": "offset points", "ha": "center", "fontsize": 8}
                by_latency.annotate(f"{row['m']}, {row['d']}", (row["latency_ms"], row["pesq"]), **place)
                by_cost.annotate(f"{row['latency_ms']:.0f} ms", (cost, row["pesq"]), **place)
        by_latency.plot(DEEPFILTERNET3["latency_ms"], DEEPFILTERNET3[name], "kD", label="DeepFilterNet3")
        by_latency.set_ylabel(f"PESQ, {title}")
        for axes in (by_latency, by_cost):
            axes.grid(alpha=0.3)
            axes.margins(0.08, 0.12)
    grid[0, 0].legend(loc="lower right")
    grid[1, 0].set_xlabel("Algorithmic latency (ms); labels give m, d")
    grid[1, 1].set(xlabel="GFLOP per second of audio", xscale="log")
    grid[1, 1].set_xticks([2, 5, 10, 20, 50, 100], ["2", "5", "10", "20", "50", "100"])
    figure.savefig(PICTURE, dpi=100)


if __name__ == "__main__":
    main()
