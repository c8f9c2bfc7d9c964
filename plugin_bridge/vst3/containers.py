"""Makes pedalboard's own containers safe for plug-ins that call back into Python.

The containers assume native members, and no plug-in can mend the consequences from within:

- A callback's exception is lost, and the caller gets audio as if all were well.
- ``len(board)``, ``board[0]`` and ``board.reset()`` wait for a running ``board.process`` while they
  hold the GIL, which the callback needs. Both threads hang, and so does closing an ``AudioStream``.
- A container keeps only a member's native half, so ``board[0].mix = 0.5`` would set nothing.

``install`` therefore wraps their methods. Other plug-ins are processed exactly as before.
"""

import functools
import threading
import warnings
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import pedalboard
from pedalboard.io import AudioStream

from diffbuf.plugin_bridge.contract import PluginLike
from diffbuf.plugin_bridge.plugin import PythonPlugin
from diffbuf.plugin_bridge.vst3.host import call_host

Container = pedalboard.PluginContainer
Method = Callable[..., Any]


class _Shadow:
    """What Python keeps for a container: its members, and a lock that is awaited without the GIL."""

    def __init__(self, container: Container) -> None:
        self.members = list(Container.__iter__(container))
        self._lock = threading.RLock()


_shadows: dict[int, _Shadow] = {}
_audio_streams: weakref.WeakSet[AudioStream] = weakref.WeakSet()


def install() -> None:
    """Wrap the methods. Call this once."""
    wrappers: list[tuple[type, str, Callable[[Method], Method]]] = [
        (Container, "process __call__", _processing),
        (Container, "reset", _resetting),
        (Container, "__getitem__ __len__ __contains__", _reading),
        (Container, "__setitem__ __delitem__ insert append remove", _changing),
        (pedalboard.Chain, "__init__", _creating),
        (pedalboard.Mix, "__init__", _creating),
        (AudioStream, "__init__", _streaming),
    ]
    for owner, names, wrap in wrappers:
        for name in names.split():
            method = getattr(owner, name)
            setattr(owner, name, functools.wraps(method)(wrap(method)))
    plugins = vars(AudioStream)["plugins"]
    setattr(AudioStream, "plugins", plugins.setter(_streaming(plugins.fset)))  # noqa: B010


def python_plugins(plugins: Iterable[object]) -> list[PythonPlugin]:
    """The Python plug-ins among ``plugins`` and inside their native containers."""
    return [part for part in _walk(plugins) if isinstance(part, PythonPlugin)]


def _shadow(container: Container) -> _Shadow:
    if id(container) not in _shadows:
        _shadows.setdefault(id(container), _Shadow(container))
        weakref.finalize(container, _shadows.pop, id(container), None).atexit = False
    return _shadows[id(container)]


def _walk(plugins: Iterable[object]) -> list[Any]:
    """The containers and Python plug-ins among ``plugins``, at any depth."""
    parts: list[Any] = []
    for plugin in plugins:
        if isinstance(plugin, PluginLike):
            parts.append(plugin)
        elif isinstance(plugin, Container):
            parts += [plugin, *_walk(_shadow(plugin).members)]
    return parts


def _with_locks(parts: list[Any], function: Method, /, *arguments: Any, **options: Any) -> Any:
    """Call ``function`` while holding every lock that its native code is going to take."""
    held = []
    try:
        for part in sorted(parts, key=id):  # one order for all threads
            lock = part._lock if isinstance(part, PluginLike) else _shadow(part)._lock
            lock.acquire()
            held.append(lock)
        return function(*arguments, **options)
    finally:
        for lock in held:
            lock.release()


def _processing(method: Method) -> Method:
    def process(
        self: Container, input_array: Any, sample_rate: float, buffer_size: int = 8192, reset: bool = True
    ) -> Any:
        parts = _walk([self])
        for part in parts:
            if not reset and isinstance(part, pedalboard.Mix):
                _check_branches(part)
        try:
            return _with_locks(parts, call_host, method, self, input_array, sample_rate, buffer_size, reset)
        except BaseException:
            for plugin in python_plugins([self]):
                plugin._recover()
            raise

    return process


def _resetting(method: Method) -> Method:
    return lambda self: _with_locks(_walk([self]), call_host, method, self)


def _reading(method: Method) -> Method:
    return lambda self, *arguments, **options: _with_locks([self], method, self, *arguments, **options)


def _changing(method: Method) -> Method:
    def change(self: Container, *arguments: Any, **options: Any) -> None:
        newcomers = [*arguments, *options.values()]
        _check_members(newcomers)
        if any(part is self for part in _walk(stream.plugins for stream in _audio_streams)):
            _check_streamed(newcomers)
        shadow = _shadow(self)
        with shadow._lock:
            method(self, *arguments, **options)
            shadow.members = list(Container.__iter__(self))

    return change


def _creating(method: Method) -> Method:
    def create(self: Container, plugins: Any = ()) -> None:
        if isinstance(plugins, Sequence):
            _check_members(plugins)
        method(self, plugins)
        _shadow(self)

    return create


def _streaming(method: Method) -> Method:
    def stream(self: AudioStream, *arguments: Any, **options: Any) -> None:
        _check_streamed([*arguments, *options.values()])
        method(self, *arguments, **options)
        _audio_streams.add(self)

    return stream


def _check_members(plugins: Iterable[object]) -> None:
    for plugin in plugins:
        if isinstance(plugin, PluginLike) and not isinstance(plugin, pedalboard.Plugin):
            raise TypeError(
                f"pedalboard's own containers cannot hold this {type(plugin).__name__}, because "
                f"{plugin.bridge_obstacle}. Use diffbuf.plugin_bridge.Chain in place of Pedalboard."
            )


def _check_streamed(plugins: Iterable[object]) -> None:
    for plugin in python_plugins(plugins):
        raise TypeError(
            f"AudioStream cannot run a {type(plugin).__name__}: it can hang when it closes. "
            "Use diffbuf.plugin_bridge.Live(board) instead."
        )


def _check_branches(mix: pedalboard.Mix) -> None:
    if len({len(python_plugins([branch])) for branch in _shadow(mix).members}) > 1:
        warnings.warn(
            "With reset=False, pedalboard's Mix does not align branches whose latencies differ. "
            "To blend in the dry signal, use the effect's own mix option instead.",
            RuntimeWarning,
            stacklevel=3,
        )
