"""A plug-in that is written in Python, and that pedalboard's own containers can hold."""

import functools
from typing import TYPE_CHECKING, Any, Self, cast

import pedalboard

from diffbuf.plugin_bridge.processor import Processor, ProcessorPlugin
from diffbuf.plugin_bridge.vst3 import host, wrappers

# Type checkers should let it into containers, although the native base is added only in __new__.
if TYPE_CHECKING:
    _Native = pedalboard.Plugin
else:
    _Native = object


class PythonPlugin(ProcessorPlugin, _Native):
    """A plug-in that runs ``processor``, alone or in a container.

    pedalboard's containers run only native code. So wherever the bridge works, an instance is also a
    ``pedalboard.VST3Plugin``. Elsewhere it is a plain object, and those containers refuse it.
    """

    def __new__(cls, *arguments: Any, **options: Any) -> Self:
        if host.obstacle():
            wrappers.wrap_membership()
            return super().__new__(cls)
        wrappers.wrap_all()
        return cast(Self, pedalboard.VST3Plugin.__new__(_bridged_class(cast(type, cls))))

    def __init__(self, processor: Processor) -> None:
        super().__init__(processor)
        self._bridge_obstacle = host.obstacle()
        if self._bridge_obstacle is None:
            host.load(cast(pedalboard.VST3Plugin, self), self._processor)
            wrappers.admit(self)

    @property
    def bridge_obstacle(self) -> str | None:
        """Why pedalboard's own containers cannot hold this plug-in, or None if they can."""
        return self._bridge_obstacle

    if not TYPE_CHECKING:
        # VST3Plugin would look every attribute up among its parameters, of which there are none.
        __setattr__, __getattr__ = object.__setattr__, object.__getattribute__

    def _plain_class(self) -> type:
        """The class as it was written, without the native base."""
        return type(self).__bases__[0] if self._bridge_obstacle is None else type(self)

    def _clear(self) -> None:
        if self._bridge_obstacle is None:  # the host counts frames too, and resets the processor
            host.call_host(pedalboard.VST3Plugin.reset, self)
        else:
            super()._clear()


@functools.cache
def _bridged_class(cls: type) -> type:
    """``cls`` with the native base, under the same name."""
    if issubclass(cls, pedalboard.VST3Plugin):
        return cls
    members = {"__module__": cls.__module__, "__doc__": cls.__doc__}
    return type(cls.__name__, (cls, pedalboard.VST3Plugin), members)
