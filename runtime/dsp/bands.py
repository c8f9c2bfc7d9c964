"""Sums over bands of frequency and over time, for the parts that set gains by band."""

import numpy as np

from diffbuf.runtime.dsp.arrays import Floats


def triangles(positions: np.ndarray, centres: np.ndarray) -> Floats:
    """Overlapping bands, (bands, bins). Values at the centres, times this, are interpolated to the bins."""
    return np.array([np.interp(positions, centres, row) for row in np.eye(len(centres))], np.float32)


def averaging(bands: Floats) -> Floats:
    """The matrix, (bins, bands), that gives each band's mean. A band without bins gets zero."""
    return np.ascontiguousarray((bands / bands.sum(1, keepdims=True).clip(1e-6)).T)


def by_frame(values: np.ndarray, matrix: np.ndarray) -> np.ndarray:
    """``values @ matrix`` as one product for each frame. A larger one would start BLAS's threads."""
    return np.asarray((values[..., None, :] @ matrix)[..., 0, :])


class FadingSum:
    """The recursion h = keep * h + value along axis 1, continued from call to call. It starts at zero."""

    def __init__(self) -> None:
        self._last: np.ndarray | float = 0.0

    def __call__(self, values: np.ndarray, keep: np.ndarray | float) -> np.ndarray:
        """Each frame's h. ``keep`` is a number, or is shaped like ``values``, which are overwritten."""
        last, frames = self._last, values.swapaxes(0, 1)
        keeps = keep.swapaxes(0, 1) if isinstance(keep, np.ndarray) else [keep] * len(frames)
        for frame, share in zip(frames, keeps, strict=True):
            frame += share * last
            last = frame
        self._last = frames[-1] + 1e-25  # or silence would fade into denormal numbers, which are slow
        return values
