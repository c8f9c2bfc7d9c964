"""Runs one of pedalboard's native effects on (channels, frames), as a native container would.

The effect is put into a new ``pedalboard.Chain``, which guesses the layout only from what it has seen.
"""

import pkgutil

import numpy as np
import pedalboard

from diffbuf.runtime.dsp.arrays import Floats


def process_whole(plugin: pedalboard.Plugin, audio: Floats, sample_rate: float, buffer_size: int) -> Floats:
    """Process a whole recording, however few frames it has."""
    channels, frames = audio.shape
    if frames <= channels:  # the shorter axis would be taken for the channels
        audio = np.pad(audio, ((0, 0), (0, channels + 1 - frames)))
    return pedalboard.Chain([plugin])(audio, sample_rate, buffer_size)[:, :frames]


class NativeStream:
    """A new stream through ``plugin``, whose blocks may have any length up to ``buffer_size``.

    After a member with latency the first blocks are short. Unprepared, the plug-in could mistake their
    layout, and would lose its state when a longer one followed.
    """

    def __init__(
        self, plugin: pedalboard.Plugin, sample_rate: float, channels: int, buffer_size: int
    ) -> None:
        self.format = (sample_rate, channels)
        frames = max(buffer_size, channels + 1)
        # Behind a delay that swallows a full block, the plug-in learns its length and processes nothing.
        delay = pkgutil.resolve_name("pedalboard_native._internal.AddLatency")(frames)
        self._chain = pedalboard.Chain([delay, plugin])
        self._chain.reset()
        self.feed(np.zeros((channels, frames), np.float32), sample_rate, frames)
        del self._chain[0]

    def feed(self, block: Floats, sample_rate: float, buffer_size: int) -> Floats:
        # The base class's method has no wrapper, which a private chain of native plug-ins does not need.
        return pedalboard.Plugin.process(self._chain, block, sample_rate, buffer_size, reset=False)
