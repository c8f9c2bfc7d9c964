"""The runtime's front end again in PyTorch, for whole batches on the training device."""

import math

import torch
from torch import Tensor
from torch.nn import functional as F

from diffbuf.runtime.dsp.front_end import FrontEnd
from diffbuf.runtime.dsp.level import LEVEL_FLOOR, LEVEL_RELEASE, LEVEL_TARGET


def stft(audio: Tensor, front_end: FrontEnd) -> Tensor:
    """(batch, frames, bins). Nothing is padded: as in mid-stream, every frame is full of audio."""
    frames = audio.unfold(1, front_end.n_fft, front_end.hop)
    spectra: Tensor = torch.fft.rfft(frames * _window(front_end, audio.device))
    return spectra


def inverse_stft(spectra: Tensor, front_end: FrontEnd) -> Tensor:
    """(batch, samples), from the first frame's centre to the last one's."""
    size, window = front_end.n_fft, _window(front_end, spectra.device)
    length = (spectra.shape[1] - 1) * front_end.hop + size
    frames = torch.fft.irfft(spectra, size) * window
    frames = torch.cat([frames, window.square().expand_as(frames[:1])])
    sums = F.fold(frames.mT, (1, length), (1, size), stride=(1, front_end.hop))[
        :, 0, 0, size // 2 : -(size // 2)
    ]
    return sums[:-1] / sums[-1]


def _window(front_end: FrontEnd, device: torch.device) -> Tensor:
    window = torch.hann_window(front_end.n_fft, device=device)
    return window if front_end.window == "hann" else window.sqrt()


def level_gain(spectra: Tensor, earlier_level: Tensor) -> Tensor:
    """The level tracker's gain, (batch, frames, 1), when it starts at ``earlier_level``, (batch, 1).

    The runtime also caps the level, to keep a stream inside the range that is trained here.
    """
    rms = spectra.abs().square().mean(2).sqrt().clamp_min(LEVEL_FLOOR)
    # With the release divided out, the level is a running maximum.
    release = torch.exp(math.log(LEVEL_RELEASE) * torch.arange(rms.shape[1], device=rms.device))
    level = torch.maximum((rms / release).cummax(1).values, earlier_level) * release
    return (LEVEL_TARGET / level)[..., None]


def compress(spectra: Tensor, front_end: FrontEnd) -> Tensor:
    """The network's input, (batch, 2, frames, bins). It is channels-last, which convolves faster."""
    if front_end.compression != "none":
        size = spectra.abs() + 1e-12
        compressed = size**front_end.exponent if front_end.compression == "exponent" else size.log1p()
        spectra = spectra * (front_end.factor * compressed / size)
    return torch.view_as_real(spectra).permute(0, 3, 1, 2)


def expand(compressed: Tensor, front_end: FrontEnd) -> Tensor:
    """The inverse of ``compress``."""
    parts = compressed.permute(0, 2, 3, 1)
    if front_end.compression != "none":
        size = (parts.square().sum(3, keepdim=True) + 1e-12).sqrt()
        scaled = size / front_end.factor
        full = scaled ** (1 / front_end.exponent) if front_end.compression == "exponent" else scaled.expm1()
        parts = parts * (full / size)
    return torch.view_as_complex(parts.contiguous())
