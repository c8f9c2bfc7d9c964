"""Finding and pairing the recordings that training and evaluation work on."""

import warnings
from collections import defaultdict
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from diffbuf.files.excerpts import duration, own_sample_rate, read_mono
from diffbuf.files.finding import fitting_suffix, list_folder
from diffbuf.files.formats import FORMATS
from diffbuf.runtime.dsp.arrays import Floats

__all__ = [
    "Pair",
    "duration",
    "find_pairs",
    "find_recordings",
    "fit_length",
    "original_name",
    "own_sample_rate",
    "paired_folders",
    "read_mono",
]

_NAMED_OF_A_KIND = 10


@dataclass(frozen=True)
class Pair:
    name: str
    clean: Path
    noisy: Path


def find_recordings(folder: Path) -> dict[str, Path]:
    """The recordings at any depth under ``folder``, by their relative path without its suffix."""

    def files(parent: Path) -> Iterator[Path]:
        for path in list_folder(parent, folder):
            yield from files(path) if path.is_dir() else [path]

    def is_plain_audio(path: Path) -> bool:
        return path.suffix.lower() in FORMATS and not FORMATS[path.suffix.lower()].holds_tracks

    versions: dict[str, list[Path]] = defaultdict(list)
    others: list[Path] = []
    for path in files(folder):
        name = path.relative_to(folder).with_suffix("").as_posix()
        (versions[name] if fitting_suffix(path) else others).append(path)
    found = {}
    for name, paths in versions.items():
        # A video often lies beside the sound that was taken from it.
        found[name], *twins = list(filter(is_plain_audio, paths)) or paths
        if twins:
            raise ValueError(f"{found[name]} and {twins[0]} differ only in their format. Keep one of them.")
        others += [path for path in paths if path != found[name]]
    if not found:
        raise ValueError(f"There are no recordings in {folder}.")
    _name_left_out(others, "that are not recordings, or repeat one")
    return found


def _name_left_out(paths: Collection[Path], reason: str) -> None:
    """Warn of them by extension, so that a corpus's transcripts do not bury a broken recording."""
    kinds: dict[str, list[Path]] = defaultdict(list)
    for path in sorted(paths):
        kinds[path.suffix.lower()].append(path)
    for kind in kinds.values():
        names = ", ".join(map(str, kind[:_NAMED_OF_A_KIND]))
        more = f" and {len(kind) - _NAMED_OF_A_KIND} more like them" if kind[_NAMED_OF_A_KIND:] else ""
        warnings.warn(f"Left out files {reason}: {names}{more}.", stacklevel=3)


def original_name(name: str, originals: Collection[str]) -> str | None:
    """Which original a file was made from. Data sets and tools append to names: ``00012_-3.5dB``."""
    while name and name not in originals:
        name = name.rpartition("_")[0]
    return name or None


def paired_folders(folder: Path) -> tuple[Path, Path]:
    """The ``clean*`` and ``noisy*`` folders inside ``folder``."""
    clean, noisy = ([p for p in folder.glob(f"{kind}*") if p.is_dir()] for kind in ("clean", "noisy"))
    if len(clean) != 1 or len(noisy) != 1:
        raise ValueError(
            f"{folder} must hold one clean* and one noisy* folder, but has {len(clean)} and {len(noisy)}. "
            "Name the two folders instead."
        )
    return clean[0], noisy[0]


def find_pairs(clean_folder: Path, noisy_folder: Path) -> list[Pair]:
    """Every noisy recording with its clean original."""
    originals, pairs = find_recordings(clean_folder), []
    for name, noisy in find_recordings(noisy_folder).items():
        if (original := original_name(name, originals)) is None:
            raise ValueError(f"{noisy} has no counterpart in {clean_folder}.")
        pair = Pair(name, originals[original], noisy)
        if abs(duration(pair.clean) - duration(noisy)) > 0.01:
            raise ValueError(f"{pair.clean} and {noisy} differ in length, so they are not an aligned pair.")
        pairs.append(pair)
    _name_left_out(set(originals.values()) - {pair.clean for pair in pairs}, "that have no noisy version")
    return pairs


def fit_length(audio: Floats, length: int) -> Floats:
    """Cut ``audio``, or fill it up with silence."""
    return np.pad(audio[:length], (0, max(0, length - len(audio))))
