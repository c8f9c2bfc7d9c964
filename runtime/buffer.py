"""The Diffusion Buffer: frames enter noisy, and each network call moves all of them one reverse step.

A *frame* is one spectrum. A *step* lets m new frames in and pushes the oldest m out. The buffer's B frames
are a *block*, and a *call* of the network computes one. Here B is 8, m is 2 and the look-ahead d is 1::

    frame    0 1 2 3 4 5 6 7 8 9 a b c d e f
    call 3  [. . . . . * * .]                  * is emitted: the m frames that end d before the newest
    call 4      [. . . . . * * .]
    call 5          [. . . . . * * .]          diffusion time rises from left to right, so a frame
    call 6              [. . . . . * * .]      is less noisy in each call than in the one before
    call 7                  [. . . . . * * .]  takes its state from call 3, which saw the block before

So B / m chains of state are used in turn. A window model has no state: its block is K frames, the buffer
after K - B finished ones. With m = B nothing is fed back, and one call may compute several blocks.

Frames are (2, frames, bins) here: the real part, then the imaginary one.
"""

import copy
import math
from collections import defaultdict, deque
from collections.abc import Sequence
from typing import Self

import numpy as np

from diffbuf.runtime.backends.network import Network, State
from diffbuf.runtime.config import ModelConfig
from diffbuf.runtime.dsp.arrays import Floats, Spectra
from diffbuf.runtime.dsp.tape import Tape

_FRAMES_AT_ONCE = 16384  # over all signals, which bounds the working memory


class Noise:
    """Circular complex Gaussian draws of unit power."""

    def __init__(self, seed: int) -> None:
        self._seed = seed
        self._generator: np.random.Generator | None = None  # importing numpy.random takes a while

    def __call__(self, shape: tuple[int, ...]) -> Spectra:
        self._generator = self._generator or np.random.default_rng(self._seed)
        parts = self._generator.standard_normal((*shape, 2), np.float32) * np.float32(math.sqrt(0.5))
        return parts.view(np.complex64)[..., 0]

    def like(self, frames: Floats) -> Floats:
        draws = self(frames.shape[1:])
        return np.array([draws.real, draws.imag], np.float32)


class ReverseStep:
    """The arithmetic before and after a network call. It holds no signal, so streams share it."""

    def __init__(self, config: ModelConfig, frames_per_step: int, noise_scale: float) -> None:
        self.config, self.frames_per_step = config, frames_per_step
        sde, times = config.sde, config.schedule(frames_per_step)[:, None]
        self.stochastic = noise_scale > 0 and config.step != "predictive"
        self._std = (noise_scale * sde.std(times) if self.stochastic else 0 * times).astype(np.float32)
        self._mean_factor = sde.mean_factor(times).astype(np.float32)
        # Euler-Maruyama. The history has a step of zero, and the frame that finishes gets no noise.
        step = np.diff(times, axis=0, prepend=0)
        self._score_gain = (sde.diffusion(times) ** 2 * step).astype(np.float32)
        self._drift = (sde.drift(times) * step).astype(np.float32)
        self._step_std = (noise_scale * sde.diffusion(times) * np.sqrt(step)).astype(np.float32)
        self._step_std[config.history_frames] = 0

    def prepare(self, estimate: Floats, noisy: Floats, entered: int, noise: Noise) -> Floats:
        """The network's input x. ``estimate`` ends in the new noisy frames, ``entered`` in all."""
        config, std, shape = self.config, self._std, noisy.shape
        estimate, noisy = (
            frames.reshape(2, -1, config.call_frames, shape[2]) for frames in (estimate, noisy)
        )
        if config.step == "dsm":  # the older frames hold their noise already
            std = std * (np.arange(len(std)) == len(std) - 1)[:, None]
        if not config.carried and entered <= config.buffer_frames:
            # At start-up the authors' loop erases, again and again, what precedes the first frame.
            before, history, std = config.call_frames - entered, config.history_frames, std.copy()
            estimate[:, :, :before] = 0
            std[history:before] = (
                self._std[history + entered :] if config.inflated_start_noise else self._std[history:before]
            )
        x = estimate if config.step == "dsm" else estimate + self._mean_factor * (noisy - estimate)
        return (x + std * noise.like(x) if self.stochastic else x).reshape(shape)

    def update(self, x: Floats, noisy: Floats, out: Floats, noise: Noise) -> Floats:
        """The estimate that the next step starts from, given the network's output."""
        if self.config.step != "dsm":
            return out  # the history too is replaced at every step, as in the authors' loop
        x = x + self._score_gain * out - self._drift * (noisy - x)
        return x + self._step_std * noise.like(x) if self.stochastic else x


