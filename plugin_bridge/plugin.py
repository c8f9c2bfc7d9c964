"""A pedalboard plug-in around any Python ``Processor``."""

import functools
from typing import TYPE_CHECKING, Any, Self, cast

import pedalboard

from diffbuf.plugin_bridge.contract import PluginLike
from diffbuf.plugin_bridge.vst3 import host
from diffbuf.plugin_bridge.vst3.abi import Processor
from diffbuf.runtime.dsp.arrays import Floats

# Type checkers should let it into containers, although the native base is added only in __new__.
if TYPE_CHECKING:
    _Native = pedalboard.Plugin
else:
    _Native = object


class _Counted:
    """Counts the frames since the last reset, whether they came directly or through a container."""

    def __init__(self, processor: Processor) -> None:
        self._processor = processor
        self.frames = 0

    def latency_samples(self, sample_rate: float, channels: int) -> int:
        return self._processor.latency_samples(sample_rate, channels)

    def process(self, block: Floats, sample_rate: float) -> Floats:
        self.frames += block.shape[1]
        return self._processor.process(block, sample_rate)

    def reset(self) -> None:
        self.frames = 0
        self._processor.reset()


class PythonPlugin(PluginLike, _Native):
    """Runs ``processor``, alone or in a container.

    pedalboard's containers run only native code. So wherever the bridge works, an instance is also a
    ``pedalboard.VST3Plugin``. Elsewhere it is a plain object, and those containers refuse it.
    """

    def __new__(cls, *arguments: Any, **options: Any) -> Self:
        if host.obstacle() or issubclass(cls, pedalboard.VST3Plugin):
            return super().__new__(cls)
        return cast(Self, pedalboard.VST3Plugin.__new__(_bridged(cast(type, cls))))

    def __init__(self, processor: Processor) -> None:
        super().__init__()
        self.bridge_obstacle = host.obstacle()
        self._counted = _Counted(processor)
        self._component = None
        if isinstance(self, pedalboard.VST3Plugin):
            self._component = host.load(self, self._counted)

    @property
    def _latency_is_fixed(self) -> bool:
        """Whether a native container has begun a stream, for which it asks the latency only once."""
        return self._component is not None and self._component.latency_reported

    def _feed(self, block: Floats, sample_rate: float, buffer_size: int) -> Floats:
        withheld = self._counted.latency_samples(sample_rate, len(block)) - self._counted.frames
        return self._counted.process(block, sample_rate)[:, max(withheld, 0) :]

    def _recover(self) -> None:
        """Start anew if a callback failed, since the bridge stays silent until then."""
        if self._component is not None and self._component.failed:
            self.reset()

    def _clear(self) -> None:
        if isinstance(self, pedalboard.VST3Plugin):
            host.call_host(pedalboard.VST3Plugin.reset, self)
        else:
            self._counted.reset()


@functools.cache
def _bridged(cls: type) -> type:
    members = {
        "__module__": cls.__module__,
        "__doc__": cls.__doc__,
        # VST3Plugin would look every attribute up among its parameters, of which there are none.
        "__setattr__": object.__setattr__,
        "__getattr__": object.__getattribute__,
    }
    return type(cls.__name__, (cls, pedalboard.VST3Plugin), members)
