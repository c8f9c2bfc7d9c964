"""The losses. Each is a module around the network that maps a batch to one number.

None of them reads a tensor on the host or changes a shape, so each compiles to a single graph.
"""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from diffbuf.runtime.config import ModelConfig
from diffbuf.runtime.dsp.arrays import Times
from diffbuf.runtime.dsp.front_end import FrontEnd
from diffbuf.training import spectra

FRAMES_PER_STEP_DRAWS = (1, 1, 2, 2, 2, 4, 4, 8)
"""Those that divide B and are below it are drawn evenly, unless an example is of one call (m = B)."""
SIGNAL_LOSS_SHARE = 0.7
SIGNAL_FFT_SIZES = (256, 512, 1024)
RANDOM_SCHEDULES = 4096


class Batch(NamedTuple):
    clean: Tensor
    noisy: Tensor
    """Both are compressed spectra, (examples, 2, frames, bins)."""
    to_unit_power: Tensor
    """(examples, frames or 1, 1): undoes the level of expanded spectra, and gives the speech unit power."""

    def split(self, size: int) -> list["Batch"]:
        return [Batch(*part) for part in zip(*(torch.split(field, size) for field in self), strict=True)]


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def has_bfloat16(device: torch.device) -> bool:
    """Whether the device multiplies bfloat16 itself. Emulated, it is far slower than float32."""
    on_cpu = device.type == "cpu" and torch.cpu._is_avx512_bf16_supported()
    return device.type == "cuda" or on_cpu


class Objective(nn.Module):
    """Holds the network, and a table of schedules of which each example gets one."""

    times: Tensor
    mean_factors: Tensor
    stds: Tensor

    def __init__(self, network: nn.Module, config: ModelConfig, schedules: Times) -> None:
        super().__init__()
        self.network, self.config = network, config
        times = schedules.copy()
        times[:, : config.history_frames] = config.history_time
        tables = {
            "times": times,
            "mean_factors": config.sde.mean_factor(schedules),
            "stds": config.sde.std(schedules),
        }
        for name, table in tables.items():
            self.register_buffer(name, torch.tensor(table, dtype=torch.float32), persistent=False)

    def schedules(self, rows: Tensor, noisy: Tensor) -> tuple[Tensor, Tensor]:
        """The mean factor and σ of these rows of the table, shaped to scale spectra."""
        blocks = noisy.shape[2] // self.config.call_frames
        mean_factor, std = (
            t[rows].repeat(1, blocks)[:, None, :, None] for t in (self.mean_factors, self.stds)
        )
        return mean_factor, std

    def predict(self, state: Tensor, noisy: Tensor, times: Tensor) -> Tensor:
        kind = "cuda" if noisy.is_cuda else "cpu"
        with torch.autocast(kind, torch.bfloat16, enabled=has_bfloat16(noisy.device), cache_enabled=False):
            output: Tensor = self.network(state, noisy, times)
        return output.float()


def complex_noise(like: Tensor) -> Tensor:
    """Circular Gaussian noise of unit power."""
    return torch.randn_like(like) * math.sqrt(0.5)


class CarriedObjective(Objective):
    """Data prediction on every frame of several blocks, with a random frames_per_step per example."""

    frames_per_step: Tensor

    def __init__(self, network: nn.Module, config: ModelConfig, one_call_share: float) -> None:
        size = config.buffer_frames
        draws = [*(m for m in FRAMES_PER_STEP_DRAWS if m < size and size % m == 0), size]
        super().__init__(network, config, np.stack([config.schedule(m) for m in draws]))
        self.register_buffer("frames_per_step", torch.tensor(draws), persistent=False)
        self.stepped_share = 1 - one_call_share

    def forward(self, batch: Batch) -> Tensor:
        clean, noisy, to_unit_power = batch
        last = len(self.times) - 1
        # Sorted, so that the examples that need an earlier estimate are the first, and shapes stay fixed.
        draws = torch.rand(len(noisy), device=noisy.device).sort().values
        rows = (draws / self.stepped_share * last).long().clamp_max(last)
        mean_factor, std = self.schedules(rows, noisy)
        # A stream feeds the network its own estimate, never the clean signal, and mostly with no noise.
        own = math.ceil(0.9 * self.stepped_share * len(noisy))
        gain, strength = torch.rand(2, len(noisy), 1, 1, 1, device=noisy.device)
        estimate = self._earlier_estimate(noisy[:own], self.frames_per_step[rows[:own]])
        start = torch.cat([estimate * (0.85 + 0.2 * gain[:own]), clean[own:]])
        as_in_paper = (torch.arange(len(noisy), device=noisy.device) >= own) & (rows < last)
        std = std * torch.where(as_in_paper[:, None, None, None], 1, (strength - 0.5).clamp_min(0))
        state = torch.lerp(start, noisy, mean_factor) + std * complex_noise(noisy)
        output, front_end = self.predict(state, noisy, self.times[rows]), self.config.front_end
        return torch.lerp(
            frame_loss(output / front_end.factor, clean / front_end.factor),
            signal_loss(output, clean, to_unit_power, front_end),
            SIGNAL_LOSS_SHARE,
        )

    @torch.no_grad()
    def _earlier_estimate(self, noisy: Tensor, frames_per_step: Tensor) -> Tensor:
        """Stands in for a stream's previous call: a one-call estimate on blocks m frames earlier."""
        frame = torch.arange(noisy.shape[2], device=noisy.device)[:, None]
        m = frames_per_step[:, None, None, None]
        delayed = noisy.gather(2, (frame - m).clamp_min(0).expand_as(noisy)) * (frame >= m)
        estimate = self.predict(delayed, delayed, self.times[-1:])
        return estimate.gather(2, (frame + m).clamp_max(len(frame) - 1).expand_as(noisy))


