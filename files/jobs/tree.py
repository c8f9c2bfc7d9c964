"""Where the output of each of many inputs goes."""

import os
import unicodedata
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from diffbuf.files.containers import is_pipe
from diffbuf.files.finding import fitting_suffix, list_folder
from diffbuf.files.formats import FORMATS, format_of
from diffbuf.runtime.atomic import naming_errors, scratch_file


@dataclass(frozen=True)
class Entry:
    source: Path
    target: Path | None
    """None if the entry is not a recording, or has a problem."""
    problem: str | None = None


def target_of(source: Path, output: str, suffix: str | None) -> Path:
    """The output of a lone file. A name without an extension is a folder, as a pattern may match one file."""
    target = Path(output)
    is_folder = target.is_dir() or not target.suffix or output.endswith(("/", os.sep))
    if is_folder and not is_pipe(target) and not is_pipe(source):
        with naming_errors(target):
            target.mkdir(parents=True, exist_ok=True)
        return target / _renamed(source, suffix or fitting_suffix(source) or ".wav")
    if suffix and format_of(target) != FORMATS[suffix]:
        raise ValueError(f"{target} is not of the format {suffix[1:]}. Leave out --format, or name a folder.")
    return target


def _renamed(path: Path, suffix: str) -> str:
    return path.name if path.suffix.lower() == suffix.lower() else path.stem + suffix


def check_folders(sources: Sequence[Path], target: Path) -> None:
    """Raise if ``target`` cannot be a folder, or if mirroring one in it would mix outputs and inputs."""
    if target.exists() and not target.is_dir():
        raise NotADirectoryError(f"The output of many files must be a folder, but {target} is a file.")
    if sources[1:] and target.suffix.lower() in FORMATS and not target.exists():
        raise ValueError(
            f"Several inputs need a folder as the output, not {target}. --format sets their format."
        )
    inside, outside = sources[0].resolve(), target.resolve()
    if (
        len(sources) == 1
        and inside.is_relative_to(outside)
        and (inside / inside.relative_to(outside)).exists()
    ):
        raise ValueError(f"Writing to {target} would put outputs among the inputs. Choose another folder.")


def walk(sources: Sequence[Path], target: Path, suffix: str | None) -> Iterator[Entry]:
    """Every visible file in ``sources``, in order, through links, and never into ``target``.

    A lone folder is mirrored in ``target``, and each of several inputs under its own name there. An output
    has the extension ``suffix``, or else its input's where that can be written.
    """
    homes, output = {source.resolve() for source in sources}, target.resolve()
    fold = _fold if _ignores_case(target) else str

    def side(path: Path) -> str | None:
        """Whether ``path`` really is among the inputs or the outputs. One may lie inside the other."""
        real = Path(os.path.realpath(path))  # Path.resolve raises on a link to itself
        nearest = next((place for place in (real, *real.parents) if place in homes or place == output), None)
        return "inputs" if nearest in homes else "outputs" if nearest else None

    def visit(folder: Path, mirror: Path, top: Path) -> Iterator[Entry]:
        try:
            paths = [] if folder.resolve() == output and folder != top else list_folder(folder, top)
        except OSError as error:
            yield Entry(folder, None, f"Cannot read {folder}: {error.strerror}.")
        else:
            yield from place(paths, mirror, top)

    def place(paths: Sequence[Path], mirror: Path, top: Path | None) -> Iterator[Entry]:
        # Path.is_dir raises where permission is missing.
        folders = {path for path in paths if os.path.isdir(path)}  # noqa: PTH112
        names = {path: Path(os.path.abspath(path)).name for path in folders}  # noqa: PTH100
        for path in paths:
            # A file that was asked for by name fails if it is no recording.
            if path not in folders and (own := fitting_suffix(path) or (None if top else ".wav")):
                names[path] = _renamed(path, suffix or own)
        counts, mirror_side = Counter(map(fold, names.values())), side(mirror)
        taken: dict[str, Path] = {}
        for path in paths:
            if (name := names.get(path)) is None:
                yield Entry(path, None)
                continue
            if counts[fold(name)] > 1 and name != path.name and path not in folders:
                name = path.name + Path(name).suffix
            if os.path.islink(path) and side(path) == "outputs":  # noqa: PTH114
                yield Entry(path, None, f"{path} is a link into the output folder, which is not read.")
            elif (twin := taken.setdefault(fold(name), path)) != path:
                yield Entry(path, None, f"{path} and {twin} would be one name in {mirror}. Rename one.")
            elif path in folders:
                yield from visit(path, mirror / name, top or path)
            elif (side(mirror / name) if os.path.lexists(mirror / name) else mirror_side) == "inputs":
                yield Entry(path, None, f"{mirror / name} is among the inputs, which are never overwritten.")
            else:
                yield Entry(path, mirror / name)

    if len(sources) == 1 and sources[0].is_dir():
        return visit(sources[0], target, sources[0])
    return place(list(dict.fromkeys(sources)), target, None)


def _fold(name: str) -> str:
    return unicodedata.normalize("NFD", name).casefold()


def _ignores_case(folder: Path) -> bool:
    with scratch_file(folder, folder) as probe:
        return probe.with_name(probe.name.upper()).exists()
