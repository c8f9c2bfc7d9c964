"""A stand-in for ``pedalboard.Pedalboard`` that needs no bridge."""

import copy
from collections.abc import Callable, Iterable, Iterator, MutableSequence
from typing import Any, Self

from diffbuf.plugin_bridge.copying import picklable
from diffbuf.plugin_bridge.group import AnyPlugin, Group
from diffbuf.plugin_bridge.vst3 import wrappers
from diffbuf.plugin_bridge.vst3.shadow import as_child


class Chain(Group, MutableSequence[AnyPlugin]):
    """Plug-ins in series: a list that processes audio, like ``pedalboard.Pedalboard``.

    It holds pedalboard's plug-ins and containers, Python effects and other chains, on every platform
    and whichever thread made them. pedalboard's own containers cannot hold it.

    A copy, or a pickled chain, has new members with the same settings and a fresh state.
    """

    def __init__(self, plugins: Iterable[AnyPlugin] | None = None) -> None:
        wrappers.wrap_membership()
        super().__init__()
        self._members: list[AnyPlugin] = []  # replaced, never changed, so that reading needs no lock
        self.extend(plugins or ())

    def __len__(self) -> int:
        return len(self._members)

    def __iter__(self) -> Iterator[AnyPlugin]:
        return iter(self._members)

    def __reversed__(self) -> Iterator[AnyPlugin]:
        return reversed(self._members)

    def __getitem__(self, index: Any) -> Any:
        return self._members[index]

    def __setitem__(self, index: Any, value: Any) -> None:
        # An iterator is read first, because it may wait for other locks.
        self._edit(list.__setitem__, index, list(value) if isinstance(index, slice) else value)

    def __delitem__(self, index: Any) -> None:
        self._edit(list.__delitem__, index)

    def insert(self, index: int, value: AnyPlugin) -> None:
        self._edit(list.insert, index, value)

    # MutableSequence would do these in several steps, between which another thread could change the chain.

    def append(self, value: AnyPlugin) -> None:
        self._edit(list.append, value)

    def pop(self, index: int = -1) -> Any:
        return self._edit(list.pop, index)

    def remove(self, value: AnyPlugin) -> None:
        self._edit(list.remove, value)

    def reverse(self) -> None:
        self._edit(list.reverse)

    def __repr__(self) -> str:
        return f"<diffbuf.plugin_bridge.Chain of {self._members}>"

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), ([picklable(member) for member in self],)

    def __copy__(self) -> Self:
        return copy.deepcopy(self)  # two chains with the same members would share one stream

    def _edit(self, list_method: Callable[..., Any], *arguments: Any) -> Any:
        """Apply a method of ``list`` to the members, in one step and only if the outcome is valid."""
        with self._lock:
            members = self._members.copy()
            result = list_method(members, *arguments)
            for member in members:
                if not isinstance(member, AnyPlugin) or not member.is_effect:
                    raise TypeError(f"A chain holds effect plug-ins, not {member!r}.")
            self._members = members
            self._set_children(map(as_child, members))
            return result
