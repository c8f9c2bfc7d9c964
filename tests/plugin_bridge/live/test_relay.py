"""The live delay and its dropouts, with simulated devices and a simulated load."""

import numpy as np
import pytest
from simulation import BLOCK, RATE, Simulation, stall, talk, tone

from diffbuf.plugin_bridge.live.buffer_size import FIRST_CALM_SECONDS, BufferSize

LEAST_DELAY_MS = 41.5
both_kinds_of_buffer = pytest.mark.parametrize("buffer_seconds", [None, 0.08])


def assert_sound_is_whole(run, start):
    """From ``start`` on, every block of ``talk``'s sound follows the one before it, and none is missing."""
    stamps = run.captured_at[(run.times > start) & (run.captured_at[:, 0] > 0), 0]
    loud = (stamps[:-1] % 1.5 < 1) & np.isclose(np.diff(stamps), BLOCK / RATE, rtol=0.1)
    sound_seconds = np.mean(np.linspace(stamps[0], stamps[-1], 10**5) % 1.5 < 1) * (stamps[-1] - stamps[0])
    assert np.diff(stamps)[loud].sum() == pytest.approx(sound_seconds, abs=0.03)
    assert run.dropouts_after(start) == 0


def test_an_undisturbed_run_has_the_least_delay_and_the_samples_unchanged():
    run = Simulation(12)
    assert run.dropouts == 0
    assert run.delays_ms(1) == pytest.approx(LEAST_DELAY_MS, abs=1)
    assert run.statuses[-1].delay_ms == pytest.approx(run.delays_ms(1)[-1], abs=1)
    frames = np.round(run.captured_at[200:] * RATE)
    assert np.all(np.diff(frames.ravel()) == 1)
    sound = (frames + 1) % (1.5 * RATE) > 2
    sound &= frames % (1.5 * RATE) < RATE - 1
    assert np.abs(run.output[200:] - talk(frames / RATE))[sound].max() < 1e-6


@both_kinds_of_buffer
@pytest.mark.parametrize(("source", "ppm"), [(tone, -500), (tone, 500), (talk, -500), (talk, 500)])
def test_the_delay_holds_when_the_clocks_differ(buffer_seconds, source, ppm):
    run = Simulation(30, source, buffer_seconds, ppm)  # left alone, it would move by 15 ms
    assert np.ptp(run.delays_ms(1)) < 4
    assert run.dropouts == 0


@pytest.mark.parametrize("frequency", [200, 6000])
def test_following_the_drift_leaves_a_tone_pure(frequency):
    run = Simulation(15, lambda seconds: np.sin(2 * np.pi * frequency * seconds), ppm=500)
    pieces = run.output[-2500:].reshape(-1, 20 * BLOCK)
    power = np.abs(np.fft.rfft(pieces * np.kaiser(20 * BLOCK, 12))) ** 2
    near = np.abs(np.fft.rfftfreq(20 * BLOCK, 1 / RATE) - frequency) < 100
    assert 10 * np.log10(power[:, ~near].sum() / power.sum()) < -60
    assert np.std(pieces) == pytest.approx(0.5**0.5, rel=0.01)


@pytest.mark.parametrize("stalled", ["capturing", "working", "playing"])
@pytest.mark.parametrize(("length", "flags"), [(0.2, True), (0.2, False), (3, True), (3, False)])
def test_after_a_stall_a_fixed_delay_is_back_within_a_second(stalled, length, flags):
    run = Simulation(4 + length, tone, 0.08, flags=flags, **{stalled: stall(2, length)})
    assert run.delays_ms(3 + length) == pytest.approx(run.delays_ms(1)[0], abs=1.5)
    assert 1 <= run.dropouts <= 2  # the gap, and perhaps a jump


@pytest.mark.parametrize("stalled", ["capturing", "working", "playing"])
def test_one_long_stall_adds_little_delay_and_not_for_long(stalled):
    run = Simulation(14, **{stalled: stall(2, 3)})
    assert run.dropouts == 1
    assert run.delays_ms(5.5).max() < LEAST_DELAY_MS + 25
    assert run.delays_ms(12.5) == pytest.approx(LEAST_DELAY_MS, abs=1.5)


def test_audio_that_is_a_little_late_is_delayed_and_not_lost():
    run = Simulation(3, tone, working=stall(2, 0.02))
    assert run.dropouts == 1
    stamps = run.captured_at[run.captured_at > 0]
    assert np.all(np.diff(np.round(stamps * RATE)) == 1)


@pytest.mark.parametrize("stalled", ["capturing", "working", "playing"])
def test_the_buffers_grow_until_repeated_stalls_do_no_harm(stalled):
    run = Simulation(25, **{stalled: stall(1, 0.06, every=0.7)})
    assert run.dropouts > 0
    assert_sound_is_whole(run, 12)
    assert run.delays_ms(12).max() < LEAST_DELAY_MS + 100
    assert run.statuses[-1].delay_ms == pytest.approx(run.delays_ms(12)[-1], abs=10)


@pytest.mark.parametrize("stalled", ["working", "playing"])
def test_the_buffers_shrink_in_pauses_once_the_stalls_are_over(stalled):
    stalls = stall(1, 0.06, every=0.7)
    run = Simulation(25, **{stalled: lambda now: stalls(now) if now < 8 else now})
    assert np.median(run.delays_ms(8, 9)) > LEAST_DELAY_MS + 40
    assert run.delays_ms(23) == pytest.approx(LEAST_DELAY_MS, abs=1.5)
    assert_sound_is_whole(run, 9)


def test_without_pauses_the_buffer_shrinks_by_an_unheard_change_of_speed():
    run = Simulation(30, tone, working=stall(1, 0.2))
    assert run.dropouts == 1
    assert run.delays_ms(2)[0] > LEAST_DELAY_MS + 20 and run.delays_ms(2)[-1] < LEAST_DELAY_MS + 3
    speeds = np.diff(run.captured_at[run.times > 2, 0]) * RATE / BLOCK
    assert np.abs(speeds - 1).max() < 0.006


def test_devices_that_deliver_in_bursts_start_without_a_dropout():
    run = Simulation(8, capturing=stall(0, 0.02, every=0.021), working=stall(0, 0.02, every=0.021))
    assert run.dropouts == 0
    assert run.delays_ms(1).max() > LEAST_DELAY_MS + 5


@both_kinds_of_buffer
def test_overload_keeps_counting_and_builds_no_backlog(buffer_seconds):
    run = Simulation(30, tone, buffer_seconds, working=lambda now: now + 0.006)
    assert run.dropouts_after(20) >= 3
    heard = run.captured_at[:, 0] > 0
    assert (run.times - run.captured_at[:, 0])[heard].max() < (0.125 if buffer_seconds else 0.55)


def test_a_rare_stall_that_keeps_coming_stops_causing_dropouts():
    size, dropout_seconds = BufferSize(0.02, 0.5), []
    for second in range(4 * 3600):
        need_seconds = 0.035 if second % 100 == 0 else 0.01
        if need_seconds > size.seconds:
            dropout_seconds.append(second)
            size.note_dropout()
            size.grow(need_seconds)
        size.note_need(need_seconds, 1)
    assert 1 < len(dropout_seconds) <= 5 and dropout_seconds[-1] < 900
    for _ in range(3600):
        size.note_need(0.01, 1)
    size.note_dropout()  # after a quiet hour, the past is forgotten
    size.grow(0.035)
    size.note_need(0.01, FIRST_CALM_SECONDS)
    assert size.seconds == 0.02
