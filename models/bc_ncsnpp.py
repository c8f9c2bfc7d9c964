"""BC-NCSN++, the block-causal U-Net, with its symmetric and predictive variants.

Attribute names and their order are those of the paper's checkpoints.
"""

import math
from dataclasses import dataclass, replace
from typing import Literal

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from diffbuf.models import layers
from diffbuf.models.layers import Call, State
from diffbuf.runtime.config import check_choice


@dataclass(frozen=True)
class BCSettings:
    """The shape of a BC-NCSN++. The defaults are those of the bundled ``base`` model."""

    channels: tuple[int, ...] = (32, 64, 96, 128, 192)
    strides: tuple[int, ...] = (2, 2, 2, 2)
    """Time stride from each level to the next. Frequency always halves."""
    head: Literal["mask", "direct", "predictive"] = "mask"
    """``direct`` is the paper's; ``predictive`` is the same without the diffusion state as an input."""
    time_dim: int = 64
    fourier: int = 32
    decay: float = 0.75
    blocks_per_level: int = 1
    causal: bool = True
    cumulative_norm: bool = True
    fir: bool = False
    dilation: int = 1
    activation: Literal["silu", "sigmoid"] = "silu"
    time_reduction: Literal["conv", "resample"] = "conv"
    use_time: bool = True
    divide_by_time: bool = False
    frame_spacings: tuple[int, ...] | None = None
    """The dilation in time at each level, which stands in for strides that a short buffer has no room for."""

    def __post_init__(self) -> None:
        check_choice("head", self.head, ("mask", "direct", "predictive"))
        check_choice("activation", self.activation, ("silu", "sigmoid"))
        check_choice("time_emb_reduction", self.time_reduction, ("conv", "resample"))
        if len(self.channels) != len(self.strides) + 1 or min(self.channels) < 4:
            raise ValueError(
                f"channels {list(self.channels)} must each be at least 4, "
                f"and one more in number than strides {list(self.strides)}."
            )
        if min(*self.strides, self.blocks_per_level, self.dilation) < 1:
            raise ValueError("Strides, blocks a level and dilation must be at least 1.")
        spacings = self.frame_spacings
        if spacings and not (self.causal and len(spacings) == len(self.channels) and min(spacings) >= 1):
            raise ValueError("frame_spacings needs a causal network, and 1 or more for each level.")

    @property
    def frame_multiple(self) -> int:
        return math.prod(self.strides)

    @property
    def bin_multiple(self) -> int:
        return 1 << len(self.strides)

    def taps(self, level: int) -> layers.Taps:
        spacing = self.frame_spacings[level] if self.frame_spacings else 1
        return layers.Taps(1, self.causal, self.dilation, spacing)

    def norm(self, channels: int) -> nn.Module:
        if self.cumulative_norm:
            return layers.CumulativeNorm(channels, self.decay)
        return layers.GroupNorm(channels)


class TimeEncoder(layers.FourierFeatures):
    def __init__(self, fourier: int, size: int) -> None:
        super().__init__(fourier)
        self.lin_layer1 = nn.ModuleDict({"lin_layer": nn.Linear(2 * fourier, size)})
        self.lin_layer2 = nn.ModuleDict({"lin_layer": nn.Linear(size, size)})

    def forward(self, t: Tensor) -> Tensor:
        # Trained weights expect t itself, not its logarithm, and no activation between the layers.
        hidden = self.lin_layer1["lin_layer"](super().forward(t))
        return F.silu(self.lin_layer2["lin_layer"](hidden)).transpose(1, 2)


