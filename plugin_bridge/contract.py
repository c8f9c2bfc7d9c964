"""pedalboard's ``process`` and ``reset`` contract, for plug-ins that are written in Python."""

import threading
import warnings
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np

from diffbuf.runtime.audio import to_channels_first, to_float32
from diffbuf.runtime.dsp.arrays import Audio, Floats
from diffbuf.runtime.shutdown import safe_at_exit

T = TypeVar("T")

SHORT_SECONDS = 0.6  # longer than a block of 8192 frames at 16 kHz, and shorter than a sentence


class PluginLike:
    """The base of objects that behave like a ``pedalboard.Plugin``.

    A subclass supplies the methods that raise NotImplementedError. Those that touch audio are called
    with the lock held.
    """

    is_effect = True
    is_instrument = False

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._channels: int | None = None
        self._frames_first = False

    @property
    def bridge_obstacle(self) -> str | None:
        """Why pedalboard's own containers cannot hold this object, or None if they can."""
        return "it is not a native plug-in"

    def process(
        self, input_array: Audio, sample_rate: float, buffer_size: int = 8192, reset: bool = True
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
        return self._call(input_array, sample_rate, buffer_size, reset)

    __call__ = process

    def reset(self) -> None:
        """Forget all audio so far, and its layout. Settings stay as they are."""
        self._locked(self._reset)

    def _feed(self, block: Floats, sample_rate: float, buffer_size: int) -> Floats:
        """Continue the stream with (channels, frames), and return the aligned output that is ready."""
        raise NotImplementedError

    def _process_whole(self, audio: Floats, sample_rate: float, buffer_size: int) -> Floats:
        """Begin a new stream with (channels, frames), and return as many frames, aligned."""
        raise NotImplementedError

    def _clear(self) -> None:
        """End the stream, and drop the audio that is held."""
        raise NotImplementedError

    def _is_due_a_warning(self, short_call: bool) -> bool:
        """Count one call, which may be a short one with ``reset=True``. Tell whether to warn of those."""
        raise NotImplementedError

    @safe_at_exit
    def _locked(self, function: Callable[..., T], /, *arguments: Any) -> T:
        """Call ``function`` while no other thread uses this plug-in."""
        with self._lock:
            return function(*arguments)

    def _call(self, audio: Audio, sample_rate: float, buffer_size: int, reset: bool) -> Floats:
        """The body of ``process``, which the wrappers of pedalboard's containers share."""
        if buffer_size < 1:
            raise ValueError(f"buffer_size must be at least 1, not {buffer_size}.")
        output = self._locked(self._process, audio, sample_rate, buffer_size, reset)
        if self._is_due_a_warning(reset and max(output.shape) < SHORT_SECONDS * sample_rate):
            warnings.warn(
                "Many short blocks in a row were each processed as a whole recording, which sounds choppy. "
                "If they are one stream, pass reset=False.",
                RuntimeWarning,
                stacklevel=3,
            )
        return output

    def _reset(self) -> None:
        self._clear()
        self._channels, self._frames_first = None, False

    def _process(self, audio: Audio, sample_rate: float, buffer_size: int, reset: bool) -> Floats:
        samples, restore_layout = self._to_channels_first(to_float32(audio))
        run = self._process_whole if reset else self._feed_in_blocks
        try:
            return restore_layout(np.ascontiguousarray(run(samples, sample_rate, buffer_size)))
        except BaseException:
            self._clear()  # the state may be half updated
            raise

    def _feed_in_blocks(self, audio: Floats, sample_rate: float, buffer_size: int) -> Floats:
        frames = audio.shape[1]
        if frames <= buffer_size:
            return self._feed(audio, sample_rate, buffer_size) if frames else audio
        blocks = (audio[:, start : start + buffer_size] for start in range(0, frames, buffer_size))
        return np.concatenate([self._feed(block, sample_rate, buffer_size) for block in blocks], axis=1)

    def _to_channels_first(self, audio: Floats) -> tuple[Floats, Callable[[Floats], Floats]]:
        if self._frames_first and audio.shape == (self._channels, self._channels):
            return audio.T, np.transpose  # a square block is laid out like the one before it
        try:
            block, restore_layout = to_channels_first(audio, self._channels)
        except ValueError as error:
            raise RuntimeError(str(error)) from None  # the type that pedalboard raises
        self._channels, self._frames_first = len(block), audio.ndim == 2 and block.shape != audio.shape
        return block, restore_layout
