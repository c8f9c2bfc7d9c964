"""ONNX operators that the tracer would not choose by itself, and marks that it carries into the graph."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

MARK_DOMAIN = "diffbuf"
FULL_PRECISION, CUT = "FullPrecision", "Cut"


class _Operator(torch.autograd.Function):
    """Computes with a PyTorch function, and is traced as one ONNX node."""

    @staticmethod
    def forward(ctx: Any, function: Callable[..., Any], node: tuple[str, Any], *inputs: Tensor) -> Any:
        return function(*inputs)

    @staticmethod
    def symbolic(graph: Any, function: object, node: tuple[str, Any], *inputs: Any) -> Any:
        kind, attributes = node
        out = graph.op(kind, *inputs, **attributes)
        return out.setType(inputs[0].type()) if kind.startswith(MARK_DOMAIN) else out


def _operator(kind: str, function: Callable[..., Any], *inputs: Tensor, **attributes: Any) -> Tensor:
    out: Tensor = _Operator.apply(function, (kind, attributes), *inputs)  # type: ignore[no-untyped-call]
    return out


def full_precision(x: Tensor) -> Tensor:
    """Mark that what is computed from ``x``, up to the next convolution, must stay in float32."""
    return _operator(f"{MARK_DOMAIN}::{FULL_PRECISION}", torch.clone, x)


def cut(x: Tensor) -> Tensor:
    """Mark ``x`` as a place where the graph may be cut into stages."""
    return _operator(f"{MARK_DOMAIN}::{CUT}", torch.clone, x)


def reshape(x: Tensor, *shape: int) -> Tensor:
    """ONNX's reshape, in which 0 keeps the size of an axis, so that nothing asks for the batch size."""
    sizes = [size or int(x.shape[axis]) for axis, size in enumerate(shape)]
    return _operator("Reshape", lambda x, _: x.reshape(sizes), x, torch.tensor(shape))


def split(x: Tensor, *sizes: int) -> tuple[Tensor, ...]:
    """Split the last axis in one operator, although ``sizes`` may be traced."""
    lengths = torch.stack([torch.as_tensor(size) for size in sizes])
    parts = _operator(
        "Split", lambda x, _: x.split(list(map(int, sizes)), -1), x, lengths, axis_i=-1, outputs=len(sizes)
    )
    return tuple(parts)


def convolve(
    x: Tensor, kernel: Tensor, frame_spacing: int, bin_padding: tuple[int, int], bin_stride: int = 1
) -> Tensor:
    """A convolution without a bias, whose zero padding may differ below and above the bins."""
    return _operator(
        "Conv",
        lambda x, kernel: F.conv2d(
            F.pad(x, bin_padding), kernel, None, (1, bin_stride), 0, (frame_spacing, 1)
        ),
        x,
        kernel,
        pads_i=[0, bin_padding[0], 0, bin_padding[1]],
        strides_i=[1, bin_stride],
        dilations_i=[frame_spacing, 1],
    )


def normalise_rows(x: Tensor, *statistics: Tensor, epsilon: float) -> Tensor:
    """Normalise (1, rows, bins) in one pass, with a gain, a bias, a mean and a variance for each row."""
    return _operator(
        "BatchNormalization",
        lambda x, gain, bias, mean, variance: F.batch_norm(x, mean, variance, gain, bias, eps=epsilon),
        x,
        *statistics,
        epsilon_f=epsilon,
    )
