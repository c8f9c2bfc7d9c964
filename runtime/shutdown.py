"""Keeps daemon threads out of native code while the interpreter exits.

Python ends a daemon thread when it next asks for the GIL. If the thread is inside C++ then, as in
ONNX Runtime or pedalboard, the whole process aborts. So after the last atexit handler, the threads
that are in a ``safe_at_exit`` function are brought out of it, and they sleep until the process ends.
"""

import atexit
import ctypes
import functools
import os
import threading
import time
from collections.abc import Callable
from typing import ParamSpec, TypeVar

P = ParamSpec("P")
T = TypeVar("T")

MAX_WAIT_SECONDS = 5.0

_busy_threads: set[int] = set()
_exiting_thread: int | None = None


def safe_at_exit(function: Callable[P, T]) -> Callable[P, T]:
    """Decorate a function that runs C++ code without the GIL, so that a daemon thread may call it."""

    @functools.wraps(function)
    def call(*arguments: P.args, **options: P.kwargs) -> T:
        thread = threading.get_ident()
        if thread in _busy_threads:  # only the outermost call may sleep, since it holds no locks
            return function(*arguments, **options)
        try:
            _busy_threads.add(thread)
            if _exiting_thread not in (None, thread):
                raise SystemExit
            return function(*arguments, **options)
        finally:
            _busy_threads.discard(thread)
            while _exiting_thread not in (None, thread):
                time.sleep(60)

    return call


def _stop_busy_threads() -> None:
    global _exiting_thread
    _exiting_thread = threading.get_ident()
    for thread in list(_busy_threads):
        # It is raised as soon as the thread is back in Python, so a long recording does not delay the exit.
        ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(thread), ctypes.py_object(SystemExit))
    deadline = time.monotonic() + MAX_WAIT_SECONDS
    while _busy_threads and time.monotonic() < deadline:
        time.sleep(0.001)


class _LastHandler:
    """An atexit handler that acts after all others, which may still need their daemon threads.

    Handlers that were registered earlier are called later, but none is released until all have run.
    """

    called = False

    def __call__(self) -> None:
        self.called = True

    def __del__(self) -> None:
        if self.called:  # multiprocessing drops the handlers of a forked process without calling them
            _stop_busy_threads()


atexit.register(_LastHandler())
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_busy_threads.clear)