class Block(nn.Module):
    """A residual block whose input is at ``level`` and whose output is at ``to_level``."""

    def __init__(self, settings: BCSettings, level: int, to_level: int, decoder: bool) -> None:
        super().__init__()
        inputs, outputs = settings.channels[level] * (2 if decoder else 1), settings.channels[to_level]
        stride = 1 if level == to_level else settings.strides[min(level, to_level)]
        taps = settings.taps(level)
        # Where a dilation stands in for a stride, the way up keeps the stride's last phase: one tap.
        strided = replace(taps, stride=stride, memory=not decoder or taps == settings.taps(to_level))
        conv = layers.BlockConvTranspose if decoder else layers.BlockConv
        width = 3 if settings.time_reduction == "conv" else 1

        def resampler() -> nn.Module:
            if level == to_level:
                return nn.Identity()
            if settings.fir:
                return layers.FirUp() if decoder else layers.FirDown()
            return layers.FrequencyUp(inputs) if decoder else layers.FrequencyDown(inputs)

        self.activation = F.silu if settings.activation == "silu" else torch.sigmoid
        self.GroupNorm_0 = settings.norm(inputs)
        self.Conv_0 = conv(inputs, outputs, taps)
        # Padded on both sides even in causal networks: the times are known in advance.
        coarseness = math.prod(settings.strides[:level])
        self.Conv_time = nn.Conv1d(settings.time_dim, outputs, width, coarseness, width // 2)
        self.conv_freq1, self.conv_freq2 = resampler(), resampler()
        self.GroupNorm_1 = settings.norm(outputs)
        self.Conv_1 = conv(outputs, outputs, strided)
        self.Conv_2 = conv(inputs, outputs, strided)
        self.merges_upsampling = isinstance(self.conv_freq1, layers.FrequencyUp) and settings.dilation == 1

    def forward(self, x: Tensor, call: Call) -> Tensor:
        h = self._resampled(self.conv_freq1, self.Conv_0, self.activation(self.GroupNorm_0(x, call)), call)
        if call.embedding is not None:
            h = h + self.time_offset(call)
        h = self.Conv_1(self.activation(self.GroupNorm_1(h, call)), call)
        return torch.add(h, self._resampled(self.conv_freq2, self.Conv_2, x, call)) * math.sqrt(0.5)

    def time_offset(self, call: Call) -> Tensor:
        """What the diffusion time adds to each channel and frame."""
        offset: Tensor = self.Conv_time(call.embedding)
        return offset.repeat(1, 1, call.blocks)[..., None]

    def _resampled(self, resampler: nn.Module, conv: nn.Module, x: Tensor, call: Call) -> Tensor:
        out: Tensor = conv(x, call, resampler) if self.merges_upsampling else conv(resampler(x), call)
        return out


class BCNCSNpp(nn.Module):
    """Estimates clean speech (or its score) from the diffusion state and the noisy spectrum."""

    def __init__(self, settings: BCSettings) -> None:
        super().__init__()
        self.settings = settings
        inputs, outputs = {"mask": (8, 5), "direct": (4, 2), "predictive": (2, 2)}[settings.head]
        width, depth, plain = settings.channels[0], len(settings.strides), settings.blocks_per_level - 1
        down, up = [], []
        for level in range(depth + 1):
            down += [(level, level)] * plain + [(level, level + 1)] * (level < depth)
        for level in range(depth, -1, -1):
            up += [(level, level)] * plain + [(level, level - 1)] * (level > 0)

        self.temp_enc = TimeEncoder(settings.fourier, settings.time_dim)
        self.in_layer = layers.BlockConv(inputs, width, settings.taps(0))
        self.down_layers = nn.ModuleList(Block(settings, *levels, decoder=False) for levels in down)
        self.bottleneck_layers = nn.ModuleList(Block(settings, depth, depth, decoder=False) for _ in range(2))
        self.up_layers = nn.ModuleList(Block(settings, *levels, decoder=True) for levels in up)
        last = layers.BlockConv(width, inputs, settings.taps(0))
        self.out_layers = nn.ModuleList(
            [settings.norm(width), nn.SiLU(), last, nn.Conv2d(inputs, outputs, 1)]
        )

    def forward(self, x: Tensor, y: Tensor, t: Tensor, state: State | None = None) -> Tensor:
        """Run the network on one block of frames or on several.

        Args:
            x: The diffusion state, (batch, 2, frames, bins), real part first.
            y: The compressed noisy spectrum, in the same shape.
            t: The diffusion times of one block, (batch or 1, frames of a block).
            state: Carries the past from call to call. Without it, the past is empty.
        """
        return self.run(x, y, t, Call(y.shape[2] // t.shape[1], self.embed(t), state))

    def embed(self, t: Tensor) -> Tensor | None:
        return self.temp_enc(t) if self.settings.use_time else None

    def run(self, x: Tensor, y: Tensor, t: Tensor, call: Call) -> Tensor:
        if self.settings.head == "mask":
            out = _apply_mask(self.body(_mask_inputs(x, y), call).float(), x, y)
        else:
            out = self.body(torch.cat([x, y], 1) if self.settings.head == "direct" else y, call).float()
        return out / t.repeat(1, call.blocks)[:, None, :, None] if self.settings.divide_by_time else out

    def body(self, h: Tensor, call: Call) -> Tensor:
        h = self.in_layer(h, call)
        skips = []
        for block in self.down_layers:
            skips.append(h := block(h, call))
        for block in self.bottleneck_layers:
            h = block(h, call)
        for block in self.up_layers:
            h = block(torch.cat([h, skips.pop()], 1), call)
        norm, activation, conv, projection = self.out_layers
        out: Tensor = projection(conv(activation(norm(h, call)), call))
        return out


def _mask_inputs(x: Tensor, y: Tensor) -> Tensor:
    """Add what convolutions learn poorly: magnitudes, the part of x along y, and the frequency."""
    magnitude = ((y * y).sum(1, keepdim=True) + 1e-8).sqrt()
    along = (x * y).sum(1, keepdim=True) / magnitude
    position = torch.linspace(0, 1, layers.sizes(y)[2], device=y.device).sqrt() * 2 - 1
    loudness = 0.5 * (magnitude + 1e-3).log() + 1.5
    # Adding zeros broadcasts the position without a shape query in the traced graph.
    return torch.cat([4 * torch.cat([x, y, magnitude, along], 1), loudness, 0 * magnitude + position], 1)


def _apply_mask(out: Tensor, x: Tensor, y: Tensor) -> Tensor:
    """A complex mask on y, a real gain on x and a small residual."""
    real, imaginary, gain, residual = out.split([1, 1, 1, 2], 1)
    turned = torch.cat([-y[:, 1:], y[:, :1]], 1)
    masked: Tensor = real * y + imaginary * turned + gain * x + 0.1 * residual
    return masked
