"""Means over files and differences between systems, with their confidence intervals."""

import math
import statistics
import warnings
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from scipy.stats import t as student_t

from diffbuf.evaluation.measures import RATIO_LIMIT_DB
from diffbuf.evaluation.systems import FileScores, System


@dataclass(frozen=True)
class Estimate:
    """A mean over files, and the half-width of its 95% confidence interval."""

    mean: float
    margin: float

    @classmethod
    def of(cls, values: Iterable[float]) -> "Estimate":
        defined = [value for value in values if not math.isnan(value)]
        if len(defined) < 2:
            return cls(defined[0] if defined else math.nan, math.nan)
        error = statistics.stdev(defined) / math.sqrt(len(defined))
        return cls(statistics.fmean(defined), float(student_t.ppf(0.975, len(defined) - 1)) * error)


@dataclass(frozen=True)
class Summary:
    """One row of a report."""

    system: System
    files: int
    values: dict[str, Estimate]


def summarise(scores: Sequence[FileScores], systems: Sequence[System]) -> list[Summary]:
    """Each system's means over the files."""
    if undefined := sorted({row.file for row in scores if any(map(math.isnan, row.values.values()))}):
        warnings.warn(
            f"{len(undefined)} clean files, such as {undefined[0]}, hold too little speech for some measures "
            "and are left out of those means.",
            stacklevel=2,
        )
    return [_summary(system, _rows(scores, system)) for system in systems]


def compare(scores: Sequence[FileScores], systems: Sequence[System], baseline: System) -> list[Summary]:
    """Each other system's mean difference from ``baseline``, taken file by file.

    Files differ far more than systems do, so these intervals are much narrower than those of the means.
    """

    def differences(row: dict[str, float], base: dict[str, float]) -> dict[str, float]:
        return {k: row[k] - base[k] if max(row[k], base[k]) < RATIO_LIMIT_DB else math.nan for k in row}

    base_rows = _rows(scores, baseline)
    return [
        _summary(replace(system, latency_ms=None), list(map(differences, _rows(scores, system), base_rows)))
        for system in systems
        if system is not baseline
    ]


def _rows(scores: Sequence[FileScores], system: System) -> list[dict[str, float]]:
    return [row.values for row in scores if row.system == system.name]


def _summary(system: System, rows: list[dict[str, float]]) -> Summary:
    keys = {key: None for row in rows for key in row}  # files at low rates have no top band
    return Summary(
        system, len(rows), {key: Estimate.of(row.get(key, math.nan) for row in rows) for key in keys}
    )
