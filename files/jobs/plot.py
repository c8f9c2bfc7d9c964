"""The before-and-after picture, gathered block by block in constant memory."""

from pathlib import Path

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from diffbuf.runtime.atomic import naming_errors
from diffbuf.runtime.dsp.arrays import Floats

PICTURES = (".png", ".jpg", ".jpeg", ".svg", ".pdf")
COLUMNS = 2048
RANGE_DB = 70


class Spectrogram:
    """Power over time and frequency. Whenever the columns run out, neighbours merge in pairs."""

    def __init__(self, sample_rate: int) -> None:
        self.sample_rate = sample_rate
        self.frames = 0
        self._window = np.hanning(2 ** round(np.log2(0.025 * sample_rate))).astype(np.float32)
        self._hop = len(self._window) // 4
        self._rest: Floats | None = None
        self._power = np.zeros((COLUMNS, len(self._window) // 2 + 1), np.float32)
        self._spectra = 0
        self._per_column = 1

    def add(self, block: Floats) -> None:
        size = len(self._window)
        if self._rest is None:
            self._rest = np.zeros((len(block), size - 1), np.float32)
        self.frames += block.shape[1]
        audio = np.concatenate([self._rest, block.clip(-4, 4)], axis=1)
        count = max((audio.shape[1] - size) // self._hop + 1, 0)
        self._rest = audio[:, count * self._hop :].copy()
        while self._spectra + count > COLUMNS * self._per_column:
            merged = self._power[0::2] + self._power[1::2]
            self._power = np.concatenate([merged, np.zeros_like(merged)])
            self._per_column *= 2
        for start in range(0, count, 256):
            pieces = sliding_window_view(audio, size, axis=1)[:, :: self._hop][:, start : start + 256]
            power = (np.abs(np.fft.rfft(pieces * self._window)) ** 2).mean(axis=0)
            np.add.at(self._power, (self._spectra + np.arange(len(power))) // self._per_column, power)
            self._spectra += len(power)

    def decibels(self) -> NDArray[np.float32]:
        """(bins, columns), where a full-scale sine reaches 0 dB."""
        counts = np.diff([*range(0, self._spectra, self._per_column), self._spectra])
        power = self._power[: len(counts)].T / counts / (self._window.sum() / 2) ** 2
        return np.asarray(10 * np.log10(power + 1e-14), np.float32)


def draw(before: Spectrogram, after: Spectrogram, path: Path, scratch: Path) -> None:
    """Save both spectrograms on one colour scale to ``scratch``, in the format that ``path`` names."""
    from matplotlib.figure import Figure  # slow to import, and large

    seconds = before.frames / before.sample_rate
    unit, length = ("s", seconds) if seconds < 300 else ("min", seconds / 60)
    loudest = max(float(before.decibels().max()) - 5, -60)
    figure = Figure(figsize=(10, 5), layout="constrained")
    panels = figure.subplots(2, sharex=True)
    for panel, title, spectrogram in zip(panels, ("Before", "After"), (before, after), strict=True):
        image = panel.imshow(
            spectrogram.decibels(),
            origin="lower",
            aspect="auto",
            extent=(0, length, 0, before.sample_rate / 2000),
            cmap="magma",
            interpolation_stage="data",  # colouring first takes far more memory
            vmin=loudest - RANGE_DB,
            vmax=loudest,
        )
        panel.set_title(title, loc="left")
        panel.set_ylabel("Frequency (kHz)")
    panels[-1].set_xlabel(f"Time ({unit})")
    figure.colorbar(image, ax=panels, label="Level (dBFS)", pad=0.015, aspect=30)
    with naming_errors(path):
        figure.savefig(scratch, format=path.suffix[1:].lower(), dpi=120)