def frame_loss(estimate: Tensor, clean: Tensor) -> Tensor:
    """The spectral error of the network's own frames, plus the log of the waveform's error.

    The arguments are spectra whose magnitudes are compressed to the power 0.5.
    """
    estimate_size, clean_size = (z.square().sum(1, keepdim=True) + 1e-4 for z in (estimate, clean))
    residual = (estimate * estimate_size.sqrt() - clean * clean_size.sqrt()).square().mean((1, 2, 3))
    floor = 1e-3 * clean_size.square().mean((1, 2, 3)) + 2e-4  # an SNR above 30 dB earns little more
    return _spectral_error(estimate, clean, 0.6, 1e-4) + 0.6 * (residual + floor).log10().mean() + 2


def signal_loss(estimate: Tensor, clean: Tensor, to_unit_power: Tensor, front_end: FrontEnd) -> Tensor:
    """The spectral error after resynthesis, at several resolutions: frames must also fit together."""
    signals = [
        spectra.inverse_stft(spectra.expand(z, front_end) * to_unit_power, front_end)
        for z in (estimate, clean)
    ]
    errors = []
    for size in SIGNAL_FFT_SIZES:
        analysis = FrontEnd(n_fft=size, hop=size // 4, compression="none")
        gain = 1.13 / size**0.5  # gives about the magnitudes of frame_loss, at every size
        heard, wanted = (spectra.compress(spectra.stft(x * gain, analysis), analysis) for x in signals)
        errors.append(_spectral_error(heard, wanted, 0.3, 1e-8))
    return torch.stack(errors).mean()


def _spectral_error(estimate: Tensor, clean: Tensor, exponent: float, floor: float) -> Tensor:
    """Complex and magnitude errors of (batch, 2, frames, bins), with magnitudes raised to ``exponent``."""
    powers = [z.square().sum(1, keepdim=True) + floor for z in (estimate, clean)]
    turned = estimate * powers[0] ** ((exponent - 1) / 2) - clean * powers[1] ** ((exponent - 1) / 2)
    gap = powers[0] ** (exponent / 2) - powers[1] ** (exponent / 2)
    return 30 * turned.square().sum(1).mean() + 70 * gap.square().mean()


class WindowObjective(Objective):
    """The paper's losses on one window: its history is clean, and its last B frames are diffused."""

    def __init__(self, network: nn.Module, config: ModelConfig, random_times: bool) -> None:
        schedules = config.schedule()[None]
        if random_times:  # ascending, between the fixed first and last
            schedules = schedules.repeat(RANDOM_SCHEDULES, 0)
            inner = schedules[:, config.history_frames + 1 : -1]
            inner[:] = np.sort(np.random.default_rng(0).uniform(config.t_min, config.t_max, inner.shape))
        super().__init__(network, config, schedules)

    def forward(self, batch: Batch) -> Tensor:
        clean, noisy, _ = batch
        rows = torch.randint(len(self.times), (len(noisy),), device=noisy.device)
        mean_factor, std = self.schedules(rows, noisy)
        noise = complex_noise(noisy)
        output = self.predict(torch.lerp(clean, noisy, mean_factor) + std * noise, noisy, self.times[rows])
        # Score matching: the output should be the score, -z / σ.
        error = std * output + noise if self.config.step == "dsm" else output - clean
        if self.config.step != "predictive":
            error = error[:, :, self.config.history_frames :]
        return error.square().sum(1).mean()


def objective_for(
    network: nn.Module, config: ModelConfig, random_times: bool = False, one_call_share: float = 0.45
) -> Objective:
    if random_times and (config.carried or config.step == "predictive"):
        raise ValueError("Random diffusion times apply only to the paper's DP and DSM recipes.")
    return (
        CarriedObjective(network, config, one_call_share)
        if config.carried
        else WindowObjective(network, config, random_times)
    )
