"""Where the batches of a folder run on this machine: in this process, or in several."""

import multiprocessing
import os
import signal
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from diffbuf.files.jobs.batch import GPU_BATCH_FILES, load
from diffbuf.runtime.backends.cpu import cores

MOST_DEFAULT_JOBS = 8  # a container's core count says nothing about its memory


@dataclass(frozen=True)
class Workers:
    submit: Callable[..., Future[Any]]
    """Takes a function and its arguments."""
    settings: dict[str, Any]
    """``Enhancer``'s arguments in each worker."""
    batch_files: int
    batches_at_once: int
    description: str


@contextmanager
def local_workers(settings: dict[str, Any], jobs: int | None, files: int) -> Iterator[Workers]:
    """Start ``jobs`` workers, which share out the cores, and stop them on leaving."""
    enhancer = load(**settings)
    on_gpu = enhancer.device != "cpu"
    batch_files = GPU_BATCH_FILES if on_gpu else 1
    if jobs is None:
        jobs = 1 if on_gpu else min(cores() // settings.get("threads", 1), MOST_DEFAULT_JOBS)
    if (jobs := min(jobs, files)) <= 1:
        yield Workers(_run_here, settings, batch_files, 1, enhancer.describe())
        return

    settings = {
        "threads": min(max(cores() // jobs, 1), enhancer.threads),
        **settings,
        "device": enhancer.device,
    }
    description = f"{jobs} workers, each {enhancer.describe()}"
    del enhancer
    load.cache_clear()
    others = set(multiprocessing.active_children())
    # A forked copy of a process that has used ONNX Runtime or CUDA is not safe.
    with ProcessPoolExecutor(jobs, multiprocessing.get_context("spawn"), _follow_parent) as pool:
        try:
            yield Workers(pool.submit, settings, batch_files, 2 * jobs, description)
        except BrokenProcessPool as error:
            raise RuntimeError(
                "A worker was killed, perhaps for lack of memory. Run again to continue, with fewer --jobs."
            ) from error
        finally:
            for worker in set(multiprocessing.active_children()) - others:
                worker.kill()


def _run_here(function: Callable[..., Any], *arguments: Any) -> Future[Any]:
    future: Future[Any] = Future()
    future.set_result(function(*arguments))
    return future


def _follow_parent() -> None:
    """Leave Ctrl-C to the parent, and end when it does, also if it is killed."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)

    def wait_and_exit() -> None:
        if parent := multiprocessing.parent_process():
            parent.join()
            os._exit(1)

    threading.Thread(target=wait_and_exit, daemon=True).start()
