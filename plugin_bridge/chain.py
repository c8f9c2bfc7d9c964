"""A stand-in for ``pedalboard.Pedalboard`` that needs no bridge."""

from collections.abc import Iterable, MutableSequence
from typing import Any

import numpy as np
import pedalboard

from diffbuf.plugin_bridge.contract import PluginLike
from diffbuf.runtime.dsp.arrays import Floats

AnyPlugin = pedalboard.Plugin | PluginLike


class Chain(PluginLike, MutableSequence[AnyPlugin]):
    """Plug-ins in series: a list that processes audio, like ``pedalboard.Pedalboard``.

    It holds pedalboard's plug-ins and containers, Python effects and other chains, on every platform
    and whichever thread made them. pedalboard's own containers cannot hold it.
    """

    def __init__(self, plugins: Iterable[AnyPlugin] | None = None) -> None:
        super().__init__()
        self._plugins: list[AnyPlugin] = []
        self._primed: dict[AnyPlugin, tuple[float, int]] = {}
        self.extend(plugins or ())

    def __len__(self) -> int:
        return len(self._plugins)

    def __getitem__(self, index: Any) -> Any:
        return self._plugins[index]

    def __setitem__(self, index: Any, plugin: Any) -> None:
        with self._lock:
            self._plugins[index] = _checked(plugin)

    def __delitem__(self, index: Any) -> None:
        with self._lock:
            del self._plugins[index]

    def insert(self, index: int, value: AnyPlugin) -> None:
        with self._lock:
            self._plugins.insert(index, _checked(value))

    def __repr__(self) -> str:
        return f"<diffbuf.plugin_bridge.Chain of {self._plugins}>"

    def _run(self, audio: Floats, sample_rate: float, buffer_size: int, reset: bool) -> Floats:
        plugins = flatten(self)
        if len({id(plugin) for plugin in plugins}) < len(plugins):
            raise RuntimeError("The same plug-in is in this chain twice. Create one for each place.")
        return super()._run(audio, sample_rate, buffer_size, reset)

    def _feed(self, block: Floats, sample_rate: float, buffer_size: int) -> Floats:
        for plugin in self._plugins:
            if not block.size:
                break
            if isinstance(plugin, PluginLike):
                with plugin._lock:
                    block = plugin._feed(block, sample_rate, buffer_size)
            else:
                self._prime(plugin, sample_rate, len(block), buffer_size)
                block = plugin(block, sample_rate, buffer_size, reset=False)
        return block

    def _clear(self) -> None:
        self._primed.clear()
        for plugin in self._plugins:
            plugin.reset()

    def _prime(self, plugin: pedalboard.Plugin, sample_rate: float, channels: int, frames: int) -> None:
        """Show a native plug-in a full block, then clear its state.

        After a member with latency the first blocks are short. The plug-in could mistake their
        layout, and would lose its state when a longer one followed.
        """
        if self._primed.get(plugin) != (sample_rate, channels):
            frames = max(frames, channels + 1)
            plugin(np.zeros((channels, frames), np.float32), sample_rate, frames, reset=False)
            pedalboard.Chain([plugin]).reset()  # its own reset would forget the block too
            self._primed[plugin] = (sample_rate, channels)


def _checked(plugin: object) -> AnyPlugin:
    if not isinstance(plugin, AnyPlugin) or not plugin.is_effect:
        raise TypeError(f"A chain holds effect plug-ins, not {plugin!r}.")
    return plugin


def flatten(plugin: AnyPlugin) -> list[AnyPlugin]:
    """The plug-in and everything inside it."""
    if isinstance(plugin, Chain | pedalboard.PluginContainer):
        return [plugin, *(part for member in plugin if member is not None for part in flatten(member))]
    return [plugin]
