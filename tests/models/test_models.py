"""The PyTorch networks."""

import pytest
import torch
from support import snr_db
from torch.nn import functional as F

from diffbuf.models import (
    BCNCSNpp,
    BCSettings,
    Checkpoint,
    NCSNpp,
    NCSNppSettings,
    State,
    layers,
    load_checkpoint,
    save_checkpoint,
)
from diffbuf.runtime.config import ModelConfig


def tiny(**settings):
    torch.manual_seed(0)
    return BCNCSNpp(BCSettings(channels=(8, 8, 4, 4, 8), **settings))


def frames_that_reach(network, frame, frames, block):
    x, y = (torch.randn(1, 2, frames, 32, requires_grad=True) for _ in "xy")
    network(x, y, torch.rand(1, block))[:, :, frame].square().sum().backward()
    return (x.grad.abs() + y.grad.abs()).sum((0, 1, 3)).nonzero().flatten().tolist()


@pytest.mark.parametrize(
    ("settings", "block"),
    [({}, 16), ({"head": "direct", "fir": True, "strides": (2, 2, 2, 4), "blocks_per_level": 2}, 32)],
)
def test_a_frame_sees_all_of_its_block_and_nothing_later(settings, block):
    for frame in (0, block - 1, block, 2 * block - 1):
        end = (frame // block + 1) * block
        assert frames_that_reach(tiny(**settings), frame, 3 * block, block) == list(range(end))


def test_the_symmetric_network_is_not_causal():
    assert max(frames_that_reach(tiny(head="direct", causal=False), 15, 48, 48)) > 15


@pytest.mark.parametrize("head", ["mask", "direct"])
@pytest.mark.parametrize("calls", [(1, 1, 1, 1, 1), (2, 3), (1, 3, 1)])
@torch.no_grad()
def test_calls_with_carried_state_equal_one_long_call(head, calls):
    network, t = tiny(head=head), torch.rand(2, 16)
    x, y = torch.randn(2, 2, 2, 80, 32)
    state, parts = State(), []
    for x_part, y_part in zip(*(v.split([16 * blocks for blocks in calls], 2) for v in (x, y)), strict=True):
        parts.append(network(x_part, y_part, t, state := State(state.saved)))
    assert snr_db(network(x, y, t), torch.cat(parts, 2)) > 100


def test_the_papers_layouts_have_its_parameter_counts():
    wide = BCSettings((128, 256, 256, 256, 256), head="direct", time_dim=512, fourier=128)
    with torch.device("meta"):
        sizes = [
            [p.numel() for p in network.parameters()]
            for network in (BCNCSNpp(wide), NCSNpp(NCSNppSettings()))
        ]
    assert [(sum(each), len(each)) for each in sizes] == [(31_937_806, 165), (18_282_842, 271)]


def assert_same(first, second):
    assert (first.config, first.network.settings) == (second.config, second.network.settings)
    torch.testing.assert_close(first.network.state_dict(), second.network.state_dict(), rtol=0, atol=0)


def test_a_saved_checkpoint_loads_unchanged(tmp_path):
    checkpoint = Checkpoint(tiny(head="direct"), ModelConfig(window_frames=32, step="dsm", t_max=0.8))
    save_checkpoint(checkpoint, tmp_path / "run.safetensors")
    assert_same(checkpoint, load_checkpoint(tmp_path / "run.safetensors"))


@pytest.mark.parametrize("stride", [1, 2, 3])
@pytest.mark.parametrize("merged", [False, True])
@torch.no_grad()
def test_upsampling_equals_pytorchs_transposed_convolutions(stride, merged):
    torch.manual_seed(0)
    up, conv, x = (
        layers.FrequencyUp(6),
        layers.BlockConvTranspose(6, 4, layers.Taps(stride)),
        torch.randn(2, 6, 5, 8),
    )
    wide = F.conv_transpose2d(x, up.weight.mT, up.bias, (1, 2), (0, 1), (0, 1))
    expected = F.conv_transpose2d(wide, conv.weight.mT, conv.bias, (stride, 1), (0, 1))[:, :, : 5 * stride]
    call = layers.Call(1, None)
    torch.testing.assert_close(conv(x, call, up) if merged else conv(up(x), call), expected)


def test_only_a_causal_network_can_carry_state():
    with pytest.raises(ValueError, match="causal"):
        Checkpoint(tiny(causal=False), ModelConfig())
