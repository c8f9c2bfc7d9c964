"""The layers of every network.

Features are (batch, channel, time, frequency), so that the long axis is contiguous. Kernels keep
the checkpoints' order, (frequency, time), and are transposed where they are used.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional as F

NORM_EPSILON = 1e-6


class State:
    """What the layers carry from one call to the next, in the order in which they run.

    Pass ``State()`` to a stream's first call and ``State(last.saved)`` to each later one.
    """

    def __init__(self, previous: Sequence[Tensor] = ()) -> None:
        self.previous = previous
        self.saved: list[Tensor] = []

    def recall(self) -> Tensor | None:
        """What the layer that is about to save saved in the previous call."""
        return self.previous[len(self.saved)] if self.previous else None


@dataclass
class Call:
    """What all layers of one network call share."""

    blocks: int
    embedding: Tensor | None
    """The embedding of one block's diffusion times, (batch, features, frames)."""
    state: State | None = None

    def with_past(self, x: Tensor, frames: int) -> Tensor:
        """Put the previous call's last frames, or zeros, before ``x``."""
        past = self.state.recall() if self.state else None
        x = F.pad(x, (0, 0, frames, 0)) if past is None else torch.cat([past, x], 2)
        if self.state:
            self.state.saved.append(x[:, :, -frames:])
        return x


def sizes(x: Tensor) -> tuple[int, ...]:
    """Channels, frames and bins as plain integers, which a trace records as constants."""
    return tuple(int(size) for size in x.shape[1:])


