"""The streaming STFT and its inverse, equal to torch's with ``center=True``, and the compression."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from diffbuf.runtime.dsp.arrays import Floats, Spectra
from diffbuf.runtime.dsp.front_end import FrontEnd
from diffbuf.runtime.dsp.tape import Tape

_TINY = 1e-12


def window_of(front_end: FrontEnd) -> Floats:
    hann = np.hanning(front_end.n_fft + 1)[:-1]
    return (hann if front_end.window == "hann" else np.sqrt(hann)).astype(np.float32)


class Analysis:
    """Cuts samples into frames. Frame k is centred on sample k * hop."""

    def __init__(self, front_end: FrontEnd) -> None:
        self._size, self._hop, self._half = front_end.n_fft, front_end.hop, front_end.n_fft // 2
        self._window = window_of(front_end)
        self._padded = Tape()
        self._frames = 0

    def needed(self, frames: int) -> int:
        """The samples that complete this many frames, and the reflection before the first."""
        return max((frames - 1) * self._hop + self._size - self._half, self._half + 1)

    def push(self, samples: Floats) -> tuple[Floats, Spectra]:
        """The new frames and their spectra. Each call must complete at least one."""
        if not self._frames:
            self._padded.append(samples[self._half : 0 : -1])
        self._padded.append(samples)
        signal = self._padded.read(self._frames * self._hop, self._padded.end)
        frames = sliding_window_view(signal, self._size)[:: self._hop]
        self._frames += len(frames)
        self._padded.forget(self._frames * self._hop)
        return frames, np.fft.rfft(frames * self._window).astype(np.complex64, copy=False)


class Synthesis:
    """Weighted overlap-add of spectra, and of one gain a frame, which becomes a smooth curve."""

    def __init__(self, front_end: FrontEnd) -> None:
        self._size, self._hop, self._skip = front_end.n_fft, front_end.hop, front_end.n_fft // 2
        self._window = window_of(front_end)
        self._weight = self._window**2
        self._overlap = -(-self._size // self._hop)
        self._tail = np.zeros((3, self._overlap - 1, self._hop), np.float32)

    def push(self, spectra: Spectra, gains: Floats) -> Floats:
        """The samples that these frames complete, and the gain at each: (2, samples)."""
        count, overlap = len(spectra), self._overlap
        frames = np.zeros((3, count, overlap * self._hop), np.float32)
        frames[0, :, : self._size] = np.fft.irfft(spectra, self._size) * self._window
        frames[1, :, : self._size] = gains[:, None] * self._weight
        frames[2, :, : self._size] = self._weight
        sums = np.zeros((3, count + overlap - 1, self._hop), np.float32)
        sums[:, : overlap - 1] = self._tail
        for part in range(overlap):
            sums[:, part : part + count] += frames[:, :, part * self._hop : (part + 1) * self._hop]
        self._tail = sums[:, count:]
        done = sums[:, :count].reshape(3, -1)[:, self._skip :]
        self._skip = max(0, self._skip - count * self._hop)
        return np.asarray(done[:2] / done[2])


def compress(spectra: Spectra, front_end: FrontEnd) -> Spectra:
    if front_end.compression == "none":
        return spectra
    size = np.abs(spectra) + _TINY
    compressed = size**front_end.exponent if front_end.compression == "exponent" else np.log1p(size)
    return np.asarray(spectra * (front_end.factor * compressed / size))


def expand(spectra: Spectra, front_end: FrontEnd) -> Spectra:
    if front_end.compression == "none":
        return spectra
    size = np.abs(spectra) + _TINY
    compressed = size / front_end.factor
    if front_end.compression == "exponent":
        return np.asarray(spectra * (compressed ** (1 / front_end.exponent) / size))
    return np.asarray(
        spectra * (np.expm1(np.minimum(compressed, 40)) / size)
    )  # the limit keeps float32 finite
