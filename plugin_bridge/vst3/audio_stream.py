"""Keeps Python plug-ins out of pedalboard's ``AudioStream``, which can hang on closing if it runs one."""

import weakref
from collections.abc import Iterable
from typing import Any

import pedalboard.io

from diffbuf.plugin_bridge.vst3.patching import Method, bound_methods, wrap_methods
from diffbuf.plugin_bridge.vst3.shadow import parts_of, python_plugins_in, shadow_of

_streams: weakref.WeakSet[Any] = weakref.WeakSet()


def wrap() -> None:
    """Wrap the methods that give a stream its plug-ins or start it. Call this once."""
    owner: Any = pedalboard.io.AudioStream
    wrap_methods(owner, "__init__", _taking_plugins)
    wrap_methods(owner, "__enter__ run", _starting)
    owner.plugins = owner.plugins.setter(_taking_plugins(owner.plugins.fset))
    _streams.update(
        method.__self__ for method in bound_methods(owner, "__exit__")
    )  # each with block holds one


def check_newcomers(container: Any, newcomers: Iterable[object]) -> None:
    """Raise TypeError if ``newcomers`` would bring a Python plug-in into a stream through ``container``."""
    if any(shadow_of(container) in parts_of(stream.plugins) for stream in list(_streams)):
        _refuse(newcomers)


def _refuse(plugins: Iterable[object]) -> None:
    if found := python_plugins_in(plugins):
        raise TypeError(
            f"AudioStream cannot run a {type(found[0]).__name__}: it can hang when it closes. "
            "Use diffbuf.plugin_bridge.Live(board) instead."
        )


def _taking_plugins(method: Method) -> Method:
    def take(self: Any, *arguments: Any, **options: Any) -> None:
        _refuse([*arguments, *options.values()])
        method(self, *arguments, **options)
        _streams.add(self)

    return take


def _starting(method: Method) -> Method:
    def start(self: Any) -> Any:
        _refuse([self.plugins])  # a stream that is older than the wrappers may have got one unseen
        _streams.add(self)
        return method(self)

    return start
