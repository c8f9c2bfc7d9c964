"""The threads on which all CUDA work happens, wherever the audio arrives.

ONNX Runtime keeps captured graphs per thread, and a replay synchronises the thread's current GPU. So each
GPU has a thread of its own. A capture fails if anything else uses CUDA meanwhile, so they take turns.
"""

import atexit
import os
import queue
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar

T = TypeVar("T")


class CudaError(RuntimeError):
    """A failure on a CUDA thread. Ctrl-C, which arrives on the caller's, is never one."""


class CudaThread:
    """The thread of one GPU. Get it from ``thread_of``."""

    def __init__(self, index: int) -> None:
        self._jobs: queue.SimpleQueue[tuple[Callable[[], Any], Future[Any]]] = queue.SimpleQueue()
        self._process = os.getpid()
        # A daemon of our own, since an executor takes no work once the main thread has ended.
        threading.Thread(target=self._work, name=f"diffbuf-cuda-{index}", daemon=True).start()
        atexit.register(self._finish)

    def call(self, job: Callable[[], T]) -> T:
        """Run ``job`` on this thread and wait for it."""
        self.check_process()
        return self.submit(job).result()

    def check_process(self) -> None:
        if os.getpid() != self._process:
            raise CudaError(
                "CUDA does not work in a forked copy of a process that has used it. "
                "Start processes with multiprocessing's 'spawn' method."
            )

    def submit(self, job: Callable[[], T]) -> Future[T]:
        """Queue ``job``. This is safe in a finaliser."""
        result: Future[T] = Future()
        self._jobs.put((job, result))
        return result

    def _work(self) -> None:
        while True:
            job, result = self._jobs.get()
            with _turn:
                try:
                    result.set_result(job())
                except Exception as error:  # ONNX Runtime's errors share no other base class
                    # Only the text leaves this thread: a traceback would keep CUDA objects alive.
                    result.set_exception(CudaError(str(error).strip()))
                del job, result

    def _finish(self) -> None:
        """A daemon that is still in native code at exit would abort the interpreter."""
        if os.getpid() == self._process:
            self.call(lambda: None)


_turn, _creating = threading.Lock(), threading.Lock()
_threads: dict[int, CudaThread] = {}


def thread_of(index: int) -> CudaThread:
    with _creating:
        for thread in _threads.values():
            thread.check_process()
        if index not in _threads:
            _threads[index] = CudaThread(index)
        return _threads[index]