def group_count(channels: int) -> int:
    return next(groups for groups in range(min(channels // 4, 32), channels + 1) if channels % groups == 0)


class FourierFeatures(nn.Module):
    def __init__(self, size: int) -> None:
        super().__init__()
        self.W = nn.Parameter(torch.randn(size) * 16, requires_grad=False)

    def forward(self, u: Tensor) -> Tensor:
        # Angles reach hundreds of radians: another order of the products changes the features.
        angles = u[..., None] * self.W * 2 * math.pi
        return torch.cat([angles.sin(), angles.cos()], -1)


class Conv2d(nn.Conv2d):
    """A square convolution with zero padding."""

    def __init__(self, inputs: int, outputs: int, size: int) -> None:
        super().__init__(inputs, outputs, size, padding=size // 2)

    def forward(self, x: Tensor) -> Tensor:
        return F.conv2d(x, self.weight.transpose(2, 3), self.bias, padding=self.padding)


@dataclass(frozen=True)
class Taps:
    """Where a convolution with three taps in frequency reads its input."""

    stride: int = 1
    """In time."""
    causal: bool = True
    bin_spacing: int = 1
    frame_spacing: int = 1
    memory: bool = True
    """False leaves one tap in time."""

    @property
    def kernel_size(self) -> tuple[int, int]:
        return 3, max(3, self.stride + 1) if self.memory else 1

    @property
    def span(self) -> int:
        """The frames from the first tap in time to the last."""
        return (self.kernel_size[1] - 1) * self.frame_spacing


class BlockConv(nn.Conv2d):
    """A convolution that divides the frames by its stride. If causal, it sees no input after its block."""

    def __init__(self, inputs: int, outputs: int, taps: Taps) -> None:
        super().__init__(inputs, outputs, taps.kernel_size)
        self.taps = taps

    def forward(self, x: Tensor, call: Call) -> Tensor:
        return self.convolve(self.pad(x, call), self.weight, self.bias)

    def pad(self, x: Tensor, call: Call) -> Tensor:
        taps, edge = self.taps, self.taps.bin_spacing
        x = call.with_past(x, taps.span + 1 - taps.stride) if taps.causal else F.pad(x, (0, 0, 1, 1))
        if torch.compiler.is_compiling():  # the compiler fails on the gradient of a channels-last pad
            return torch.cat([x[..., :1]] * edge + [x] + [x[..., -1:]] * edge, 3)
        return F.pad(x, (edge, edge, 0, 0), mode="replicate")

    def convolve(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        spacing = self.taps.frame_spacing, self.taps.bin_spacing
        return F.conv2d(x, weight.transpose(2, 3), bias, (self.taps.stride, 1), dilation=spacing)


class BlockConvTranspose(nn.ConvTranspose2d):
    """A transposed convolution, which multiplies the frames by its stride.

    It is computed as ordinary convolutions, one for each phase of the output, since those are faster.
    """

    def __init__(self, inputs: int, outputs: int, taps: Taps) -> None:
        super().__init__(inputs, outputs, taps.kernel_size)
        self.taps = taps

    @property
    def past_frames(self) -> int:
        """The frames of the previous call that it reads. Strided layers do so in symmetric networks too."""
        return 1 if self.taps.stride > 1 else self.taps.span * self.taps.causal

    def phases(self, x: Tensor, weight: Tensor, call: Call) -> list[tuple[Tensor, Tensor]]:
        """The input and the (outputs, inputs, frames, bins) kernel of each phase."""
        kernel, stride = weight.permute(1, 0, 3, 2).flip(3), self.taps.stride
        if self.past_frames:
            padded = call.with_past(x, self.past_frames)
        else:
            padded = x if self.taps.causal else F.pad(x, (0, 0, 1, 1))
        if stride == 1:
            return [(padded, kernel.flip(2))]
        frames = kernel.split([1] * (stride + 1), 2)
        return [(padded, torch.cat([frames[stride], frames[0]], 2)), *((x, tap) for tap in frames[1:stride])]

    def convolve(self, x: Tensor, kernel: Tensor, bias: Tensor | None) -> Tensor:
        frames, bins = self.taps.frame_spacing, self.taps.bin_spacing
        return F.conv2d(x, kernel, bias, padding=(0, bins), dilation=(frames, bins))

    def forward(self, x: Tensor, call: Call, upsampler: "FrequencyUp | None" = None) -> Tensor:
        """Convolve ``x``, or what ``upsampler`` would make of it."""
        if upsampler is None:
            return interleave(
                [self.convolve(*phase, self.bias) for phase in self.phases(x, self.weight, call)], 2
            )
        outputs = []
        for source, kernel in self.phases(torch.cat([x, torch.ones_like(x[:, :1])], 1), self.weight, call):
            *kernels, edge = upsampler.merged_kernels(kernel)
            even, odd = (self.convolve(source, part, self.bias) for part in kernels)
            even[..., :1] += F.conv2d(source[..., :1], edge, dilation=(self.taps.frame_spacing, 1))
            outputs.append(interleave([even, odd[..., 1:]], 3))
        return interleave(outputs, 2)


def interleave(parts: list[Tensor], axis: int) -> Tensor:
    """One tensor that takes its frames (axis 2) or bins (axis 3) from each part in turn, channels last."""
    if len(parts) == 1:
        return parts[0]
    return torch.stack([part.movedim(1, 3) for part in parts], axis).flatten(axis - 1, axis).movedim(3, 1)


class FrequencyDown(nn.Conv2d):
    def __init__(self, channels: int) -> None:
        super().__init__(channels, channels, (3, 1))

    def forward(self, x: Tensor) -> Tensor:
        # At stride 2, the padding of the upper edge would never be read.
        return F.conv2d(
            F.pad(x, (1, 0, 0, 0), mode="reflect"), self.weight.transpose(2, 3), self.bias, (1, 2)
        )


class FrequencyUp(nn.ConvTranspose2d):
    """Doubles the bins: u[2i] = w1 x[i] and u[2i + 1] = w2 x[i] + w0 x[i + 1], plus a bias."""

    def __init__(self, channels: int) -> None:
        super().__init__(channels, channels, (3, 1))

    def forward(self, x: Tensor) -> Tensor:
        return interleave(self.even_and_odd(x), 3)

    def even_and_odd(self, x: Tensor) -> list[Tensor]:
        w0, w1, w2 = self.weight.transpose(0, 1).split([1, 1, 1], 2)
        return [F.conv2d(x, w1, self.bias), F.conv2d(F.pad(x, (0, 1)), torch.cat([w2, w0], 3), self.bias)]

    def merged_kernels(self, kernel: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Kernels on x that do this layer and then ``kernel``, for less than ``kernel`` alone costs on u.

        They read one more channel, which holds ones wherever x is not padding, and brings the bias.

        Returns:
            Three taps for the even bins and two for the odd ones. The even ones read w0 x[0] in bin -1,
            where u has zero padding, and the third kernel takes that out of the first bin again.
        """
        outputs, _, frames, _ = (int(size) for size in kernel.shape)
        k0, k1, k2 = kernel.permute(3, 0, 2, 1).flatten(1, 2).unbind()
        w0, w1, w2 = self.weight[..., 0].permute(2, 1, 0).unbind()
        bias = self.get_parameter("bias")[:, None]
        w0, w1, w2 = (torch.cat(pair, 1) for pair in ((w0, 0 * bias), (w1, bias), (w2, bias)))
        stray = k0 @ w0
        even = [k0 @ w2, stray + k1 @ w1 + k2 @ w2, k2 @ w0]
        odd = [k0 @ w1 + k1 @ w2, k1 @ w0 + k2 @ w1]

        def kernel_of(taps: list[Tensor]) -> Tensor:
            return torch.stack(taps, 1).view(outputs, frames, len(taps), -1).permute(0, 3, 1, 2)

        return kernel_of(even), kernel_of(odd), kernel_of([-stray])


class FirDown(nn.Module):
    """Halves the bins, and optionally the frames, with the filter (1, 3, 3, 1)."""

    def __init__(self, in_time: bool = False) -> None:
        super().__init__()
        self.in_time = int(in_time)

    def forward(self, x: Tensor) -> Tensor:
        channels, taps = sizes(x)[0], x.new_tensor([[1, 3, 3, 1]]) / 8
        kernel = (taps.T * taps if self.in_time else taps).repeat(channels, 1, 1, 1)
        return F.conv2d(x, kernel, None, (1 + self.in_time, 2), (self.in_time, 1), groups=channels)


class FirUp(nn.Module):
    """Doubles the bins, and optionally the frames, with the filter (1, 3, 3, 1)."""

    def __init__(self, in_time: bool = False) -> None:
        super().__init__()
        self.in_time = int(in_time)

    def forward(self, x: Tensor) -> Tensor:
        # That filter is linear interpolation between samples, with zeros outside the signal.
        x = F.pad(x, (1, 1, self.in_time, self.in_time))
        x = F.interpolate(x, scale_factor=(1.0 + self.in_time, 2.0), mode="bilinear")
        return x[:, :, 2:-2, 2:-2] if self.in_time else x[..., 2:-2]


class GroupNorm(nn.GroupNorm):
    def __init__(self, channels: int) -> None:
        super().__init__(group_count(channels), channels, NORM_EPSILON)

    def forward(self, x: Tensor, call: Call | None = None) -> Tensor:
        return super().forward(x)


class CumulativeNorm(nn.Module):
    """Group norm over the frames so far. Earlier blocks fade by ``decay`` a block."""

    def __init__(self, channels: int, decay: float) -> None:
        super().__init__()
        self.channels, self.groups, self.decay = channels, group_count(channels), decay
        self.gain = nn.Parameter(torch.ones(1, channels, 1, 1))
        self.bias = nn.Parameter(torch.zeros(1, channels, 1, 1))

    def forward(self, x: Tensor, call: Call) -> Tensor:
        batch, channels, frames, _ = x.shape
        exact = x.float()  # under mixed precision, sums still need float32
        moments = torch.stack([exact.mean(3), exact.square().mean(3), torch.ones_like(exact[..., 0])], 1)
        moments = moments.view(batch, 3, self.groups, -1, call.blocks, frames // call.blocks).mean(3)
        total, squares, count = self._accumulate(moments, call).view(batch, 3, self.groups, 1, -1).unbind(1)
        mean = total / count
        variance = (squares / count - mean.square()).clamp_min(0)
        scale = self.gain.view(1, self.groups, -1, 1) * (variance + NORM_EPSILON).rsqrt()
        shift = self.bias.view(1, self.groups, -1, 1) - mean * scale
        shape = (batch, channels, frames, 1)
        return (exact * scale.reshape(shape) + shift.reshape(shape)).to(x.dtype)

    def _accumulate(self, moments: Tensor, call: Call) -> Tensor:
        """Running sums over the last two axes, (block, frame)."""
        sums = moments.cumsum(-1)
        block = torch.arange(call.blocks, device=sums.device)[:, None]
        fade = (self.decay ** (block - block.T).clamp_min(0)).tril(-1)
        sums = sums + (sums[..., -1:].transpose(-1, -2) * fade).sum(-1, keepdim=True)
        if call.state:
            if (past := call.state.recall()) is not None:
                sums = sums + past * self.decay ** (block + 1)
            call.state.saved.append(sums[..., -1:, -1:])
        return sums
