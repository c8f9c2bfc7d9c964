"""A plug-in with a known delay, and helpers for the tests of the effect and its bridge."""

import subprocess
import sys
import textwrap
from pathlib import Path

import numpy as np
import pedalboard
import pytest

from diffbuf.plugin_bridge.vst3.plugin import PythonPlugin

# On Linux, an entry stub that was not built is a failure.
needs_bridge = pytest.mark.skipif(sys.platform != "linux", reason="the VST3 bridge works only on Linux")

# Those that need no arguments.
BUILT_IN_EFFECTS = [
    kind
    for kind in vars(pedalboard).values()
    if isinstance(kind, type)
    and issubclass(kind, pedalboard.Plugin)
    and not issubclass(kind, pedalboard.PluginContainer | pedalboard.ExternalPlugin)
    and kind not in (pedalboard.Plugin, pedalboard.IIRFilter, pedalboard.Convolution)
]


class DelayLine:
    def __init__(self, milliseconds):
        self.milliseconds = milliseconds
        self.hook = lambda: None
        self.reset()

    def latency_samples(self, sample_rate, channels):
        return round(sample_rate * self.milliseconds / 1000)

    def process(self, block, sample_rate):
        self.hook()
        shape = (len(block), self.latency_samples(sample_rate, len(block)))
        if self.line.shape != shape:
            self.line = np.zeros(shape, np.float32)
        joined = np.concatenate([self.line, 0.5 * block], axis=1)
        output, self.line = np.split(joined, [block.shape[1]], axis=1)
        return output

    def reset(self):
        self.line = np.zeros(0)


class Halver(PythonPlugin):
    """Halves and delays its input, and calls ``line.hook`` for each block."""

    def __init__(self, milliseconds=20):
        self.line = DelayLine(milliseconds)
        super().__init__(self.line)


def noise(*shape):
    return 0.1 * np.random.default_rng(0).standard_normal(shape, np.float32)


def in_blocks(plugin, audio, sample_rate, sizes=(333,)):
    """Feed (..., frames) with reset=False, then silence, until all of it has come back."""
    frames = audio.shape[-1]
    padded = np.concatenate([audio, np.zeros((*audio.shape[:-1], 2 * int(sample_rate)), np.float32)], axis=-1)
    pieces, fed, done = [], 0, 0
    while done < frames:
        assert fed < padded.shape[-1], "the output stopped coming"
        size = sizes[len(pieces) % len(sizes)]
        pieces.append(plugin(padded[..., fed : fed + size], sample_rate, reset=False))
        fed, done = fed + size, done + pieces[-1].shape[-1]
    return np.concatenate(pieces, axis=-1)[..., :frames]


def script_command(code):
    """A command that runs ``code`` in a new interpreter, where a hang or a crash does no harm."""
    preamble = f"import sys; sys.path.insert(0, {str(Path(__file__).parent)!r})\n"
    return [sys.executable, "-c", preamble + textwrap.dedent(code)]


def run_script(code, env=None):
    result = subprocess.run(script_command(code), env=env, capture_output=True, text=True, timeout=90)
    assert result.returncode == 0, result.stderr
    return result
