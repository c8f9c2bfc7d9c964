"""The Diffusion Buffer: frames enter noisy, and each network call moves all of them one reverse step."""

import math
from collections import defaultdict, deque
from collections.abc import Sequence

import numpy as np

from diffbuf.runtime.backends.network import Network, Past
from diffbuf.runtime.config import ModelConfig
from diffbuf.runtime.dsp.arrays import Spectra
from diffbuf.runtime.dsp.tape import Tape


class ReverseStep:
    """The coefficients of the reverse step, one for each frame of a block. Streams share them."""

    def __init__(self, config: ModelConfig, frames_per_step: int, noise_scale: float) -> None:
        self.config, self.frames_per_step = config, frames_per_step
        sde, times = config.sde, config.schedule(frames_per_step)[:, None]
        self.stochastic = noise_scale > 0 and config.step != "predictive"
        self._std = (noise_scale * sde.std(times) if self.stochastic else 0 * times).astype(np.float32)
        self._mean = sde.mean_factor(times).astype(np.float32)
        # Euler-Maruyama. The history has a step of zero, and the frame that finishes gets no noise.
        step = np.diff(times, axis=0, prepend=0)
        self._score_gain = (sde.diffusion(times) ** 2 * step).astype(np.float32)
        self._drift = (sde.drift(times) * step).astype(np.float32)
        self._kick = (noise_scale * sde.diffusion(times) * np.sqrt(step)).astype(np.float32)
        self._kick[config.history_frames] = 0

    def prepare(self, estimate: Spectra, noisy: Spectra, entered: int, noise: "Noise") -> Spectra:
        """The network's input. ``estimate`` ends in the new noisy frames; all are (blocks, frames, bins)."""
        config, std = self.config, self._std
        if config.step == "dsm":  # the older frames hold their noise already
            std = std * (np.arange(len(std)) == len(std) - 1)[:, None]
        if not config.carried and entered <= config.buffer_frames:
            # At start-up the authors' loop erases, again and again, what precedes the first frame.
            before, history, std = config.call_frames - entered, config.history_frames, std.copy()
            estimate[:, :before] = 0
            std[history:before] = (
                self._std[history + entered :] if config.inflated_start_noise else self._std[history:before]
            )
        x = estimate if config.step == "dsm" else estimate + self._mean * (noisy - estimate)
        return x + std * noise(x.shape) if self.stochastic else x

    def update(self, x: Spectra, noisy: Spectra, out: Spectra, noise: "Noise") -> Spectra:
        """What the next step starts from, given the network's output."""
        if self.config.step != "dsm":
            return out  # the history too is replaced at every step, as in the authors' loop
        x = x + self._score_gain * out - self._drift * (noisy - x)
        return x + self._kick * noise(x.shape) if self.stochastic else x


class Noise:
    """Circular complex Gaussian draws of unit power."""

    def __init__(self, seed: int) -> None:
        self._seed = seed
        self._generator: np.random.Generator | None = None  # importing numpy.random takes a while

    def __call__(self, shape: tuple[int, ...]) -> Spectra:
        self._generator = self._generator or np.random.default_rng(self._seed)
        parts = self._generator.standard_normal((*shape, 2), np.float32) * np.float32(math.sqrt(0.5))
        return parts.view(np.complex64)[..., 0]


