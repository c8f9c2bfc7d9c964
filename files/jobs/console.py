"""Jobs as a terminal sees them: progress and messages on standard error, which may be closed."""

import os
import sys
import time
from contextlib import suppress
from typing import Any, TextIO

from tqdm import tqdm

from diffbuf.files.jobs.file import FileJob, cleaner
from diffbuf.runtime import Enhancer


def outlive_standard_error() -> None:
    """From now on, messages that cannot be delivered are dropped, and stop nothing."""
    if sys.stderr is None:
        # This takes the free descriptor, which an output would otherwise get, along with the messages.
        sys.stderr = open(os.devnull, "w", errors="ignore")  # noqa: PTH123, SIM115
        os.set_inheritable(sys.stderr.fileno(), True)
    sys.stderr = _Forgiving(sys.stderr)


class _Forgiving:
    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def write(self, text: str) -> int:
        with suppress(OSError):
            self._stream.write(text)
        return len(text)

    def flush(self) -> None:
        with suppress(OSError):
            self._stream.flush()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


def run_with_progress(job: FileJob, settings: dict[str, Any], quiet: bool) -> None:
    """Load the model and run ``job``, with a bar and a last line unless ``quiet``."""
    started = time.perf_counter()
    job.check()
    enhancer = Enhancer(offline=True, **settings)
    label, seconds = f"{enhancer.model_name} on {enhancer.device}", 0.0
    with tqdm(desc=label, unit="s", unit_scale=True, leave=False, disable=quiet or None) as bar:

        def show(done: float, total: float | None) -> None:
            nonlocal seconds
            bar.total = total and max(total, done)
            bar.update(done - seconds)
            seconds = done

        job.run(cleaner(enhancer), show)
    if not quiet:
        elapsed = time.perf_counter() - started
        print(
            f"Cleaned {seconds:,.1f} s of audio in {elapsed:,.1f} s: {enhancer.describe()}", file=sys.stderr
        )
