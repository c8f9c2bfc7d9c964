"""Lets the native members of a ``Chain`` be pickled and deep-copied, which pedalboard does not."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import pedalboard

from diffbuf.plugin_bridge.contract import PluginLike


@dataclass
class _Recipe:
    """An object that turns into ``function(*arguments)`` when it is unpickled or deep-copied."""

    function: Callable[..., Any]
    arguments: tuple[Any, ...]

    def __reduce__(self) -> tuple[Any, ...]:
        return self.function, self.arguments


def picklable(plugin: Any) -> object:
    """What to pickle or deep-copy in order to get a plug-in with the settings of ``plugin``."""
    kind = type(plugin)
    if plugin is None or isinstance(plugin, PluginLike):
        return plugin
    is_built_in = kind is getattr(pedalboard, kind.__name__, None)
    if is_built_in and isinstance(plugin, pedalboard.PluginContainer):
        return _Recipe(kind, ([picklable(member) for member in plugin],))
    # Each setting of a built-in effect is a property, and an argument of the same name.
    properties = {
        name: attribute
        for name in dir(kind)
        if isinstance(attribute := getattr(kind, name), property) and not hasattr(pedalboard.Plugin, name)
    }
    if not is_built_in or not all(setting.fset for setting in properties.values()):
        raise TypeError(
            f"This chain cannot be copied or pickled, because pedalboard cannot rebuild a {kind.__name__} "
            "from its settings. Add that plug-in to the copy afterwards."
        )
    return _Recipe(_build, (kind, {name: getattr(plugin, name) for name in properties}))


def _build(kind: Callable[..., pedalboard.Plugin], settings: dict[str, Any]) -> pedalboard.Plugin:
    return kind(**settings)
