"""The range of each channel of the tensors that int8 rounds: stored in a model file, or measured."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import cast

import numpy as np
import onnxruntime as ort

from diffbuf.runtime.backends.graph import Graph
from diffbuf.runtime.backends.int8 import quantise
from diffbuf.runtime.backends.network import State, session_options
from diffbuf.runtime.config import ModelConfig
from diffbuf.runtime.dsp.arrays import Floats
from diffbuf.runtime.dsp.level import LEVEL_TARGET
from diffbuf.runtime.dsp.stft import compress
from diffbuf.runtime.model_file import RANGES_KEY, ModelFile

Ranges = dict[str, Floats]
"""For each tensor, the lowest and the highest value of its channels, (2, channels)."""

_SYNTHETIC_BLOCKS = 24


@dataclass(frozen=True)
class _RecorderState(State):
    tensors: dict[str, np.ndarray]


class RangeRecorder:
    """A float32 ``Network`` that widens ``ranges`` by all that it computes."""

    device, precision = "cpu", "fp32"

    def __init__(self, graph: Graph, ranges: Ranges) -> None:
        def note(name: str) -> Floats:
            return ranges.setdefault(name, np.zeros((2, graph.types[name].shape[1] or 0), np.float32))

        quantise(graph.copy(), note)  # only to learn which tensors it asks about
        self._graph, self._ranges = graph, ranges
        self._outputs = list(dict.fromkeys(["out", *graph.state.values(), *ranges]))
        model = graph.serialise(graph.nodes, ["x", "y", *graph.state], self._outputs)
        self._session = ort.InferenceSession(model, session_options(), ["CPUExecutionProvider"])

    def start(self, channels: int) -> State:
        return _RecorderState(self._graph.starting_state())

    def plan(self, waiting: int, done: int) -> tuple[int, int]:
        return 1, 1

    def run(
        self, x: Sequence[Floats], y: Sequence[Floats], states: Sequence[State], calls: int = 1
    ) -> list[tuple[Floats, State]]:
        results: list[tuple[Floats, State]] = []
        for x_row, y_row, state in zip(x, y, states, strict=True):
            feed = {"x": x_row[None], "y": y_row[None], **cast(_RecorderState, state).tensors}
            tensors = dict(zip(self._outputs, self._session.run(self._outputs, feed), strict=True))
            for name, (low, high) in self._ranges.items():
                np.minimum(low, tensors[name].min((0, 2, 3)), out=low)
                np.maximum(high, tensors[name].max((0, 2, 3)), out=high)
            after = {old: tensors[new] for old, new in self._graph.state.items()}
            results.append((tensors["out"][0], _RecorderState(after)))
        return results


def ranges_of(file: ModelFile, graph: Graph) -> Ranges:
    """The ranges that the file stores, or else those of ``graph`` on synthetic spectra."""
    if stored := file.metadata.get(RANGES_KEY):
        return {name: np.array(values, np.float32) for name, values in json.loads(stored).items()}
    if file.config.front_end.level != "tracker":
        raise ValueError(
            "precision='int8' needs a model with a level tracker, or one that was exported with --calibrate."
        )
    ranges: Ranges = {}
    recorder = RangeRecorder(graph, ranges)
    for index, y in enumerate(_synthetic_blocks(file.config)):
        if index % 4 == 0:
            state = recorder.start(1)
        ((_, state),) = recorder.run([y], [y], [state])
    # So little input says nothing about single channels.
    return {
        name: np.array([[low.min()], [high.max()]]).repeat(len(low), 1)
        for name, (low, high) in ranges.items()
    }


def ranges_to_json(ranges: Ranges) -> str:
    rounded = {name: [[float(f"{v:.3g}") for v in row] for row in values] for name, values in ranges.items()}
    return json.dumps(rounded, separators=(",", ":"))


def _synthetic_blocks(config: ModelConfig) -> Iterator[Floats]:
    """Inputs that span the range of speech and noise. The level tracker keeps real input inside it."""
    rng, frames, bins = (
        np.random.default_rng(0),
        np.arange(config.call_frames),
        np.arange(config.front_end.bins),
    )
    for block in range(_SYNTHETIC_BLOCKS):
        harmonics = np.cos(np.pi * bins / rng.uniform(3, 9)) ** 8 / (1 + bins / 12) ** rng.uniform(0, 3)
        syllable = np.sin(frames / 3 + rng.uniform(0, 7)).clip(0)[:, None] ** 2
        size = harmonics * syllable + 10 ** rng.uniform(-3, 0) / (1 + bins) ** rng.uniform(0, 1.5)
        size *= LEVEL_TARGET / np.sqrt(np.square(size).mean(1).max()) * (1, 0.3, 1, 0.03)[block % 4]
        spectra = (size * np.exp(2j * np.pi * rng.random(size.shape))).astype(np.complex64)
        yield compress(spectra, config.front_end)
