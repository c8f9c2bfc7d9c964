"""pedalboard's ``process`` and ``reset`` contract, for plug-ins that are written in Python."""

import threading
from collections.abc import Callable
from typing import Any, NoReturn

import numpy as np
from numpy.typing import NDArray

from diffbuf.runtime.audio import to_channels_first, to_float32
from diffbuf.runtime.dsp.arrays import Floats


class PluginLike:
    """Behaves like a ``pedalboard.Plugin``. A subclass supplies ``_feed`` and ``_clear``."""

    is_effect = True
    is_instrument = False
    bridge_obstacle: str | None = "it is not a native plug-in"
    """Why pedalboard's own containers cannot hold this object, or None if they can."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._channels: int | None = None
        self._frames_first = False

    def process(
        self,
        input_array: NDArray[np.floating[Any]],
        sample_rate: float,
        buffer_size: int = 8192,
        reset: bool = True,
    ) -> Floats:
        """Run audio through the plug-in, and return it as float32 in the same layout.

        Args:
            input_array: float32 or float64 samples in ±1. 1-D is mono; otherwise the shorter axis,
                or the one that matches the previous call, holds the channels.
            sample_rate: In Hz.
            buffer_size: The most frames that are processed at once.
            reset: True takes the input for a whole recording, and returns all of it, aligned.
                **Pass False for the blocks of a stream.** The first blocks then come back short by
                the latency; feed that much silence at the end to get the rest.
        """
        if buffer_size < 1:
            raise ValueError(f"buffer_size must be at least 1, not {buffer_size}.")
        with self._lock:
            audio, restore = self._to_channels_first(to_float32(input_array))
            try:
                return restore(self._run(audio, sample_rate, buffer_size, reset))
            except BaseException:
                self._clear()  # the state may be half updated
                raise

    __call__ = process

    def reset(self) -> None:
        """Forget all audio so far, and its layout. Settings stay as they are."""
        with self._lock:
            self._clear()
            self._channels, self._frames_first = None, False

    def __reduce__(self) -> NoReturn:
        raise TypeError(f"A {type(self).__name__} cannot be copied or pickled. Create another one instead.")

    def _feed(self, block: Floats, sample_rate: float, buffer_size: int) -> Floats:
        """Continue the stream with (channels, frames), and return the aligned output that is ready."""
        raise NotImplementedError

    def _clear(self) -> None:
        raise NotImplementedError

    def _run(self, audio: Floats, sample_rate: float, buffer_size: int, reset: bool) -> Floats:
        channels, frames = audio.shape
        if reset:
            self._clear()
        elif frames <= buffer_size:
            return self._feed(audio, sample_rate, buffer_size) if frames else audio
        output = np.empty((channels, frames), np.float32)
        fed = done = 0
        while fed < frames or (reset and done < frames):
            block = audio[:, fed : fed + buffer_size]
            if fed >= frames:
                block = np.zeros((channels, min(fed - done, buffer_size)), np.float32)
            ready = self._feed(block, sample_rate, buffer_size)[:, : frames - done]
            output[:, done : done + ready.shape[1]] = ready
            fed, done = fed + block.shape[1], done + ready.shape[1]
        return output[:, :done]

    def _to_channels_first(self, audio: Floats) -> tuple[Floats, Callable[[Floats], Floats]]:
        if self._frames_first and audio.shape == (self._channels, self._channels):
            return audio.T, np.transpose  # a square block is laid out like the one before it
        try:
            block, restore = to_channels_first(audio, self._channels)
        except ValueError as error:
            raise RuntimeError(str(error)) from None  # the type that pedalboard raises
        self._channels, self._frames_first = len(block), audio.ndim == 2 and block.shape != audio.shape
        return block, restore
