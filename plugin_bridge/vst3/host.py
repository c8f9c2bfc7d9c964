"""Loads a Python-made VST3 into pedalboard, keeps it alive, and brings its exceptions back."""

from __future__ import annotations  # so that check_pedalboard is the one to report a missing class

import ctypes
import functools
import gc
import inspect
import platform
import sys
import tempfile
import threading
import traceback
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import pedalboard

from diffbuf.plugin_bridge.processor import TrackedProcessor
from diffbuf.plugin_bridge.vst3.abi import Component, Factory

T = TypeVar("T")

STUB = Path(__file__).with_name("entry.vst3.so")
NAME = "PythonPlugin"

# pedalboard stays with the first thread that loads a plug-in, even if another one forks and becomes main.
_loading_thread: int | None = None


def obstacle() -> str | None:
    """Why a plug-in that is built here and now cannot use the bridge, or None if it can."""
    if sys.platform != "linux":
        return "its VST3 bridge works only on Linux"
    if not STUB.exists():
        return "its VST3 bridge was not built (install a C compiler, then reinstall diffbuf)"
    if threading.get_ident() != (_loading_thread or threading.main_thread().ident):
        return "it was not created on the main thread, which is where pedalboard loads plug-ins"
    return None


class _CallState(threading.local):
    errors: list[BaseException] | None = None
    """Where the exceptions of this thread's callbacks go, while ``call_host`` waits for them."""


_call = _CallState()


def call_host(function: Callable[..., T], /, *arguments: Any, **options: Any) -> T:
    """Call into pedalboard, and raise the first exception that a callback met on the way."""
    errors: list[BaseException] = []
    outer, _call.errors = _call.errors, errors
    try:
        return function(*arguments, **options)
    finally:
        _call.errors = outer
        if errors:
            raise errors[0]


def _report(error: BaseException) -> None:
    if _call.errors is None:
        traceback.print_exception(error)
    else:
        _call.errors.append(error)


@dataclass
class _Loaded:
    """A plug-in that the host has not yet destroyed."""

    component: Component
    keeper: pedalboard.Chain | None
    """A second owner of the native plug-in, which puts off its destruction until ``_unload_unused``."""


# pedalboard holds one global lock while it creates or destroys a plug-in, and both call back into Python.
# Destruction by the garbage collector or on another thread could deadlock on it, and at exit the
# callbacks are gone. So plug-ins are destroyed only in ``load``, and this list outlives the interpreter.
_loaded: list[_Loaded] = []
ctypes.pythonapi.Py_IncRef(ctypes.py_object(_loaded))


@functools.cache
def _factory() -> Factory:
    return Factory(str(STUB), NAME, _report)


def load(plugin: pedalboard.VST3Plugin, processor: TrackedProcessor) -> None:
    """Initialise a new ``plugin`` so that it runs ``processor``. Check ``obstacle`` first."""
    global _loading_thread
    _loading_thread = threading.get_ident()
    component = _factory().component = Component(_report)
    entry = _Loaded(component, None)
    collecting = gc.isenabled()
    gc.disable()  # a collection could destroy someone else's plug-in, under that same lock
    try:
        # The host wants a bundle folder, but only while it loads.
        with tempfile.TemporaryDirectory(prefix="diffbuf-") as folder:
            bundle = Path(folder, f"{NAME}.vst3")
            binary = bundle / "Contents" / f"{platform.machine()}-linux" / f"{NAME}.so"
            binary.parent.mkdir(parents=True)
            binary.symlink_to(STUB)
            call_host(pedalboard.VST3Plugin.__init__, plugin, str(bundle))
        # Go around the wrappers, which would keep the Python object alive as well.
        entry.keeper = pedalboard.Chain.__new__(pedalboard.Chain)
        inspect.unwrap(pedalboard.Chain.__init__)(entry.keeper, [plugin])
        _unload_unused()
    finally:
        _loaded.append(entry)
        if collecting:
            gc.enable()
    # Only now, because the host probes with noise while loading, and would rebuild on every reset a
    # plug-in that it heard again. It compensates latency only after a first reset.
    component.processor = processor
    weakref.finalize(plugin, component.abandon).atexit = False
    call_host(pedalboard.VST3Plugin.reset, plugin)


def _unload_unused() -> None:
    abandoned = [entry for entry in _loaded if entry.component.abandoned]
    # A collection on another thread may still hold some of them, and would then be the one to destroy them.
    if abandoned and not _is_collection_running():
        for entry in abandoned:
            entry.keeper = None
    _loaded[:] = [entry for entry in _loaded if entry.component.in_use]


def _is_collection_running() -> bool:
    collections = gc.get_stats()[0]["collections"]
    gc.collect(0)  # during another collection, this does nothing
    return bool(gc.get_stats()[0]["collections"] == collections)
