"""Exact rewrites: the same layers and weights, in forms that ONNX Runtime runs faster.

All arithmetic on weights is traced too. The file therefore holds the checkpoint's own tensors, and
the runtime folds that arithmetic when it loads the model.
"""

import copy
import math
from typing import cast

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from diffbuf.export.traced_call import MAX_AGE, TracedCall, reshape
from diffbuf.models import bc_ncsnpp, layers
from diffbuf.models.checkpoint import Network
from diffbuf.models.layers import Call, sizes

_WIDE = 32  # with fewer output channels, the CPU kernels lose more speed than a tap of zeros costs


class Statistics(nn.Module):
    """Scale and shift of a cumulative norm. A module of its own, so that its nodes can be told by name."""

    def forward(
        self, x: Tensor, gain: Tensor, bias: Tensor, groups: int, call: TracedCall
    ) -> tuple[Tensor, Tensor]:
        channels, frames, bins = sizes(x)
        sums = reshape(torch.cat([x.sum(3), (x * x).sum(3)], 1), 0, 2 * groups, -1)
        if call.state and (past := call.state.recall()) is not None:
            sums = torch.cat([sums, past], 2)
        sums = sums @ call.accumulator(frames, channels // groups, bins)
        if call.state:
            call.state.saved.append(sums[:, :, -1:])
        mean, square = (reshape(sums, 0, 2 * channels, -1, 1) / call.counts(frames)).split([channels] * 2, 1)
        scale = gain / ((square - mean * mean).relu() + layers.NORM_EPSILON).sqrt()
        return scale, bias - mean * scale


class CumulativeNorm(layers.CumulativeNorm):
    def forward(self, x: Tensor, call: Call) -> Tensor:
        scale, shift = self.get_submodule("statistics")(x, self.gain, self.bias, self.groups, call)
        return torch.add(x * scale, shift)


class GroupNorm(layers.GroupNorm):
    def forward(self, x: Tensor, call: Call | None = None) -> Tensor:
        grouped = reshape(x, 0, self.num_groups, -1)
        ones = torch.ones(self.num_groups)
        grouped = F.instance_norm(grouped, weight=ones, bias=0 * ones, eps=self.eps)
        return grouped.reshape(-1, *sizes(x)) * self.weight[:, None, None] + self.bias[:, None, None]


class BlockConv(layers.BlockConv):
    gain = 1.0

    def forward(self, x: Tensor, call: Call) -> Tensor:
        return self.convolve(self.pad(x, call), *_scaled(self, self.gain))


class OutputConv(layers.BlockConv):
    """The last convolution with the projection after it.

    The CPU kernels compute 16 output channels at a time, however few are wanted. So the three taps
    in time become channels, and are added up afterwards.
    """

    projection: tuple[nn.Module]

    def forward(self, x: Tensor, call: Call) -> Tensor:
        matrix, offset = _scaled(*self.projection, 1)
        matrix, outputs = matrix.flatten(1), int(offset.shape[0])
        weight = (matrix @ self.weight.flatten(1)).view(outputs, -1, 3).permute(2, 0, 1)
        bias = F.pad(matrix @ self.get_parameter("bias") + offset, (0, 2 * outputs))
        taps = self.convolve(self.pad(x, call), weight.reshape(3 * outputs, -1, 3, 1), bias)
        return taps[:, :outputs, :-2] + taps[:, outputs:-outputs, 1:-1] + taps[:, -outputs:, 2:]


class FrequencyUp(layers.FrequencyUp):
    """Even and odd bins are two ordinary convolutions."""

    def forward(self, x: Tensor) -> Tensor:
        below, centre, above = self.weight.transpose(0, 1).split([1, 1, 1], 2)
        odd = F.conv2d(F.pad(x, (0, 1)), torch.cat([above, below], 3), self.bias)
        return reshape(torch.stack([F.conv2d(x, centre, self.bias), odd], 4), 0, 0, 0, -1)


class BlockConvTranspose(layers.BlockConvTranspose):
    """Ordinary convolutions with flipped kernels; with a stride, one for each phase of the output."""

    gain = 1.0
    upsampler: tuple[nn.Module, ...] = ()
    """The FrequencyUp before this layer, if it is merged into the kernels."""

    def forward(self, x: Tensor, call: Call, upsampler: object = None) -> Tensor:
        weight, bias = _scaled(self, self.gain)
        kernel, stride = weight.permute(1, 0, 3, 2).flip(3), self.taps.stride
        padded = self.pad_time(x, call)
        if stride == 1:
            return self._convolve(padded, kernel.flip(2), bias, call)
        taps = kernel.split([1] * (stride + 1), 2)
        first = self._convolve(padded, torch.cat([taps[stride], taps[0]], 2), bias, call)
        phases = [first, *(self._convolve(x, tap, bias, call) for tap in taps[1:stride])]
        return reshape(torch.cat(phases, 3), 0, 0, -1, sizes(first)[2])

    def _convolve(self, x: Tensor, kernel: Tensor, bias: Tensor, call: Call) -> Tensor:
        if not self.upsampler:
            return F.conv2d(
                x, kernel, bias, padding=(0, self.taps.bin_spacing), dilation=(1, self.taps.bin_spacing)
            )
        assert isinstance(call, TracedCall)
        return self._upsample_and_convolve(x, kernel, bias, call)

    def _upsample_and_convolve(self, x: Tensor, kernel: Tensor, bias: Tensor, call: TracedCall) -> Tensor:
        """FrequencyUp and then ``kernel``, at the cost of ``kernel`` alone.

        FrequencyUp gives u[2i] = w1 x[i] and u[2i + 1] = w2 x[i] + w0 x[i + 1], plus a bias. Three taps
        on u are thus three taps on x for the even bins, and two for the odd ones.
        """
        (up,) = self.upsampler
        inputs, outputs, taps, bins = self.in_channels, self.out_channels, sizes(kernel)[1], sizes(x)[2]
        # The products are matrices of (output and time tap, input).
        k = kernel.permute(3, 0, 2, 1).reshape(3, outputs * taps, inputs)
        k0, k1, k2 = k.unbind()
        w0, w1, w2 = up.get_parameter("weight").view(inputs, inputs, 3).permute(2, 1, 0).unbind()
        stray = k0 @ w0
        even = [k0 @ w2, stray + k1 @ w1 + k2 @ w2, k2 @ w0]
        odd = [k0 @ w1 + k1 @ w2, k1 @ w0 + k2 @ w1]

        def kernel_of(products: list[Tensor]) -> Tensor:
            return torch.stack(products, 1).view(outputs, taps, -1, inputs).permute(0, 3, 1, 2)

        if outputs >= _WIDE:
            phases = F.conv2d(x, kernel_of(even), padding=(0, 1)), F.conv2d(F.pad(x, (0, 1)), kernel_of(odd))
            out = torch.stack(phases, 4)
        else:
            both = F.conv2d(x, torch.cat([kernel_of(even), kernel_of([0 * stray, *odd])]), padding=(0, 1))
            out = reshape(both, 0, 2, -1).transpose(1, 2)
        out = reshape(out, 0, outputs, -1, 2 * bins)

        # What remains is the same in all inner bins, so it is found for three: first, inner and last.
        # The merged kernel reads w0 x[0] in bin -1, where u has zero padding.
        edge = F.conv2d(x[..., :1], -stray.view(outputs, taps, inputs, 1).transpose(1, 2))
        # The upsampler's bias is absent from the padding and from the time before the stream.
        bias_kernel = (k @ up.get_parameter("bias")).view(3, outputs, 1, taps).permute(1, 2, 3, 0)
        present = self._presence(sizes(x)[1] - taps + 1, taps, call)
        biases = F.conv2d(present, bias_kernel, bias, padding=(0, 1))
        rest = F.pad(edge, (0, 2)) + (biases if call.age is None else biases.index_select(0, call.age))
        return out + rest @ torch.from_numpy(np.eye(3, dtype=np.float32).repeat([1, 2 * bins - 2, 1], 1))

    def _presence(self, frames: int, taps: int, call: TracedCall) -> Tensor:
        """Ones where the padded input has frames. With state, one row for each age of the stream."""
        if call.age is None:
            ones = torch.ones(1, 1, frames, 3)
            return self.pad_time(ones, Call(1, None)) if taps > 1 else ones
        position = torch.arange(1 - taps, call.blocks * frames) + frames * torch.arange(MAX_AGE + 1)[:, None]
        return (position >= 0).float()[:, None, :, None].repeat(1, 1, 1, 3)


class Block(bc_ncsnpp.Block):
    def join(self, main: Tensor, skip: Tensor) -> Tensor:
        return main + skip  # the factor is in the gain of the two convolutions


def _scaled(conv: nn.Module, gain: float) -> tuple[Tensor, Tensor]:
    weight, bias = conv.get_parameter("weight"), conv.get_parameter("bias")
    return (weight, bias) if gain == 1 else (weight * gain, bias * gain)


_REWRITES = {
    kind.__base__: kind
    for kind in (CumulativeNorm, GroupNorm, BlockConv, FrequencyUp, BlockConvTranspose, Block)
}


def rewrite(network: Network) -> Network:
    """A copy of the network for tracing. Its parameters keep their names."""
    network = copy.deepcopy(network).cpu().eval()
    for module in list(network.modules()):
        module.__class__ = _REWRITES.get(type(module), type(module))
        if isinstance(module, CumulativeNorm):
            module.statistics = Statistics()
    for block in [module for module in network.modules() if isinstance(module, Block)]:
        block.Conv_1.gain = block.Conv_2.gain = math.sqrt(0.5)  # type: ignore[assignment]
        for up, conv in ((block.conv_freq1, block.Conv_0), (block.conv_freq2, block.Conv_2)):
            if (
                isinstance(up, FrequencyUp)
                and isinstance(conv, BlockConvTranspose)
                and conv.taps.bin_spacing == 1
            ):
                conv.upsampler = _absorbed(up)
    if isinstance(network, bc_ncsnpp.BCNCSNpp):
        *_, last, projection = network.out_layers
        last.__class__ = OutputConv
        cast(OutputConv, last).projection = _absorbed(projection)
    return network


def _absorbed(module: nn.Module) -> tuple[nn.Module]:
    """Make a layer do nothing, for its neighbour to use its weights. The tuple keeps their names unique."""
    module.forward = nn.Identity().forward
    return (module,)
