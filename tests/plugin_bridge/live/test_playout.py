"""The live buffer against simulated clocks."""

import numpy as np
import pytest

from diffbuf.plugin_bridge.live.playout import Playout

RATE, BLOCK, DELAY = 8000, 80, 640


def simulate(seconds, source, ppm=0, capturing=None, working=None, playing=None):
    """Return the output, with one row per block, and the buffer. Each device may pause for a (start, end)."""
    playout, rng = Playout(RATE, 1, DELAY), np.random.default_rng(0)
    input_rate, written, output = RATE * (1 + ppm / 1e6), 0, []

    def paused(span, now):
        return span is not None and span[0] <= now < span[1]

    for now in np.arange(seconds * RATE // BLOCK) * BLOCK / RATE:
        lost = (capturing[1] - capturing[0]) * RATE if capturing and now >= capturing[1] else 0
        captured = now * input_rate - lost
        while written + BLOCK <= captured and not paused(working, now) and not paused(capturing, now):
            playout.write(written, source(written + lost + np.arange(BLOCK)).astype(np.float32)[None])
            written += BLOCK
        jitter = rng.uniform(-0.002, 0.002) * RATE
        output.append(np.zeros(BLOCK) if paused(playing, now) else playout.read(BLOCK, captured + jitter)[0])
    return np.array(output), playout


def clock(positions):
    """A signal whose value tells when it was captured."""
    return positions / RATE


def delays_ms(output, ppm=0):
    return 1000 * (np.arange(len(output)) * BLOCK / RATE - output[:, 0] / (1 + ppm / 1e6))


@pytest.mark.parametrize("ppm", [-200, 200])
def test_the_delay_holds_when_the_clocks_differ(ppm):
    output, playout = simulate(300, clock, ppm)  # left alone, it would move by 60 ms
    assert np.abs(delays_ms(output, ppm)[100:] - 80).max() < 5
    assert playout.dropouts == 0


@pytest.mark.parametrize("frequency", [200, 3000])
def test_following_the_drift_leaves_a_tone_pure(frequency):
    output, _ = simulate(40, lambda positions: np.sin(2 * np.pi * frequency * positions / RATE), 200)
    pieces = output[100:].reshape(-1, 10 * BLOCK)
    power = np.abs(np.fft.rfft(pieces * np.kaiser(10 * BLOCK, 12))) ** 2
    near = np.abs(np.fft.rfftfreq(10 * BLOCK, 1 / RATE) - frequency) < 100
    assert 10 * np.log10(power[:, ~near].sum() / power.sum()) < -60
    assert np.std(pieces) == pytest.approx(0.5**0.5, rel=0.01)


@pytest.mark.parametrize("stalled", ["capturing", "working", "playing"])
@pytest.mark.parametrize("length", [0.2, 3])
def test_after_a_stall_the_delay_is_back_within_a_second(stalled, length):
    output, playout = simulate(8, clock, **{stalled: (2, 2 + length)})
    assert np.abs(delays_ms(output)[round((3 + length) * 100) :] - 80).max() < 2.5
    assert 1 <= playout.dropouts <= 2  # the gap, and perhaps a jump


def test_skipped_audio_is_silence_and_not_an_old_lap_of_the_ring():
    playout = Playout(RATE, 1, DELAY)
    heard = []
    for position in range(0, 5 * RATE, BLOCK):
        if not 3 * RATE <= position < 3 * RATE + 4 * BLOCK:
            playout.write(position, np.ones((1, BLOCK), np.float32))
        heard.append(playout.read(BLOCK, position + BLOCK)[0])
    assert np.sum(np.concatenate(heard)[RATE:] < 0.5) == 4 * BLOCK
    assert playout.dropouts == 1


def test_steady_overload_keeps_counting():
    playout = Playout(RATE, 1, DELAY)
    for position in range(0, 5 * RATE, BLOCK):
        if position < RATE or position // BLOCK % 20 < 19:
            playout.write(position, np.ones((1, BLOCK), np.float32))
        playout.read(BLOCK, position + BLOCK)
    assert playout.dropouts == 19
