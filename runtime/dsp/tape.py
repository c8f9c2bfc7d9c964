"""A signal that grows at one end and is forgotten at the other."""

import numpy as np
from numpy.typing import DTypeLike


class Tape:
    """An array whose axis 1 is time, addressed by position in the whole stream.

    ``shape`` is that of its start, which is zeros and ends at position 0.
    What ``read`` returns never changes.
    """

    def __init__(self, shape: tuple[int, ...], dtype: DTypeLike = np.float32) -> None:
        self._store = np.zeros(shape, dtype)
        self._origin = self._start = -shape[1]  # the positions of the store's first entry, and the first kept
        self.end = 0

    def append(self, values: np.ndarray) -> None:
        count = values.shape[1]
        if self.end + count - self._origin > self._store.shape[1]:
            kept = self.read(self._start, self.end)
            self._store = np.empty((len(kept), 2 * kept.shape[1] + count, *kept.shape[2:]), kept.dtype)
            self._store[:, : kept.shape[1]], self._origin = kept, self._start
        at = self.end - self._origin
        self._store[:, at : at + count] = values
        self.end += count

    def read(self, start: int, stop: int) -> np.ndarray:
        assert self._start <= start <= stop <= self.end
        return self._store[:, start - self._origin : stop - self._origin]

    def forget(self, before: int) -> None:
        self._start = max(self._start, before)


def windows(signal: np.ndarray, size: int, hop: int) -> np.ndarray:
    """A view of (channels, samples) as (channels, windows, size)."""
    signal, count = np.ascontiguousarray(signal), (signal.shape[1] - size) // hop + 1
    strides = (signal.strides[0], hop * signal.itemsize, signal.itemsize)
    return np.ndarray((len(signal), count, size), signal.dtype, signal, strides=strides)
