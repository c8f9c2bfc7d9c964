"""pedalboard's Mix with branches of different latencies."""

import numpy as np
import pedalboard
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from pedalboard import BrickwallLimiter, Gain, HighpassFilter, Mix, Pedalboard, Reverb
from plugins import Halver, in_blocks, needs_bridge, noise

from diffbuf.plugin_bridge import Chain

pytestmark = [needs_bridge, pytest.mark.filterwarnings("error")]


def natively(board, audio, sample_rate):
    """One whole call around the wrappers, in which pedalboard does align the branches."""
    return pedalboard.process(audio, sample_rate, [board])


@pytest.mark.parametrize(
    "branches",
    [
        lambda: [Halver(), Gain(0)],
        lambda: [Halver(), None],
        lambda: [Halver(32), Halver(112)],
        lambda: [Halver(), Halver()],
        lambda: [Halver(30), Pedalboard([Halver(10), Halver(20)])],
        lambda: [Halver(1), BrickwallLimiter(lookahead_ms=10)],
        lambda: [Mix([Halver(5), Reverb()]), Pedalboard([Halver(50), HighpassFilter(300)])],
    ],
)
@pytest.mark.parametrize("outer", [Pedalboard, Chain])
def test_blocks_and_whole_calls_are_aligned(branches, outer):
    def members():
        return [HighpassFilter(100), Mix(branches()), HighpassFilter(200)]

    audio, board = noise(2, 12000), outer(members())
    expected = natively(Pedalboard(members()), audio, 16000)
    assert_allclose(in_blocks(board, audio, 16000, [333, 1, 2, 0, 9000]), expected, atol=1e-5)
    assert_allclose(board(audio, 16000), expected, atol=1e-5)
    board.reset()
    assert_allclose(in_blocks(board, audio, 16000), expected, atol=1e-5)


@given(st.lists(st.integers(0, 60), min_size=1, max_size=3), st.lists(st.integers(50, 3000), min_size=1))
def test_any_latencies_and_blocks(latencies_ms, sizes):
    mix, audio = Mix([Gain(0), *map(Halver, latencies_ms)]), noise(4000)
    assert_allclose(in_blocks(mix, audio, 16000, sizes), audio * (1 + len(latencies_ms) / 2), atol=1e-6)


@pytest.mark.parametrize(
    ("disturb", "gain"),
    [
        (lambda mix: mix.append(Halver(70)), 2),
        (lambda mix: mix[0].append(Halver(5)), 1.25),
        (lambda mix: mix[0].__setitem__(0, Halver(5)), 1.5),
        (lambda mix: mix[0][0].reset(), 1.5),
        (lambda mix: mix[0][0](noise(77), 16000, reset=False), 1.5),
        (lambda mix: mix(noise(2000), 48000, reset=False), 1.5),
        (lambda mix: mix(noise(2, 2000), 16000, reset=False), 1.5),
        (lambda mix: mix(noise(2000), 16000), 1.5),
    ],
)
def test_a_mix_begins_anew_when_its_branches_would_fall_out_of_step(disturb, gain):
    mix, audio = Mix([Pedalboard([Halver()]), Gain(0)]), noise(3000)
    mix(np.ones(1000, np.float32), 16000, reset=False)
    disturb(mix)
    assert_allclose(in_blocks(mix, audio, 16000), gain * audio, atol=1e-6)


def test_a_change_beside_a_mix_does_not_interrupt_it():
    board, audio = Pedalboard([Mix([Halver(), Gain(0)])]), noise(2000)
    first = board(audio[:1000], 16000, reset=False)
    board.append(Gain(0))
    output = np.concatenate([first, board(audio[1000:], 16000, reset=False)])
    assert_allclose(output, 1.5 * audio[:-320], atol=1e-6)