class Buffer:
    """One channel's buffer. Append to ``noisy``, call ``advance``, and read ``clean``."""

    def __init__(self, step: ReverseStep, lookahead_frames: int, seed: int) -> None:
        config, self._step, self._noise = step.config, step, Noise(seed)
        self._width, bins = config.call_frames, config.front_end.bins
        self.noisy = Tape(self._width, (bins,), np.complex64)
        self.clean = Tape(0, (bins,), np.complex64)
        self.entered = 0
        self._estimate: Spectra = np.zeros((self._width, bins), np.complex64)
        # A call takes its past from the call that saw the preceding block, B frames ago.
        self.pasts: deque[Past] = deque([None] * (config.buffer_frames // step.frames_per_step))
        self._lookahead = self._passing_lookahead = lookahead_frames
        self._passing_until = 0

    def change_lookahead(self, frames: int, overlap_frames: int) -> None:
        """Switch over, but keep frames coming at the old delay too for ``overlap_frames`` more."""
        self._passing_lookahead = min(frames, self._lookahead_now)
        self._passing_until = self.entered + overlap_frames + self._step.frames_per_step
        self._lookahead = frames
        self._emit()

    @property
    def _lookahead_now(self) -> int:
        return self._passing_lookahead if self.entered <= self._passing_until else self._lookahead

    def due(self, network: Network) -> tuple[int, int]:
        """The calls that can be made at once, 0 if frames are lacking, and the blocks of each."""
        step = self._step.frames_per_step
        waiting = (self.noisy.end - self.entered) // step
        if step == self._width and waiting:
            return network.plan(waiting, self.entered // step)
        return min(waiting, 1), 1

    def begin(self, blocks: int) -> tuple[Spectra, Spectra, Past]:
        """Let the next frames in. Returns the network's x, y and past."""
        entering = blocks * self._step.frames_per_step
        self.entered += entering
        noisy = self.noisy.read(self.entered - blocks * self._width, self.entered)
        self.noisy.forget(self.entered - self._width)
        estimate = np.concatenate([self._estimate[entering:], noisy[-entering:]]) if blocks == 1 else noisy
        shape = (blocks, self._width, -1)
        noisy = noisy.reshape(shape)
        x = self._step.prepare(estimate.reshape(shape), noisy, self.entered, self._noise)
        return x, noisy, self.pasts[0]

    def finish(self, x: Spectra, noisy: Spectra, out: Spectra, past: Past) -> None:
        self._estimate = self._step.update(x, noisy, out, self._noise).reshape(-1, out.shape[-1])
        self.pasts.popleft()
        self.pasts.append(past)
        self._emit()
        self._estimate = self._estimate[-self._width :]

    def _emit(self) -> None:
        first = self.entered - len(self._estimate)
        stop = max(self.clean.end, self.entered - self._lookahead_now)
        self.clean.append(self._estimate[self.clean.end - first : stop - first])


def advance(network: Network, buffers: Sequence[Buffer]) -> None:
    """Take every step that is due, with the buffers sharing network calls."""
    while True:
        alike: defaultdict[tuple[int, int], list[Buffer]] = defaultdict(list)
        for buffer in buffers:
            if (due := buffer.due(network))[0]:
                alike[due].append(buffer)
        if not alike:
            return
        for (calls, blocks), group in alike.items():
            rows = network.max_batch // blocks
            for start in range(0, len(group), rows):
                _call(network, group[start : start + rows], calls, blocks)
        buffers = [buffer for group in alike.values() for buffer in group]


def _call(network: Network, buffers: list[Buffer], calls: int, blocks: int) -> None:
    xs, ys, pasts = zip(*(buffer.begin(calls * blocks) for buffer in buffers), strict=True)
    shape = xs[0].shape
    parts = np.empty((2, len(buffers), 2, *shape), np.float32)
    for row, pair in enumerate(zip(xs, ys, strict=True)):
        for part, spectra in zip(parts[:, row], pair, strict=True):
            part[0], part[1] = spectra.real, spectra.imag
    x, y = parts.reshape(2, len(buffers), 2, -1, shape[-1])
    result, next_pasts = network.run(x, y, pasts, calls)
    if not np.isfinite(result).all():
        raise RuntimeError("The network gave NaN or infinity. Check its weights, and use precision='fp32'.")
    for row, buffer in enumerate(buffers):
        out = np.empty(shape, np.complex64)
        out.real, out.imag = result[row].reshape(2, *shape)
        buffer.finish(xs[row], ys[row], out, next_pasts[row])
