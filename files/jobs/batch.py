"""What a worker does, here or on a cluster: a few files of a folder, each with its own outcome."""

import functools
import warnings
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal

import numpy as np

from diffbuf.files.jobs.file import check_target, enhance_file
from diffbuf.files.reading import Recording, is_pipe, open_recording
from diffbuf.files.writing import write_recording
from diffbuf.runtime import Enhancer
from diffbuf.runtime.dsp.arrays import Floats

GPU_BATCH_FILES = 32
SHORT_SAMPLES = 2**21  # up to here a file is held whole, to share network calls with the rest of its batch

Status = Literal["cleaned", "skipped", "failed"]


@dataclass
class Outcome:
    source: Path
    target: Path
    status: Status | None = None
    messages: list[str] = field(default_factory=list)


@functools.lru_cache(maxsize=1)
def load(**settings: Any) -> Enhancer:
    """This process's model, loaded by its first batch."""
    return Enhancer(offline=True, **settings)


def describe(settings: dict[str, Any]) -> str:
    return load(**settings).describe()


def run_batch(settings: dict[str, Any], pairs: Sequence[tuple[Path, Path]], overwrite: bool) -> list[Outcome]:
    """Clean each (source, target). One file's failure does not touch the others."""
    enhancer = load(**settings)
    outcomes = [Outcome(source, target) for source, target in pairs]
    for outcome in outcomes:
        with _recorded(outcome):
            _prepare(outcome, overwrite)
    if len(waiting := [outcome for outcome in outcomes if outcome.status is None]) > 1:
        _enhance_together(enhancer, waiting)
    for outcome in outcomes:
        if outcome.status is None:
            with _recorded(outcome):
                enhance_file(enhancer, outcome.source, outcome.target)
                outcome.status = "cleaned"
    return outcomes


@contextmanager
def _recorded(outcome: Outcome) -> Iterator[None]:
    """Turn the block's warnings and failure into messages that name the file."""

    def note(kind: str, message: object) -> None:
        named = str(outcome.source) in str(message)
        line = f"{kind}: {message}" if named else f"{kind}: {outcome.source}: {message}"
        if line not in outcome.messages:
            outcome.messages.append(line)

    with warnings.catch_warnings(action="always"):
        warnings.showwarning = lambda message, *_, **__: note("Warning", message)
        try:
            yield
        except (OSError, ValueError, RuntimeError) as error:
            outcome.status = "failed"
            note("Error", error)


def _prepare(outcome: Outcome, overwrite: bool) -> None:
    source, target = outcome.source, outcome.target
    if is_pipe(source) or is_pipe(target):
        raise ValueError("It or its output is a pipe or a device, not a file.")
    check_target(source, target, overwrite=True)
    if overwrite or not target.exists():
        target.parent.mkdir(parents=True, exist_ok=True)
        return
    # Our outputs appear whole, but a copy of the folder may have been cut off.
    try:
        with open_recording(target) as finished:
            if finished.container in ("FLAC", "M4A", None):  # the others show a cut when they are opened
                deque(finished.blocks, maxlen=0)
        outcome.status = "skipped"
    except ValueError as error:
        raise ValueError(f"{error} Delete it, or pass --overwrite.") from error


def _enhance_together(enhancer: Enhancer, outcomes: list[Outcome]) -> None:
    """Finish the short files with shared network calls, and leave the others as they are."""
    held: list[tuple[Outcome, Recording, Floats]] = []
    for outcome in outcomes:
        with _recorded(outcome), open_recording(outcome.source) as recording:
            if (
                recording.frames
                and recording.channels < recording.frames <= SHORT_SAMPLES // recording.channels
            ):
                held.append((outcome, recording, np.concatenate(list(recording.blocks), axis=1)))

    # A refusal or a warning here would not say which file caused it, so they then run one by one.
    cleaned: list[Floats] = []
    with (
        suppress(ValueError, RuntimeWarning),
        warnings.catch_warnings(action="error", category=RuntimeWarning),
    ):
        cleaned = enhancer.enhance_many([audio for *_, audio in held], [r.sample_rate for _, r, _ in held])
    for (outcome, recording, _), audio in zip(held, cleaned, strict=False):
        with _recorded(outcome):
            write_recording(outcome.target, replace(recording, frames=audio.shape[1], blocks=iter([audio])))
            outcome.status = "cleaned"
