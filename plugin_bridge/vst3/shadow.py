"""The Python side of pedalboard's own containers."""

import contextlib
import functools
import inspect
import weakref
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import pedalboard

from diffbuf.plugin_bridge.contract import PluginLike
from diffbuf.plugin_bridge.group import AnyPlugin, Group
from diffbuf.plugin_bridge.processor import ProcessorPlugin
from diffbuf.plugin_bridge.vst3.host import call_host
from diffbuf.runtime.dsp.arrays import Audio, Floats


class Shadow(Group):
    """The group that stands for one native container, for as long as that lives.

    It keeps the members' Python objects alive, which the container does not. The container does the
    processing, except where it holds both a Python plug-in and a ``Mix``, or is itself inside a group
    that runs in Python.
    """

    def __init__(self, container: Any) -> None:
        super().__init__()
        # A container that is older than a wrapper may be in a method that went around it.
        self.may_change_unseen = self.may_run_unseen = True
        self._container = weakref.ref(container, functools.partial(_shadows.pop, id(container)))
        self._kept_container: object = None
        self._members: tuple[AnyPlugin | None, ...] = ()

    def _read_members(self) -> None:
        """Copy the container's members. Hold the lock, since a native iterator survives no change."""
        container = self._container()
        members = () if container is None else tuple(_native("__iter__")(container))
        if members != self._members:
            self._set_children(map(as_child, members))
            self._members = members

    def after_change(self) -> None:
        """Take note of a change to the members. Hold the lock."""
        self._read_members()
        # An old container may be inside another that has no shadow yet. Nothing would keep it alive there.
        needed = self.may_change_unseen and any(isinstance(c, PluginLike) for c in self._children)
        self._kept_container = self._container() if needed else None

    def wait_for_unwrapped_calls(self) -> None:
        """Let the calls finish that began before the wrapping, and so hold only the native locks."""
        # This one queues up behind them, and fails on its sample rate before it touches the container.
        members: list[Any] = [pedalboard.MP3Compressor(), self._container()]
        with contextlib.suppress(ValueError, RuntimeError):
            self._locked(_native("process"), pedalboard.Chain(members), np.zeros(1, np.float32), 1, 1, False)

    def _catch_up(self) -> None:
        if self.may_change_unseen:
            self._read_members()

    def _process(self, audio: Audio, sample_rate: float, buffer_size: int, reset: bool) -> Floats:
        parts = self._parts()
        plugins = [part for part in parts if isinstance(part, ProcessorPlugin)]
        if plugins and MixShadow in map(type, parts):
            return super()._process(audio, sample_rate, buffer_size, reset)
        try:
            process: Callable[..., Floats] = _native("process")
            return call_host(process, self._container(), audio, sample_rate, buffer_size, reset)
        except BaseException:
            for plugin in plugins:
                if plugin._processor.failed:  # it would stay silent
                    plugin.reset()
            raise

    def _feed_child(self, child: AnyPlugin, block: Floats, sample_rate: float, buffer_size: int) -> Floats:
        if isinstance(child, ProcessorPlugin):
            child._processor.latency_is_fixed = True  # as it would be if the container ran it
        return super()._feed_child(child, block, sample_rate, buffer_size)

    def _clear(self) -> None:
        if self.may_run_unseen:  # the native reset takes no lock, and a running call would never end
            self.wait_for_unwrapped_calls()
        call_host(_native("reset"), self._container())
        for part in self._parts():
            if isinstance(part, Shadow):
                part._forget_stream()

    def _forget_stream(self) -> None:
        """Drop the state that is kept on this side."""
        self._native_streams.clear()


class MixShadow(Shadow):
    """The shadow of a ``Mix``, which adds up its branches in step.

    Between two calls, the native one drops what a branch has put out ahead of the others. Here that
    waits in a queue. Every branch compensates its own latency, so the queues begin at the same sample.
    """

    def __init__(self, container: Any) -> None:
        super().__init__(container)
        self._queues: list[Floats] = []
        self._left_at: object = None
        """The ``_position`` after the latest block."""

    def _feed(self, block: Floats, sample_rate: float, buffer_size: int) -> Floats:
        if self._left_at != self._position(sample_rate, len(block)):
            self._clear()
            self._queues = [block[:, :0]] * len(self._children)
        queues = [
            np.concatenate([queue, self._feed_child(branch, block, sample_rate, buffer_size)], axis=1)
            for queue, branch in zip(self._queues, self._children, strict=True)
        ]
        ready_frames = min((queue.shape[1] for queue in queues), default=block.shape[1])
        self._queues = [queue[:, ready_frames:] for queue in queues]
        self._left_at = self._position(sample_rate, len(block))
        silence = np.zeros((len(block), ready_frames), np.float32)
        return sum((queue[:, :ready_frames] for queue in queues), silence)

    def _process_whole(self, audio: Floats, sample_rate: float, buffer_size: int) -> Floats:
        self._left_at = None
        outputs = (
            self._process_whole_child(branch, audio, sample_rate, buffer_size) for branch in self._children
        )
        return sum(outputs, np.zeros_like(audio))

    def _position(self, sample_rate: float, channels: int) -> object:
        """All that must be as the last block left it, or else the branches are out of step."""
        progress = [(processor.resets, processor.frames) for processor in self._processors()]
        return sample_rate, channels, self._parts()[1:], progress

    def _forget_stream(self) -> None:
        super()._forget_stream()
        self._left_at = None


# Each removes itself when its container dies. weakref.finalize would stop doing so during atexit handlers.
_shadows: dict[int, Shadow] = {}


def shadow_of(container: Any) -> Shadow:
    """The container's shadow, which is made at the first request."""
    key = id(container)
    if key not in _shadows:
        kind = MixShadow if isinstance(container, pedalboard.Mix) else Shadow
        _shadows.setdefault(key, kind(container))
    return _shadows[key]


def as_child(member: AnyPlugin | None) -> AnyPlugin:
    """What stands for a container's member among the children of a group."""
    if member is None:  # pedalboard lets audio pass through it
        return Group()
    return shadow_of(member) if isinstance(member, pedalboard.PluginContainer) else member


def parts_of(plugin: Any) -> list[AnyPlugin]:
    """``plugin`` and everything inside it, at any depth. Groups stand for the containers."""
    child = as_child(plugin)
    return child._locked(child._parts) if isinstance(child, Group) else [child]


def python_plugins_in(plugins: Iterable[object]) -> list[ProcessorPlugin]:
    """The Python plug-ins among ``plugins``, and inside them."""
    return [part for plugin in plugins for part in parts_of(plugin) if isinstance(part, ProcessorPlugin)]


@functools.cache
def _native(name: str) -> Any:
    """A method of the containers as pedalboard defines it, without our wrapper."""
    return inspect.unwrap(getattr(pedalboard.PluginContainer, name))
