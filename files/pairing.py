"""Finding, pairing and reading the recordings that training and evaluation work on."""

import glob
import mimetypes
import warnings
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import soundfile
from scipy.signal import resample_poly

from diffbuf.runtime.dsp.arrays import Floats

SUFFIXES = {".wav", ".flac", ".aif", ".aiff", ".ogg", ".opus", ".mp3"}


@dataclass(frozen=True)
class Pair:
    name: str
    clean: Path
    noisy: Path


def find_recordings(folder: Path) -> dict[str, Path]:
    """The recordings at any depth under ``folder``, by their relative path without its suffix."""
    found: dict[str, Path] = {}
    unread = []
    # Unlike Path.glob, this follows linked folders and passes over names that start with a dot.
    for relative in sorted(map(Path, glob.glob("**/*.*", root_dir=folder, recursive=True))):  # noqa: PTH207
        path = folder / relative
        if path.suffix.lower() in SUFFIXES:
            name = relative.with_suffix("").as_posix()
            if found.setdefault(name, path) != path:
                raise ValueError(f"{found[name]} and {path} differ only in their format. Keep one of them.")
        elif (mimetypes.guess_type(path)[0] or "").startswith("audio/"):
            unread.append(path)
    if unread:
        raise ValueError(
            f"Cannot read the format of {unread[0]}. Convert it to WAV or FLAC, or move it away."
        )
    if not found:
        raise ValueError(f"There are no recordings ({', '.join(sorted(SUFFIXES))}) in {folder}.")
    return found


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
    if unused := sorted(set(originals.values()) - {pair.clean for pair in pairs}):
        warnings.warn(
            f"Left out {len(unused)} clean files with no noisy one, such as {unused[0]}.", stacklevel=2
        )
    return pairs


def duration(path: Path) -> float:
    """The length in seconds."""
    with soundfile.SoundFile(path) as file:
        if not file.frames:
            raise ValueError(f"{path} holds no audio.")
        return float(file.frames / file.samplerate)


def read_mono(path: Path, sample_rate: int, start_s: float = 0, seconds: float | None = None) -> Floats:
    """A recording or a stretch of it, with its channels averaged, at ``sample_rate``."""
    with soundfile.SoundFile(path) as file:
        rate = file.samplerate
        try:
            file.seek(round(start_s * rate))
            audio = file.read(-1 if seconds is None else round(seconds * rate), "float32", always_2d=True)
        except soundfile.LibsndfileError as error:
            raise ValueError(f"{path} is damaged: {error}") from error
    if not np.isfinite(audio).all():
        raise ValueError(f"{path} holds samples that are NaN or infinite.")
    return np.asarray(resample_poly(audio.mean(1), sample_rate, rate, window=("kaiser", 8.0)), np.float32)


def fit_length(audio: Floats, length: int) -> Floats:
    """Cut ``audio``, or fill it up with silence."""
    return np.pad(audio[:length], (0, max(0, length - len(audio))))
