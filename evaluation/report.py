"""Scores as a text table, as CSV and as a picture."""

import csv
import math
from collections.abc import Iterable, Sequence
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from diffbuf.evaluation.measures import LABELS, RATIO_LIMIT_DB
from diffbuf.evaluation.summary import Estimate, Summary
from diffbuf.evaluation.systems import FileScores
from diffbuf.runtime.atomic import atomic_path

Row = dict[str, str | float | None]

DECIMALS = {"pesq": 2, "estoi": 3, "distillmos": 2}


def format_table(summaries: Sequence[Summary], differences: bool = False) -> str:
    """The rows as aligned text. Differences get a sign, and one more decimal."""
    rows = [["System", "Latency", *(LABELS[key] for key in summaries[0].values)]]
    for summary in summaries:
        latency = "" if summary.system.latency_ms is None else f"{summary.system.latency_ms:.0f} ms"
        cells = [
            _format(value, DECIMALS.get(key, 1) + differences, "+" * differences)
            for key, value in summary.values.items()
        ]
        rows.append([summary.system.name, latency, *cells])
    rows = [row[:1] + row[2:] for row in rows] if differences else rows
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def _format(value: Estimate, decimals: int, sign: str) -> str:
    if math.isnan(value.mean) or value.mean >= RATIO_LIMIT_DB:
        return "-"
    return f"{value.mean:{sign}.{decimals}f}" + (
        "" if math.isnan(value.margin) else f" ±{value.margin:.{decimals}f}"
    )


def file_row(scores: FileScores) -> Row:
    return {"system": scores.system, "file": scores.file, **scores.values}


def summary_row(summary: Summary) -> Row:
    row: Row = {
        "system": summary.system.name,
        "latency_ms": summary.system.latency_ms,
        "files": summary.files,
    }
    for key, value in summary.values.items():
        row |= {key: value.mean, f"{key}_ci95": value.margin}
    return row


def write_csv(path: Path, rows: Iterable[Row]) -> None:
    cells = [{key: _cell(value) for key, value in row.items()} for row in rows]
    with atomic_path(path) as scratch, scratch.open("w", newline="", encoding="utf-8") as file:
        writer = csv.DictWriter(file, list({key: None for row in cells for key in row}), lineterminator="\n")
        writer.writeheader()
        writer.writerows(cells)


def _cell(value: str | float | None) -> str | float | None:
    if isinstance(value, str):  # a spreadsheet would run a name such as "=1+1" as a formula
        return f"'{value}" if value.startswith(("=", "+", "-", "@", "\t", "\r")) else value
    return None if value is None or math.isnan(value) else round(value, 4)


def write_plot(path: Path, summaries: Sequence[Summary]) -> None:
    """One panel per measure: against latency after a sweep, otherwise system by system."""
    figure = Figure(figsize=(12, 7), layout="constrained")
    sweep = any(len(rows) > 1 for rows in _by_model(summaries).values())
    panels = len(summaries[0].values)
    for index, key in enumerate(summaries[0].values, 1):
        axes = figure.add_subplot(min(2, panels), math.ceil(panels / 2), index, title=LABELS[key])
        names = (_draw_sweep if sweep else _draw_systems)(axes, summaries, key)
        axes.grid(alpha=0.3)
    legend = figure.legend(
        [drawn[0] for drawn in figure.axes[0].containers], names, loc="outside lower center", ncols=3
    )
    for text in legend.get_texts():
        text.set_parse_math(False)
    figure.suptitle(f"Means over {summaries[0].files} files, with 95% confidence intervals")
    with atomic_path(path) as scratch:
        figure.savefig(scratch, format="png", dpi=110)


def _shown(summary: Summary, key: str) -> float:
    mean = summary.values[key].mean
    return mean if mean < RATIO_LIMIT_DB else math.nan


def _draw_systems(axes: Axes, summaries: Sequence[Summary], key: str) -> list[str]:
    for place, s in enumerate(summaries):
        axes.errorbar(place, _shown(s, key), s.values[key].margin, fmt="o")
    axes.set(xticks=[], xlim=(-0.5, len(summaries) - 0.5))
    return [s.system.name for s in summaries]


def _by_model(summaries: Sequence[Summary]) -> dict[str, list[Summary]]:
    """The models' rows, by their name without the look-ahead."""
    models: dict[str, list[Summary]] = {}
    for summary in summaries:
        if summary.system.latency_ms is not None:
            models.setdefault(summary.system.name.rpartition(" d=")[0], []).append(summary)
    return models


def _draw_sweep(axes: Axes, summaries: Sequence[Summary], key: str) -> list[str]:
    models, others = _by_model(summaries), [s for s in summaries if s.system.latency_ms is None]
    for rows in models.values():
        latencies = [s.system.latency_ms or 0 for s in rows]
        axes.errorbar(
            latencies, [_shown(s, key) for s in rows], [s.values[key].margin for s in rows], fmt="o-"
        )
    for s in others:
        axes.errorbar(latencies, [_shown(s, key)] * len(latencies), fmt="--")
    axes.set_xlabel("Algorithmic latency (ms)")
    return [*models, *(s.system.name for s in others)]
