"""Wraps the methods of pedalboard's containers, to make them safe for plug-ins that call into Python.

The containers assume native members, and no plug-in can mend the consequences from within:

- A callback's exception is lost, and the caller gets audio as if all were well.
- ``len(board)``, ``board[0]`` and ``board.reset()`` wait for a running ``board.process`` while they
  hold the GIL, which the callback needs. Both threads hang.
- A container keeps only a member's native half, so ``board[0].mix = 0.5`` would set nothing.

So the methods go through the container's ``Shadow``, whose locks are awaited without the GIL.
"""

import functools
import threading
import time
import types
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import pedalboard

from diffbuf.plugin_bridge.contract import PluginLike
from diffbuf.plugin_bridge.vst3 import audio_stream
from diffbuf.plugin_bridge.vst3.patching import Method, bound_methods, wrap_methods
from diffbuf.plugin_bridge.vst3.requirements import check_pedalboard
from diffbuf.plugin_bridge.vst3.shadow import python_plugins_in, shadow_of

_SECONDS_TO_REACH_NATIVE_LOCKS = 0.25  # for a thread that has begun a call, even on a busy machine

_wrapping = threading.RLock()
_wrapped_at = 0.0  # when wrap_all ran, on the monotonic clock
_unwrapped_adders: list[weakref.ref[types.MethodType]] = []
_added_unseen: list[PluginLike] = []  # see admit


def _once(function: Callable[[], None]) -> Callable[[], None]:
    cached = functools.cache(function)

    def call() -> None:
        with _wrapping:
            cached()

    return call


@_once
def wrap_membership() -> None:
    """Wrap the methods that set a container's members, so that they say why they refuse one of ours."""
    check_pedalboard()
    container, adders = pedalboard.PluginContainer, "__setitem__ insert append"
    _unwrapped_adders.extend(map(weakref.ref, bound_methods(container, adders)))
    wrap_methods(container, adders, _adding)
    wrap_methods(container, "__delitem__ remove", _changing)
    for owner in (pedalboard.Chain, pedalboard.Mix):
        wrap_methods(owner, "__init__", _creating)


@_once
def wrap_all() -> None:
    """Wrap the other methods too, as a bridged plug-in needs."""
    global _wrapped_at
    wrap_membership()
    container = pedalboard.PluginContainer
    wrap_methods(container, "process __call__", _processing)
    wrap_methods(container, "reset", _resetting)
    wrap_methods(container, "__getitem__ __len__ __contains__", _reading)
    wrap_methods(container, "__iter__", _iterating)
    audio_stream.wrap()
    _wrapped_at = time.monotonic()


def admit(plugin: PluginLike) -> None:
    """Prepare for a new plug-in to enter a container without passing the wrappers.

    In ``board.append(Effect())``, Python looks the method up before it creates the effect. If that is
    the first one, the method is still pedalboard's own, and nothing else would keep the effect alive.
    """
    for reference in _unwrapped_adders:
        if (method := reference()) is not None:
            _before_adding(method.__self__, [plugin])
            _added_unseen.append(plugin)


def _processing(method: Method) -> Method:
    def process(
        self: Any, input_array: Any, sample_rate: float, buffer_size: int = 8192, reset: bool = True
    ) -> Any:
        return shadow_of(self)._call(input_array, sample_rate, buffer_size, reset)

    return process


def _resetting(method: Method) -> Method:
    return lambda self: shadow_of(self).reset()


def _reading(method: Method) -> Method:
    def read(self: Any, *arguments: Any, **options: Any) -> Any:
        with shadow_of(self)._lock:
            return method(self, *arguments, **options)

    return read


def _iterating(method: Method) -> Method:
    def iterate(self: Any) -> Iterator[Any]:
        with shadow_of(self)._lock:
            return iter(list(method(self)))  # the native iterator would crash after a change

    return iterate


def _changing(method: Method) -> Method:
    def change(self: Any, *arguments: Any, **options: Any) -> None:
        shadow = shadow_of(self)
        with shadow._lock:
            try:
                method(self, *arguments, **options)
            finally:
                shadow.after_change()

    return change


def _adding(method: Method) -> Method:
    change = _changing(method)

    def add(self: Any, *arguments: Any, **options: Any) -> None:
        _before_adding(self, [*arguments, *options.values()])
        change(self, *arguments, **options)

    return add


def _creating(method: Method) -> Method:
    def create(self: Any, plugins: Any = ()) -> None:
        if isinstance(plugins, Sequence):
            _check_bridged(plugins)
        method(self, plugins)
        shadow = shadow_of(self)
        shadow.may_change_unseen, shadow.may_run_unseen = False, not _wrapped_at
        shadow.after_change()

    return create


def _before_adding(container: Any, newcomers: list[object]) -> None:
    _check_bridged(newcomers)
    if python_plugins_in(newcomers):
        audio_stream.check_newcomers(container, newcomers)
        # A call from before the wrapping would run the newcomer without its lock.
        shadow = shadow_of(container)
        if shadow.may_run_unseen and threading.active_count() > 1:
            time.sleep(max(0, _wrapped_at + _SECONDS_TO_REACH_NATIVE_LOCKS - time.monotonic()))
            shadow.wait_for_unwrapped_calls()


def _check_bridged(plugins: Iterable[object]) -> None:
    for plugin in plugins:
        if isinstance(plugin, PluginLike) and plugin.bridge_obstacle:
            raise TypeError(
                f"pedalboard's own containers cannot hold this {type(plugin).__name__}, because "
                f"{plugin.bridge_obstacle}. Use diffbuf.plugin_bridge.Chain in place of Pedalboard."
            )
