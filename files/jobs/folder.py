"""The folder job: hands the recordings of a tree to workers, and reports what became of them."""

import sys
import time
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import FIRST_COMPLETED, Future, as_completed, wait
from contextlib import ExitStack
from itertools import islice
from pathlib import Path
from typing import Any

from tqdm import tqdm

from diffbuf.files.jobs.batch import Outcome, run_batch
from diffbuf.files.jobs.cluster import ray_workers
from diffbuf.files.jobs.tree import check_folders, remove_partials, walk
from diffbuf.files.jobs.workers import Workers, local_workers
from diffbuf.files.writing import CONTAINERS
from diffbuf.runtime.atomic import PARTIAL_SUFFIX


def enhance_folder(
    source: Path,
    target: Path,
    settings: dict[str, Any],
    overwrite: bool = False,
    jobs: int | None = None,
    ray_address: str | None = None,
    quiet: bool = False,
) -> bool:
    """Mirror the recordings under ``source`` in ``target``, and return whether none failed."""
    started = time.perf_counter()
    check_folders(source, target)
    if ray_address is not None:
        source, target = source.absolute(), target.absolute()
    target.mkdir(parents=True, exist_ok=True)

    # The tree is walked twice, so that no list of all its files is held.
    counts: Counter[str] = Counter()
    for entry in walk(source, target):
        counts["recordings" if entry.target else "failed" if entry.problem else "ignored"] += 1
        if entry.problem:
            print(f"Error: {entry.problem}", file=sys.stderr)
    if not counts["recordings"]:
        raise ValueError(f"{source} has no file with one of the extensions {' '.join(CONTAINERS)}.")
    pairs = ((entry.source, entry.target) for entry in walk(source, target) if entry.target)

    with ExitStack() as stack:
        stack.callback(remove_partials, target)
        if ray_address is None:
            workers = stack.enter_context(local_workers(settings, jobs, counts["recordings"]))
        else:
            probe = target / f".{time.time_ns()}{PARTIAL_SUFFIX}"
            probe.touch()
            workers = stack.enter_context(ray_workers(ray_address, settings, jobs, probe))
        if not quiet:
            print(workers.description, file=sys.stderr)
        bar = stack.enter_context(tqdm(total=counts["recordings"], unit="file", disable=quiet or None))
        for outcome in _outcomes(workers, pairs, overwrite):
            counts[str(outcome.status)] += 1
            for message in outcome.messages:
                bar.write(message, file=sys.stderr)
            bar.update()

    if not quiet:
        print(
            f"{counts['cleaned']} cleaned, {counts['skipped']} already done, {counts['failed']} failed, "
            f"{counts['ignored']} other files ignored, in {time.perf_counter() - started:,.1f} s.",
            file=sys.stderr,
        )
    return not counts["failed"]


def _outcomes(workers: Workers, pairs: Iterator[tuple[Path, Path]], overwrite: bool) -> Iterator[Outcome]:
    running: set[Future[list[Outcome]]] = set()
    while batch := list(islice(pairs, workers.batch_files)):
        running.add(workers.submit(run_batch, workers.settings, batch, overwrite))
        if len(running) >= workers.batches_at_once:
            finished, running = wait(running, return_when=FIRST_COMPLETED)
            for future in finished:
                yield from future.result()
    for future in as_completed(running):
        yield from future.result()
