"""What a worker does, here or on a cluster: a few files of a folder, each with its own outcome."""

import functools
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import numpy as np

from diffbuf.files.containers import audio_tracks, is_pipe
from diffbuf.files.excerpts import duration
from diffbuf.files.jobs.file import Cleaner, FileJob, cleaner
from diffbuf.files.jobs.records import Record
from diffbuf.files.reading import open_recording
from diffbuf.runtime import Enhancer
from diffbuf.runtime.atomic import naming_errors
from diffbuf.runtime.dsp.arrays import Floats

GPU_BATCH_FILES = 32
SHORT_SAMPLES = 2**21  # up to here a file is held whole, to share network calls with the rest of its batch

Status = Literal["cleaned", "skipped", "left alone", "failed"]


@dataclass
class Outcome:
    job: FileJob
    status: Status | None = None
    messages: list[str] = field(default_factory=list)


@functools.lru_cache(maxsize=1)
def load(**settings: Any) -> Enhancer:
    """This process's model, loaded by its first batch."""
    return Enhancer(offline=True, **settings)


def describe(settings: dict[str, Any]) -> str:
    return load(**settings).describe()


def run_batch(settings: dict[str, Any], jobs: Sequence[FileJob]) -> list[Outcome]:
    """Do the jobs whose outputs are missing or outdated. One file's failure does not touch the others."""
    enhancer = load(**settings)
    outcomes = [Outcome(job) for job in jobs]
    waiting: list[tuple[Outcome, Record]] = []
    for outcome in outcomes:
        with _reported(outcome):
            record = Record(outcome.job, enhancer.fingerprint())
            _prepare(outcome, record)
            if outcome.status is None:
                waiting.append((outcome, record))
    ready = _clean_together(enhancer, [outcome for outcome, _ in waiting]) if waiting[1:] else {}
    for outcome, record in waiting:
        with _reported(outcome):
            outcome.job.run(ready.get(outcome.job) or cleaner(enhancer), on_written=record.save)
            outcome.status = "cleaned"
    return outcomes


@contextmanager
def _reported(outcome: Outcome) -> Iterator[None]:
    """Turn the block's warnings and failure into messages that name the file."""

    def note(kind: str, message: object) -> None:
        named = str(outcome.job.source) in str(message)
        line = f"{kind}: {message}" if named else f"{kind}: {outcome.job.source}: {message}"
        if line not in outcome.messages:
            outcome.messages.append(line)

    with warnings.catch_warnings(action="always"):
        warnings.showwarning = lambda message, *_, **__: note("Warning", message)
        try:
            yield
        except (OSError, ValueError, RuntimeError) as error:
            outcome.status = "failed"
            note("Error", error)


def _prepare(outcome: Outcome, record: Record) -> None:
    """Give ``outcome`` its status if there is nothing to do, and else make its job ready to run."""
    job = outcome.job
    if is_pipe(job.source) or is_pipe(job.target):
        raise ValueError("It or its output is a pipe or a device, not a file.")
    exists = job.target.exists()
    replacing = replace(job, overwrite=job.overwrite or exists)
    replacing.check()
    if job.overwrite or not exists:
        with naming_errors(job.target):
            job.target.parent.mkdir(parents=True, exist_ok=True)
    elif (state := record.state()) == "outdated":
        outcome.job = replacing
    elif state == "current":
        outcome.status = "skipped"
    else:
        # It may be an edited output, or one without a record. Anything else leaves the input uncleaned.
        message = f"{job.target} was changed, or has no record of how it was made. --overwrite replaces it."
        with suppress(ValueError):
            if abs(duration(job.target) - duration(job.source)) < 0.1:
                outcome.status = "left alone"
                return warnings.warn(message, stacklevel=1)
        raise FileExistsError(message)


def _clean_together(enhancer: Enhancer, outcomes: list[Outcome]) -> dict[FileJob, Cleaner]:
    """Clean the short files with shared network calls. Each gets a cleaner that hands out its result."""
    held: dict[FileJob, tuple[Floats, int]] = {}
    for outcome in outcomes:
        with _reported(outcome), open_recording(outcome.job.source) as track:
            blocks, samples = [], 0
            if len(audio_tracks(track.container)) > 1 or outcome.job.keep:
                continue
            while samples <= SHORT_SAMPLES and (block := next(track.blocks, None)) is not None:
                blocks.append(block)
                samples += block.size
            if track.channels**2 < samples <= SHORT_SAMPLES:  # the shorter axis is taken for the channels
                held[outcome.job] = np.concatenate(blocks, axis=1), track.sample_rate

    # A refusal or a warning here would not say which file caused it, so they then run one by one.
    cleaned: list[Floats] = []
    with (
        suppress(ValueError, RuntimeWarning),
        warnings.catch_warnings(action="error", category=RuntimeWarning),
    ):
        cleaned = enhancer.enhance_many(
            [audio for audio, _ in held.values()], [rate for _, rate in held.values()]
        )

    def giving(audio: Floats) -> Cleaner:
        return lambda *_: iter([audio])

    return dict(zip(held, map(giving, cleaned), strict=False))
