"""The measurement before a live run, on a clock that charges each model a set load."""

import types

import pytest
from pedalboard import Gain

from diffbuf.plugin_bridge import Chain, DiffusionBuffer, effect
from diffbuf.plugin_bridge.live import warm_up
from diffbuf.runtime import Enhancer


@pytest.fixture
def measure(monkeypatch, identity_model):
    class Standin(Enhancer):
        def __init__(self, model="base", **settings):
            super().__init__(identity_model, **settings)
            self.model_name = model

    def run(plugin, **loads):
        clock = types.SimpleNamespace(now=0.0)

        def perf_counter():
            clock.now += 0.01 * loads[plugin.enhancer.model_name]
            return clock.now

        monkeypatch.setattr(warm_up, "time", types.SimpleNamespace(perf_counter=perf_counter))
        return warm_up.measure_chain(Chain([Gain(0), Chain([plugin])]), 48000, 1, 480)

    monkeypatch.setattr(effect, "Enhancer", Standin)
    return run


@pytest.mark.filterwarnings("error")
def test_base_stays_when_it_keeps_up(measure):
    plugin = DiffusionBuffer()
    timing = measure(plugin, base=0.5)
    assert plugin.enhancer.model_name == "base"
    assert timing.load == pytest.approx(0.5)
    assert timing.latency_samples == plugin.latency_samples


@pytest.mark.parametrize("load", [0.8, 3])
def test_small_takes_over_with_the_same_settings_if_no_model_was_named(measure, load):
    plugin = DiffusionBuffer(latency_ms=64)
    plugin.mix = 0.5
    with pytest.warns(RuntimeWarning, match="base is too slow.*small is used"):
        assert measure(plugin, base=load, small=0.3).load == pytest.approx(0.3)
    assert (plugin.enhancer.model_name, plugin.mix, round(plugin.enhancer.latency_ms)) == ("small", 0.5, 64)


def test_a_named_model_is_kept_and_reported(measure):
    plugin = DiffusionBuffer("base")
    with pytest.warns(RuntimeWarning, match="barely keeps up"):
        measure(plugin, base=0.9)
    with pytest.raises(RuntimeError, match=r"one second takes 60\.0 s.*GPU"):
        measure(plugin, base=60)
    assert plugin.enhancer.model_name == "base"
