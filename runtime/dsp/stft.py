"""The streaming STFT and its inverse, equal to torch's with ``center=True``, and the compression."""

import numpy as np

from diffbuf.runtime.dsp.arrays import Floats, Spectra
from diffbuf.runtime.dsp.front_end import FrontEnd
from diffbuf.runtime.dsp.tape import Tape, windows

_TINY = 1e-24


def window_of(front_end: FrontEnd) -> Floats:
    hann = np.hanning(front_end.n_fft + 1)[:-1]
    return (hann if front_end.window == "hann" else np.sqrt(hann)).astype(np.float32)


class Analysis:
    """The STFT of a stream. Frame k is centred on sample k * hop, and the start is reflected."""

    def __init__(self, front_end: FrontEnd, channels: int) -> None:
        self._size, self._hop, self._half = front_end.n_fft, front_end.hop, front_end.n_fft // 2
        self._window = window_of(front_end)
        self._padded = Tape((channels, 0))
        self.frames = 0

    def needed(self, frames: int) -> int:
        """The samples that complete this many frames, and the reflection before the first."""
        return max((frames - 1) * self._hop + self._size - self._half, self._half + 1)

    def push(self, samples: Floats) -> tuple[Floats, Spectra]:
        """The frames that (channels, samples) complete, of which there must be one, and their spectra."""
        if not self.frames:
            self._padded.append(samples[:, self._half : 0 : -1])
        self._padded.append(samples)
        frames = windows(self._padded.read(self.frames * self._hop, self._padded.end), self._size, self._hop)
        self.frames += frames.shape[1]
        self._padded.forget(self.frames * self._hop)
        return frames, np.fft.rfft(frames * self._window).astype(np.complex64, copy=False)


class Synthesis:
    """The inverse STFT of a stream, by weighted overlap-add."""

    def __init__(self, front_end: FrontEnd, channels: int) -> None:
        self._size, self._hop, self._half = front_end.n_fft, front_end.hop, front_end.n_fft // 2
        self._window = window_of(front_end)
        overlap = -(-self._size // self._hop)
        # Row n is the summed squared windows in the stream's hop n, and the last row in all later ones.
        self._weights = np.resize(np.pad(self._window**2, (0, self._hop)), (overlap, self._hop)).cumsum(0)
        self._weights = self._weights.clip(_TINY)
        self._tail = np.zeros((channels, overlap - 1, self._hop), np.float32)
        self.frames = 0

    def push(self, spectra: Spectra) -> Floats:
        """The (channels, samples) that these frames complete."""
        count, hop, waiting = spectra.shape[1], self._hop, self._tail.shape[1]
        frames = np.fft.irfft(spectra, self._size) * self._window
        sums = np.zeros((len(spectra), count + waiting, hop), np.float32)
        sums[:, :waiting] = self._tail
        for index in range(waiting + 1):
            part = frames[:, :, index * hop : (index + 1) * hop]
            sums[:, index : index + count, : part.shape[2]] += part
        first, self._tail = self.frames, sums[:, count:]
        self.frames += count
        weights = self._weights[-1 if first >= waiting else np.arange(first, self.frames).clip(max=waiting)]
        samples: Floats = (sums[:, :count] / weights).reshape(len(spectra), -1)
        return samples[:, max(0, self._half - first * hop) :]


def power_of(spectra: Spectra) -> Floats:
    return np.square(spectra.real) + np.square(spectra.imag)


def compress(spectra: Spectra, front_end: FrontEnd) -> Floats:
    """The network's view of (..., frames, bins): compressed, as (..., real and imaginary, frames, bins)."""
    parts = np.empty((*spectra.shape[:-2], 2, *spectra.shape[-2:]), np.float32)
    parts[..., 0, :, :], parts[..., 1, :, :] = spectra.real, spectra.imag
    if front_end.compression != "none":
        size = _magnitude(parts)
        compressed = size**front_end.exponent if front_end.compression == "exponent" else np.log1p(size)
        parts *= front_end.factor * compressed / size
    return parts


def expand(parts: Floats, front_end: FrontEnd) -> Spectra:
    """The inverse of ``compress``."""
    if front_end.compression != "none":
        size = _magnitude(parts)
        compressed = size / front_end.factor
        if front_end.compression == "exponent":
            full = compressed ** (1 / front_end.exponent)
        else:
            full = np.expm1(np.minimum(compressed, 40))  # the limit keeps float32 finite
        parts = np.multiply(parts, full / size)
    spectra = np.empty((*parts.shape[:-3], *parts.shape[-2:]), np.complex64)
    spectra.real, spectra.imag = parts[..., 0, :, :], parts[..., 1, :, :]
    return spectra


def _magnitude(parts: Floats) -> Floats:
    squares = np.square(parts)
    return np.asarray(np.sqrt(squares[..., :1, :, :] + squares[..., 1:, :, :] + _TINY))
