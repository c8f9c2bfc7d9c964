"""What every container does on the Python side: lock all that is inside it, and run its members."""

import operator
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import numpy as np
import pedalboard

from diffbuf.plugin_bridge import native
from diffbuf.plugin_bridge.contract import PluginLike
from diffbuf.plugin_bridge.processor import ProcessorPlugin, TrackedProcessor
from diffbuf.runtime.dsp.arrays import Audio, Floats
from diffbuf.runtime.shutdown import safe_at_exit

T = TypeVar("T")
AnyPlugin = pedalboard.Plugin | PluginLike

_acquire, _release = operator.methodcaller("acquire"), operator.methodcaller("release")


class Group(PluginLike):
    """Plug-ins in series. A child is a Python plug-in, a group, or a native plug-in that holds no others.

    Whatever touches audio holds the locks of all that is inside. Every thread takes them in the same
    order, so groups may share members.
    """

    def __init__(self) -> None:
        super().__init__()
        self._children: tuple[AnyPlugin, ...] = ()
        self._native_streams: dict[AnyPlugin, native.NativeStream] = {}

    def _set_children(self, children: Iterable[AnyPlugin]) -> None:
        """Replace the children. Hold this group's own lock, and no other is needed."""
        self._children = tuple(children)
        for gone in self._native_streams.keys() - self._children:
            del self._native_streams[gone]

    def _parts(self) -> list[AnyPlugin]:
        """This group and everything inside it, at any depth."""
        parts: list[AnyPlugin] = [self]
        for child in self._children:
            parts += child._parts() if isinstance(child, Group) else (child,)
        return parts

    def _processors(self) -> list[TrackedProcessor]:
        """The processors of the Python plug-ins inside, at any depth."""
        return [part._processor for part in self._parts() if isinstance(part, ProcessorPlugin)]

    def _catch_up(self) -> None:
        """Update the children, if they can change without this group's knowledge."""

    @safe_at_exit
    def _locked(self, function: Callable[..., T], /, *arguments: Any) -> T:
        while True:
            parts = self._parts()
            locks = sorted([part._lock for part in parts if isinstance(part, PluginLike)], key=id)
            # Loops in C, because Ctrl-C could stop one in Python with a lock left held.
            held: list[object] = []
            release_all = map(_release, held)
            try:
                held.extend(filter(_acquire, locks))
                for part in parts:
                    if isinstance(part, Group):
                        part._catch_up()
                if parts == self._parts():  # or else a member came or went during the wait
                    return function(*arguments)
            finally:
                list(release_all)

    def _is_due_a_warning(self, short_call: bool) -> bool:
        due = False
        for child in self._children:
            if isinstance(child, PluginLike):
                due |= child._is_due_a_warning(short_call)
        return due

    def _process(self, audio: Audio, sample_rate: float, buffer_size: int, reset: bool) -> Floats:
        parts = self._parts()
        if len(set(map(id, parts))) < len(parts):
            raise RuntimeError("The same plug-in is in this chain twice. Create one for each place.")
        return super()._process(audio, sample_rate, buffer_size, reset)

    def _feed(self, block: Floats, sample_rate: float, buffer_size: int) -> Floats:
        for child in self._children:
            if block.size:
                block = self._feed_child(child, block, sample_rate, buffer_size)
        return block

    def _feed_child(self, child: AnyPlugin, block: Floats, sample_rate: float, buffer_size: int) -> Floats:
        if isinstance(child, PluginLike):
            return child._feed(block, sample_rate, buffer_size)
        stream = self._native_streams.get(child)
        if stream is None or stream.format != (sample_rate, len(block)):
            stream = self._native_streams[child] = native.NativeStream(
                child, sample_rate, len(block), buffer_size
            )
        return stream.feed(block, sample_rate, buffer_size)

    def _process_whole(self, audio: Floats, sample_rate: float, buffer_size: int) -> Floats:
        channels, frames = audio.shape
        # As in a stream, a plug-in that looks ahead hears how the ones before it ring out.
        tail_frames = sum(
            processor.latency_samples(sample_rate, channels) for processor in self._processors()
        )
        audio = np.pad(audio, ((0, 0), (0, tail_frames)))
        for child in self._children:
            audio = self._process_whole_child(child, audio, sample_rate, buffer_size)
        return audio[:, :frames]

    def _process_whole_child(
        self, child: AnyPlugin, audio: Floats, sample_rate: float, buffer_size: int
    ) -> Floats:
        if isinstance(child, PluginLike):
            return child._process_whole(audio, sample_rate, buffer_size)
        self._native_streams.pop(child, None)
        return native.process_whole(child, audio, sample_rate, buffer_size)

    def _clear(self) -> None:
        self._native_streams.clear()
        for child in self._children:
            child.reset()
