"""What each output of a folder job was made from, by which a second run knows its own."""

import hashlib
import json
import os
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal

from diffbuf.files.jobs.file import FileJob
from diffbuf.runtime.atomic import naming_errors

FOLDER = ".diffbuf"


class Record:
    """The record of ``job``'s output: a JSON file in a hidden folder beside it."""

    def __init__(self, job: FileJob, fingerprint: dict[str, Any]) -> None:
        self._job = job
        name = hashlib.sha256(os.fsencode(job.target.name)).hexdigest()[:32]  # any name's length fits
        self._path = job.target.parent / FOLDER / f"{name}.json"
        self._settings = json.dumps(
            fingerprint | {"tracks": sorted(set(job.tracks)), "keep": sorted(job.keep)}
        )
        self._input_times = _times(job.source)  # before it is read, so that a change meanwhile shows

    def state(self) -> Literal["current", "outdated", "foreign"]:
        """What the output that exists is. One that was edited since is no longer ours."""
        source, target = self._job.source, self._job.target
        with suppress(OSError, json.JSONDecodeError, KeyError):
            record = json.loads(self._path.read_bytes())
            # Times spare the hashing. Copies have other times, and renaming changes the last of them.
            if _times(target)[:2] == record["output_times"][:2] or _hash(target) == record["output_hash"]:
                if self._input_times == record["input_times"] or _hash(source) == record["input_hash"]:
                    return "current" if record["settings"] == self._settings else "outdated"
                if record["input"] == self._input_name():
                    return "outdated"
                raise ValueError(
                    f"{target} was made from another recording, {target.parent / record['input']}. "
                    "Choose another folder, or pass --overwrite."
                )
        return "foreign"

    def save(self, written: Path) -> None:
        """Note that ``written`` is about to become the output."""
        source = self._job.source
        record = {
            "input": self._input_name(),
            "input_times": self._input_times,
            "input_hash": _hash(source) if _times(source) == self._input_times else None,
            "output_times": _times(written),
            "output_hash": _hash(written),
            "settings": self._settings,
        }
        with naming_errors(self._path):
            self._path.parent.mkdir(exist_ok=True)
            self._path.write_text(json.dumps(record))

    def _input_name(self) -> str:
        """Relative, so that a project can be moved, unless it is on another drive."""
        source, folder = self._job.source.absolute(), self._job.target.parent.absolute()
        return os.path.relpath(source, folder) if source.drive == folder.drive else str(source)


def _times(path: Path) -> list[int]:
    status = path.stat()
    return [status.st_size, status.st_mtime_ns, status.st_ctime_ns]


def _hash(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