class Buffer:
    """The buffer of one signal. Append frames to ``noisy``, call ``advance``, and read ``clean``."""

    def __init__(self, step: ReverseStep, state: State, lookahead_frames: int, seed: int) -> None:
        config, self._step, self._noise = step.config, step, Noise(seed)
        self._block_frames, bins = config.call_frames, config.front_end.bins
        self.noisy, self.clean = Tape((2, self._block_frames, bins)), Tape((2, 0, bins))
        self._entered = 0
        self._estimate: Floats = np.zeros((2, self._block_frames, bins), np.float32)
        self._states = deque([state] * (config.buffer_frames // step.frames_per_step))
        self._lookahead = self._fading_lookahead = lookahead_frames
        self._fading_until = 0

    def copy(self) -> Self:
        """A buffer that goes on from the same point."""
        return copy.deepcopy(self, {id(shared): shared for shared in (self._step, *self._states)})

    def change_lookahead(self, frames: int, fade_frames: int) -> None:
        """Switch over, but keep frames coming at the old delay too for ``fade_frames`` more."""
        self._fading_lookahead = min(frames, self._present_lookahead)
        self._fading_until = self._entered + fade_frames + self._step.frames_per_step
        self._lookahead = frames
        self._emit()

    def due(self, network: Network) -> tuple[int, int]:
        """The calls that can be made at once, 0 if frames are lacking, and the blocks of each."""
        step = self._step.frames_per_step
        waiting = (self.noisy.end - self._entered) // step
        if step == self._block_frames and waiting:
            return network.plan(waiting, self._entered // step)
        return min(waiting, 1), 1

    def begin(self, steps: int) -> tuple[Floats, Floats, State]:
        """Let the frames of the next steps in. Returns the network's x, y and state."""
        entering = steps * self._step.frames_per_step
        self._entered += entering
        noisy = self.noisy.read(self._entered - steps * self._block_frames, self._entered)
        self.noisy.forget(self._entered - self._block_frames)
        estimate = np.concatenate([self._estimate[:, entering:], noisy[:, -entering:]], 1)
        return self._step.prepare(estimate, noisy, self._entered, self._noise), noisy, self._states[0]

    def finish(self, x: Floats, noisy: Floats, out: Floats, state: State) -> None:
        """Take the network's answer to what ``begin`` returned."""
        self._estimate = self._step.update(x, noisy, out, self._noise)
        self._states.popleft()
        self._states.append(state)
        self._emit()
        self._estimate = self._estimate[:, -self._block_frames :]

    @property
    def _present_lookahead(self) -> int:
        return self._fading_lookahead if self._entered <= self._fading_until else self._lookahead

    def _emit(self) -> None:
        first = self._entered - self._estimate.shape[1]
        stop = max(self.clean.end, self._entered - self._present_lookahead)
        self.clean.append(self._estimate[:, self.clean.end - first : stop - first])


def advance(network: Network, buffers: Sequence[Buffer]) -> None:
    """Take every step that is due, with the buffers sharing network calls."""
    while buffers:
        alike: defaultdict[tuple[int, int], list[Buffer]] = defaultdict(list)
        for buffer in buffers:
            if (due := buffer.due(network))[0]:
                alike[due].append(buffer)
        for (calls, blocks), group in alike.items():
            rows = max(1, _FRAMES_AT_ONCE // (calls * blocks * group[0]._block_frames))
            for start in range(0, len(group), rows):
                _call(network, group[start : start + rows], calls, blocks)
        buffers = [buffer for group in alike.values() for buffer in group]


def _call(network: Network, buffers: list[Buffer], calls: int, blocks: int) -> None:
    xs, ys, states = zip(*(buffer.begin(calls * blocks) for buffer in buffers), strict=True)
    for buffer, x, y, (out, state) in zip(buffers, xs, ys, network.run(xs, ys, states, calls), strict=True):
        if not np.isfinite(out).all():
            raise RuntimeError(
                "The network gave NaN or infinity. Check its weights, and use precision='fp32'."
            )
        buffer.finish(x, y, out, state)
