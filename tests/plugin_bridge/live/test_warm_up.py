"""The choice of model and the measurement before a live run, on a clock that charges a set load."""

import copy
import types

import pytest
from pedalboard import Gain

from diffbuf.plugin_bridge import Chain, DiffusionBuffer
from diffbuf.plugin_bridge.live import warm_up
from diffbuf.plugin_bridge.live.model_choice import ModelChoice


def setting(plugin):
    return plugin.enhancer.model_name, round(plugin.enhancer.latency_ms)


@pytest.fixture
def measure(monkeypatch):
    def run(plugin, own_load, cheaper_load=None):
        clock = types.SimpleNamespace(now=0.0, first_enhancer=None)

        def perf_counter():
            clock.first_enhancer = clock.first_enhancer or plugin.enhancer
            clock.now += 0.01 * (own_load if plugin.enhancer is clock.first_enhancer else cheaper_load)
            return clock.now

        monkeypatch.setattr(warm_up, "time", types.SimpleNamespace(perf_counter=perf_counter))
        chain = Chain([Gain(0), Chain([plugin])])
        return warm_up.measure_chain(chain, [ModelChoice(plugin)], 16000, 1, 160)

    return run


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("arguments", "settings", "expected"),
    [
        ((), {}, ("live", 48)),
        ((None, "cpu", None), {"latency_ms": None, "offline": False}, ("live", 48)),
        ((), {"latency_ms": 64}, ("live", 64)),
        ((), {"latency_ms": 150}, ("base", 144)),
        ((None, "cpu", 4), {}, ("base", 112)),
        ((), {"lookahead_frames": 0}, ("base", 80)),
        ((), {"offline": True}, ("base", 272)),
        (("small",), {}, ("small", 112)),
        (("live",), {}, ("live", 64)),
    ],
)
def test_live_is_chosen_unless_a_model_or_a_latency_was(measure, arguments, settings, expected):
    plugin = DiffusionBuffer(*arguments, **settings)
    timing = measure(plugin, 0.5)
    assert setting(plugin) == expected
    assert (timing.load, timing.slow_block_seconds) == pytest.approx((0.5, 0.005))
    assert timing.latency_samples == plugin.latency_samples


@pytest.mark.parametrize("duplicate", [lambda plugin: plugin, copy.copy])
def test_a_look_ahead_that_was_set_later_keeps_base(duplicate):
    untouched, changed = DiffusionBuffer(), DiffusionBuffer()
    changed.lookahead_frames = 6
    plugins = [duplicate(plugin) for plugin in (untouched, changed, DiffusionBuffer(untouched.enhancer))]
    for plugin in plugins:
        ModelChoice(plugin).use_best()
    assert list(map(setting, plugins)) == [("live", 48), ("base", 176), ("base", 112)]


def test_the_settings_go_along_to_live_and_back():
    plugin = DiffusionBuffer(seed=3, precision="fp32", max_attenuation_db=20)
    plugin.mix = 0.5
    choice = ModelChoice(plugin)
    choice.use_best()
    assert (plugin.mix, plugin.max_attenuation_db) == (0.5, 20)
    assert (plugin.enhancer.seed, plugin.enhancer.precision) == (3, "fp32")
    plugin.max_attenuation_db = None
    choice.restore()
    assert (*setting(plugin), plugin.mix, plugin.max_attenuation_db) == ("base", 112, 0.5, None)


@pytest.mark.parametrize(
    ("settings", "load", "expected"),
    [({}, 0.8, ("live", 80)), ({}, 3, ("live", 80)), ({"frames_per_step": 2}, 0.8, ("small", 80))],
)
def test_a_default_that_is_too_slow_gives_way_with_a_warning(measure, settings, load, expected):
    plugin = DiffusionBuffer(mix=0.5, **settings)
    with pytest.warns(RuntimeWarning, match=f"too slow.*Using {expected[0]} .*{expected[1]} ms"):
        assert measure(plugin, load, cheaper_load=0.3).load == pytest.approx(0.3)
    assert (*setting(plugin), plugin.mix) == (*expected, 0.5)


@pytest.mark.parametrize("settings", [{"model": "base"}, {"latency_ms": 48}])
def test_a_named_model_or_a_low_latency_is_kept_and_reported(measure, settings):
    plugin = DiffusionBuffer(**settings)
    enhancer = plugin.enhancer
    with pytest.warns(RuntimeWarning, match="barely keeps up"):
        measure(plugin, 0.9)
    with pytest.raises(RuntimeError, match=r"one second takes 60\.0 s.*GPU"):
        measure(plugin, 60)
    assert plugin.enhancer is enhancer
