"""Checks callers' arrays, rates and channel counts, and finds an array's layout."""

import math
import operator
from collections.abc import Callable

import numpy as np

from diffbuf.runtime.dsp.arrays import Audio, Floats

MIN_RATE, MAX_RATE = 4_000, 384_000
MAX_CHANNELS = 32
MAX_SAMPLE = 32.0
"""30 dB over full scale. A larger sample is taken for a glitch."""


def check_rate(sample_rate: float) -> int:
    if not MIN_RATE <= sample_rate <= MAX_RATE:
        raise ValueError(f"The sample rate must be from {MIN_RATE} to {MAX_RATE} Hz, not {sample_rate}.")
    return round(sample_rate)


def check_channels(channels: int) -> int:
    if not 1 <= operator.index(channels) <= MAX_CHANNELS:
        raise ValueError(f"Audio must have from 1 to {MAX_CHANNELS} channels, not {channels}.")
    return channels


def to_float32(audio: Audio) -> Floats:
    if not isinstance(audio, np.ndarray):
        raise TypeError(f"Audio must be a NumPy array, not {type(audio).__name__}.")
    if audio.dtype == np.float32:
        return audio
    if audio.dtype.type not in (np.float32, np.float64):
        raise TypeError(
            f"Audio must be float32 or float64 with full scale at ±1, not {audio.dtype}. "
            "For 16-bit integers, pass audio / 32768."
        )
    with np.errstate(over="ignore"):
        return audio.astype(np.float32)


def to_channels_first(
    audio: Audio, channels_hint: int | None = None
) -> tuple[Floats, Callable[[Floats], Floats]]:
    """Audio as (channels, frames), and the function that puts a result back into the caller's layout.

    As in pedalboard, an axis of ``channels_hint`` is the channels, and otherwise the shorter axis is.
    """
    samples = to_float32(audio)
    if samples.ndim == 1:
        return samples[None], lambda out: out[0]
    if samples.ndim != 2:
        raise ValueError(f"Audio must be 1-D (mono) or 2-D, not of shape {samples.shape}.")
    rows, columns = samples.shape
    if channels_hint in (rows, columns):
        channels_first = rows == channels_hint
    elif rows == columns != 1:
        raise ValueError(
            f"Cannot tell channels from frames in audio of shape {samples.shape}. Pass more frames."
        )
    else:
        channels_first = (rows or math.inf) <= (columns or math.inf)  # an empty axis is the frames
    check_channels(rows if channels_first else columns)
    return (
        (samples, lambda out: out) if channels_first else (samples.T, lambda out: np.ascontiguousarray(out.T))
    )


def peak_of(audio: Floats) -> float:
    """The largest magnitude among the samples that a stream would accept."""
    size = np.abs(audio)
    return float(size.max(initial=0, where=size <= MAX_SAMPLE))
