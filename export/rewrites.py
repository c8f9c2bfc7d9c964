"""Exact rewrites: modules that compute what a network's own do, with fewer and faster ONNX operators.

Each wraps the modules that it replaces, and its arithmetic on their weights is traced too. The file
therefore holds the checkpoint's own tensors, and the runtime folds that arithmetic when it loads them.
"""

import math

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from diffbuf.export.operators import convolve, cut, full_precision, normalise_rows, reshape, split
from diffbuf.export.traced_call import TracedCall
from diffbuf.models import bc_ncsnpp, layers
from diffbuf.models.checkpoint import Architecture
from diffbuf.models.layers import BlockConv, BlockConvTranspose, Call, FrequencyUp, sizes

_RESIDUAL_GAIN = math.sqrt(0.5)


class CumulativeNorm(nn.Module):
    """The cumulative norm: one matrix product for its statistics, and one pass to apply them."""

    def __init__(self, norm: layers.CumulativeNorm) -> None:
        super().__init__()
        self.norm = norm

    def forward(self, x: Tensor, call: TracedCall) -> Tensor:
        channels, frames, bins = sizes(x)
        groups, x = self.norm.groups, full_precision(x)
        grouped, parts = reshape(x, 0, groups, -1, bins), []
        for index, values in enumerate((grouped, grouped * grouped)):
            parts.append(values.sum(3))
            if call.state and call.state.previous:
                parts.append(call.state.previous[len(call.state.saved) + index])
        means = reshape(torch.cat(parts, 2), 0, 2 * groups, -1) @ call.averager(
            frames, channels // groups, bins
        )
        size = call.blocks * (frames * channels // groups)
        mean, total, square, total_square = split(reshape(means, 0, groups, -1), size, 1, size, 1)
        if call.state:
            call.state.saved += [total, total_square]
        gain, bias = (
            call.for_each_row(values.view(channels, 1).repeat(1, call.blocks * frames))
            for values in (self.norm.gain, self.norm.bias)
        )
        mean, variance = reshape(mean, -1), reshape((square - mean * mean).relu(), -1)
        rows = normalise_rows(
            reshape(x, 1, -1, bins), gain, bias, mean, variance, epsilon=layers.NORM_EPSILON
        )
        return rows.reshape(-1, channels, call.blocks * frames, bins)


class GroupNorm(nn.Module):
    """Group norm as an instance norm, without the shape query that the tracer would make."""

    def __init__(self, norm: layers.GroupNorm) -> None:
        super().__init__()
        self.norm = norm

    def forward(self, x: Tensor, call: Call | None = None) -> Tensor:
        norm, ones = self.norm, torch.ones(self.norm.num_groups)
        grouped = F.instance_norm(
            reshape(x, 0, norm.num_groups, -1), weight=ones, bias=0 * ones, eps=norm.eps
        )
        return grouped.reshape(-1, *sizes(x)) * norm.weight[:, None, None] + norm.bias[:, None, None]


class OutputConv(nn.Module):
    """The last convolution with the projection after it.

    The CPU kernels compute 8 or 16 output channels at a time, however few are wanted. So the three
    taps in time become channels, and are added up afterwards.
    """

    def __init__(self, conv: BlockConv, projection: nn.Conv2d) -> None:
        super().__init__()
        self.conv, self.projection = conv, projection

    def forward(self, x: Tensor, call: Call) -> Tensor:
        matrix, outputs = self.projection.weight.flatten(1), self.projection.out_channels
        weight = (matrix @ self.conv.weight.flatten(1)).view(outputs, -1, 3).permute(2, 0, 1)
        bias = F.pad(matrix @ _bias(self.conv) + _bias(self.projection), (0, 2 * outputs))
        taps = self.conv.convolve(self.conv.pad(x, call), weight.reshape(3 * outputs, -1, 3, 1), bias)
        taps, gap = full_precision(taps), self.conv.taps.frame_spacing
        return (
            taps[:, :outputs, : -2 * gap]
            + taps[:, outputs:-outputs, gap:-gap]
            + taps[:, -outputs:, 2 * gap :]
        )


class Block(nn.Module):
    """A residual block whose factors and biases are merged into its kernels and its one addition."""

    def __init__(self, block: bc_ncsnpp.Block, ends_stage: bool) -> None:
        super().__init__()
        self.block, self.ends_stage = block, ends_stage

    def forward(self, x: Tensor, call: TracedCall) -> Tensor:
        block = self.block
        first, main, skip = block.Conv_0, block.Conv_1, block.Conv_2
        offset = _bias(first)[None, :, None, None]
        if call.embedding is not None:
            offset = offset + block.time_offset(call)
        h = block.activation(block.GroupNorm_0(x, call))
        if block.merges_upsampling:
            h = _upsample_and_convolve(block.conv_freq1, first, first.weight, offset, h, call)
        else:
            h = _convolve(first, first.weight, None, _resample(block.conv_freq1, h), call) + offset
        h = block.activation(block.GroupNorm_1(h, call))
        main_weight, skip_weight = main.weight * _RESIDUAL_GAIN, skip.weight * _RESIDUAL_GAIN
        bias = (_bias(main) + _bias(skip)) * _RESIDUAL_GAIN
        if block.merges_upsampling:
            out = _convolve(main, main_weight, None, h, call)
            out = out + _upsample_and_convolve(
                block.conv_freq2, skip, skip_weight, bias[:, None, None], x, call
            )
        else:  # the sum of two convolutions is one convolution of both inputs
            weight = torch.cat([main_weight, skip_weight], 0 if main.transposed else 1)
            out = _convolve(main, weight, bias, torch.cat([h, _resample(block.conv_freq2, x)], 1), call)
        return cut(out) if self.ends_stage else out


def _bias(conv: nn.Module) -> Tensor:
    return conv.get_parameter("bias")


def _resample(resampler: nn.Module, x: Tensor) -> Tensor:
    out: Tensor = (
        _join_bins(resampler.even_and_odd(x)) if isinstance(resampler, FrequencyUp) else resampler(x)
    )
    return out


def _convolve(
    conv: BlockConv | BlockConvTranspose, weight: Tensor, bias: Tensor | None, x: Tensor, call: Call
) -> Tensor:
    """What ``conv`` does, with other parameters."""
    if isinstance(conv, BlockConv):
        return conv.convolve(conv.pad(x, call), weight, bias)
    return _join_phases([conv.convolve(*phase, bias) for phase in conv.phases(x, weight, call)])


def _join_bins(even_and_odd: list[Tensor]) -> Tensor:
    return reshape(torch.stack(even_and_odd, 4), 0, 0, 0, -1)


def _join_phases(phases: list[Tensor]) -> Tensor:
    """One tensor that takes its frames from each phase in turn."""
    return phases[0] if len(phases) == 1 else reshape(torch.cat(phases, 3), 0, 0, -1, sizes(phases[0])[2])


def _upsample_and_convolve(
    up: nn.Module, conv: nn.Module, weight: Tensor, offset: Tensor, x: Tensor, call: TracedCall
) -> Tensor:
    """``up`` and then ``conv`` through their merged kernels, plus ``offset``."""
    assert isinstance(up, FrequencyUp) and isinstance(conv, BlockConvTranspose)
    _, frames, bins = sizes(x)
    spacing, phases, edges = conv.taps.frame_spacing, [], []
    for source, kernel in conv.phases(x, weight, call):
        even, odd, edge = (part[:, :-1] for part in up.merged_kernels(kernel))
        phases.append(
            _join_bins([convolve(source, even, spacing, (1, 1)), convolve(source, odd, spacing, (0, 1))])
        )
        # What remains is the same in all inner bins, so it is found for three: first, inner and last.
        edges.append(convolve(source, edge, spacing, (0, 2 * bins), bin_stride=bins))

    # The upsampler's bias is absent from the padding and from the time before the stream.
    ages = torch.arange(call.max_age + 1 if call.state else 1)[:, None]
    past = conv.past_frames
    present = (torch.arange(-past, call.blocks * frames) + frames * ages >= 0).float()
    image = (present[:, None, :, None] * _bias(up)[:, None, None]).repeat(1, 1, 1, 3)
    before = Call(call.blocks, None, layers.State([image[:, :, :past]]))
    biases = _convolve(conv, weight, None, image[:, :, past:], before) + offset

    rest = _join_phases(edges) + biases.index_select(0, call.age)
    spread = torch.from_numpy(np.eye(3, dtype=np.float32).repeat([1, 2 * bins - 2, 1], 1))
    return _join_phases(phases) + rest @ spread


def rewrite(network: Architecture) -> None:
    """Replace the modules of a network that is about to be traced."""
    for name, module in list(network.named_modules()):
        if isinstance(module, layers.CumulativeNorm):
            network.set_submodule(name, CumulativeNorm(module))
        elif isinstance(module, layers.GroupNorm):
            network.set_submodule(name, GroupNorm(module))
    if isinstance(network, bc_ncsnpp.BCNCSNpp):
        blocks = [(name, m) for name, m in network.named_modules() if isinstance(m, bc_ncsnpp.Block)]
        for from_end, (name, block) in enumerate(reversed(blocks)):
            # Two blocks make a stage. The last block is the slowest, so it shares its stage with no other.
            network.set_submodule(name, Block(block, ends_stage=from_end % 2 == 1))
        *_, conv, projection = network.out_layers
        assert isinstance(conv, BlockConv) and isinstance(projection, nn.Conv2d)
        network.out_layers[-2], network.out_layers[-1] = OutputConv(conv, projection), nn.Identity()
