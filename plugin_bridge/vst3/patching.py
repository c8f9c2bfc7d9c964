"""Replaces methods of pedalboard's classes, and finds those that a program has looked up already."""

import functools
import gc
import inspect
import types
from collections.abc import Callable
from typing import Any

Method = Callable[..., Any]


def wrap_methods(owner: type, names: str, wrapper: Callable[[Method], Method]) -> None:
    """Replace each of the methods in ``names``, which spaces separate, by ``wrapper(method)``."""
    for name in names.split():
        method = getattr(owner, name)
        setattr(owner, name, functools.wraps(method)(wrapper(method)))


def bound_methods(owner: type, names: str) -> list[types.MethodType]:
    """The bound methods in existence, such as ``board.append``, of the present ones in ``names``."""
    methods = [getattr(owner, name) for name in names.split()]
    functions = [getattr(method, "__func__", method) for method in methods]  # pybind11 wraps its own
    return [referrer for referrer in gc.get_referrers(*functions) if inspect.ismethod(referrer)]
