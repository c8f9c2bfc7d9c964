"""A signal that grows at one end and is forgotten at the other."""

import numpy as np
from numpy.typing import DTypeLike


class Tape:
    """Rows addressed by their position in the whole stream. ``lead`` rows of zeros precede position 0."""

    def __init__(self, lead: int = 0, row: tuple[int, ...] = (), dtype: DTypeLike = np.float32) -> None:
        self._rows = np.zeros((lead, *row), dtype)
        self._start = -lead
        self.end = 0

    def append(self, rows: np.ndarray) -> None:
        self._rows = np.concatenate([self._rows, rows], dtype=self._rows.dtype)
        self.end += len(rows)

    def read(self, start: int, stop: int) -> np.ndarray:
        assert self._start <= start <= stop <= self.end
        return self._rows[start - self._start : stop - self._start]

    def forget(self, before: int) -> None:
        if before > self._start:
            self._rows = self.read(before, self.end)
            self._start = before
