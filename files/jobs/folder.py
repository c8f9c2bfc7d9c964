"""The folder job: hands the recordings of a tree to workers, and reports what became of them."""

import sys
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, as_completed, wait
from contextlib import ExitStack
from itertools import islice
from pathlib import Path
from typing import Any

from tqdm import tqdm

from diffbuf.files.jobs.batch import Outcome, run_batch
from diffbuf.files.jobs.cluster import ray_workers
from diffbuf.files.jobs.file import FileJob
from diffbuf.files.jobs.tree import check_folders, walk
from diffbuf.files.jobs.workers import Workers, local_workers
from diffbuf.runtime.atomic import naming_errors, remove_partials, scratch_file


def enhance_folder(
    sources: Sequence[Path],
    target: Path,
    suffix: str | None,
    make_job: Callable[[Path, Path], FileJob],
    settings: dict[str, Any],
    jobs: int | None = None,
    ray_address: str | None = None,
    quiet: bool = False,
) -> bool:
    """Mirror the recordings of ``sources`` in ``target``, and return whether none failed.

    ``suffix`` is the outputs' extension, if they are not to keep their own.
    """
    started = time.perf_counter()
    check_folders(sources, target)
    if ray_address is not None:
        sources, target = [source.absolute() for source in sources], target.absolute()
    with naming_errors(target):
        target.mkdir(parents=True, exist_ok=True)

    # The tree is walked twice, so that no list of all its files is held.
    counts: Counter[str] = Counter()
    for entry in walk(sources, target, suffix):
        counts["recordings" if entry.target else "failed" if entry.problem else "ignored"] += 1
        if entry.problem:
            print(f"Error: {entry.problem}", file=sys.stderr)
        elif not entry.target:
            print(f"Warning: {entry.source} holds no audio, and is left out.", file=sys.stderr)
    if not counts["recordings"]:
        raise ValueError(
            f"{sources[0]} has no file to clean." if len(sources) == 1 else "No file can be cleaned."
        )
    file_jobs = (make_job(e.source, e.target) for e in walk(sources, target, suffix) if e.target)

    with ExitStack() as stack:
        stack.callback(remove_partials, target)
        if ray_address is None:
            workers = stack.enter_context(local_workers(settings, jobs, counts["recordings"]))
        else:
            probe = stack.enter_context(scratch_file(target, target))
            workers = stack.enter_context(ray_workers(ray_address, settings, jobs, probe))
        if not quiet:
            print(workers.description, file=sys.stderr)
        bar = stack.enter_context(tqdm(total=counts["recordings"], unit="file", disable=quiet or None))
        for outcome in _outcomes(workers, file_jobs):
            counts[str(outcome.status)] += 1
            for message in outcome.messages:
                bar.write(message, file=sys.stderr)
            bar.update()

    if not quiet:
        others = f"{counts['left alone']} left alone, " if counts["left alone"] else ""
        print(
            f"{counts['cleaned']} cleaned, {counts['skipped']} already done, {others}"
            f"{counts['failed']} failed, {counts['ignored']} other files ignored, "
            f"in {time.perf_counter() - started:,.1f} s.",
            file=sys.stderr,
        )
    return not counts["failed"]


def _outcomes(workers: Workers, file_jobs: Iterator[FileJob]) -> Iterator[Outcome]:
    running: set[Future[list[Outcome]]] = set()
    while batch := list(islice(file_jobs, workers.batch_files)):
        running.add(workers.submit(run_batch, workers.settings, batch))
        if len(running) >= workers.batches_at_once:
            finished, running = wait(running, return_when=FIRST_COMPLETED)
            for future in finished:
                yield from future.result()
    for future in as_completed(running):
        yield from future.result()
