"""Which files of a folder are recordings, and where each one's output goes."""

import os
import tempfile
import unicodedata
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from diffbuf.files.writing import CONTAINERS
from diffbuf.runtime.atomic import PARTIAL_SUFFIX


@dataclass(frozen=True)
class Entry:
    source: Path
    target: Path | None
    """None if the entry is not a recording, or has a problem."""
    problem: str | None = None


def check_folders(source: Path, target: Path) -> None:
    """Raise if mirroring ``source`` in ``target`` would put an output among the inputs."""
    if target.exists() and not target.is_dir():
        raise NotADirectoryError(f"{source} is a folder, so the output must be one, but {target} is a file.")
    inside, outside = source.resolve(), target.resolve()
    if inside.is_relative_to(outside) and (inside / inside.relative_to(outside)).exists():
        raise ValueError(f"Writing to {target} would put outputs among the inputs. Choose another folder.")


def walk(source: Path, target: Path) -> Iterator[Entry]:
    """Every visible file under ``source``, in order, through links, and never into ``target``.

    An output keeps its input's whole relative path, extension included, so no two are the same.
    """
    home, output = source.resolve(), target.resolve()
    folds_case = _ignores_case(target)

    def leads_to_outputs(link: Path) -> bool:
        goal = Path(os.path.realpath(link))  # Path.resolve raises on a link to itself
        return goal.is_relative_to(output) and not (home.is_relative_to(output) and goal.is_relative_to(home))

    def visit(folder: Path, mirror: Path, parents: frozenset[Path]) -> Iterator[Entry]:
        if (real := folder.resolve()) in parents or real == output:
            return
        try:
            names = sorted(name for name in os.listdir(folder) if not name.startswith("."))  # noqa: PTH208
        except OSError as error:
            yield Entry(folder, None, f"Cannot read {folder}: {error.strerror}.")
            return
        taken: dict[str, str] = {}
        for name in names:
            path = folder / name
            is_folder = os.path.isdir(path)  # noqa: PTH112 (Path.is_dir raises where permission is missing)
            if not is_folder and path.suffix.lower() not in CONTAINERS:
                yield Entry(path, None)
            elif os.path.islink(path) and leads_to_outputs(path):  # noqa: PTH114
                yield Entry(path, None, f"{path} is a link into the output folder, which is not read.")
            elif folds_case and (twin := taken.setdefault(_fold(name), name)) != name:
                yield Entry(path, None, f"{path} and {twin} would be one name in {mirror}. Rename one.")
            elif is_folder:
                yield from visit(path, mirror / name, parents | {real})
            else:
                yield Entry(path, mirror / name)

    return visit(source, target, frozenset())


def _fold(name: str) -> str:
    return unicodedata.normalize("NFD", name).casefold()


def _ignores_case(folder: Path) -> bool:
    with tempfile.NamedTemporaryFile(prefix=".probe", suffix=PARTIAL_SUFFIX, dir=folder) as probe:
        return (folder / Path(probe.name).name.upper()).exists()


def remove_partials(folder: Path) -> None:
    """Delete the scratch files that killed processes left behind."""
    for parent, _, names in os.walk(folder):
        for name in names:
            if name.startswith(".") and name.endswith(PARTIAL_SUFFIX):
                Path(parent, name).unlink(missing_ok=True)
