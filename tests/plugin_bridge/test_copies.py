"""Copies and pickles of the effect and of our chain: the same settings, and a fresh state."""

import copy
import multiprocessing
import operator
import pickle
from concurrent.futures import ProcessPoolExecutor

import numpy as np
import pedalboard
import pytest
from numpy.testing import assert_array_equal
from pedalboard import Compressor, Gain, HighpassFilter, Mix, Pedalboard
from plugins import BUILT_IN_EFFECTS, needs_bridge
from support import noisy_speech

from diffbuf.plugin_bridge import Chain, DiffusionBuffer

duplicates = pytest.mark.parametrize(
    "duplicate", [copy.copy, copy.deepcopy, lambda original: pickle.loads(pickle.dumps(original))]
)


@duplicates
@pytest.mark.parametrize(
    "host", [lambda effect: effect, lambda effect: Chain([HighpassFilter(300), Chain([effect])])]
)
def test_a_copy_has_the_settings_and_begins_its_own_stream(small, duplicate, host):
    effect, audio = DiffusionBuffer(small, mix=0.7), noisy_speech()[8000:12000]
    effect.lookahead_frames, effect.max_attenuation_db = 1, 12
    original = host(effect)
    expected = original(audio, 16000, reset=False)
    twin = duplicate(original)
    effect.mix = 0
    assert_array_equal(twin(audio, 16000, reset=False), expected)
    assert len(original(audio, 16000, reset=False)) == len(audio)  # its stream goes on


@needs_bridge
def test_a_copy_is_bridged_wherever_it_can_be_and_shares_the_network(small, request):
    effect = DiffusionBuffer(small)
    twin = copy.deepcopy(effect)
    assert Pedalboard([effect, twin])[1] is twin and twin.enhancer._network is small._network
    request.getfixturevalue("no_bridge")
    assert "not built" in copy.deepcopy(effect).bridge_obstacle


@duplicates
def test_pedalboards_effects_and_containers_are_copied_with_the_chain(duplicate):
    effects = [kind() for kind in BUILT_IN_EFFECTS]
    nested = Pedalboard([Mix([Gain(-3), None, pedalboard.Chain([Compressor(-20, 3)])])])
    *twins, nested_twin = duplicate(Chain([*effects, nested]))
    assert len(twins) > 20
    for effect, twin in zip(effects, twins, strict=True):
        assert twin is not effect and repr(twin).split(" at 0x")[0] == repr(effect).split(" at 0x")[0]
    assert_array_equal(nested_twin(noisy_speech(), 16000), nested(noisy_speech(), 16000))


@duplicates
def test_a_member_that_cannot_be_rebuilt_is_named(duplicate):
    chain = Chain([pedalboard.Convolution(np.ones(9, np.float32), sample_rate=16000)])
    with pytest.raises(TypeError, match="cannot rebuild a Convolution"):
        duplicate(chain)


@pytest.mark.parametrize("method", ["spawn", pytest.param("fork", marks=needs_bridge)])
def test_process_pools_take_an_enhancer_an_effect_and_a_chain(small, method):
    audio, effect = noisy_speech()[8000:20000], DiffusionBuffer(small, mix=0.7)
    jobs = [small.enhance, effect, Chain([HighpassFilter(300), effect, Compressor(-30, 4)])]
    expected = [job(audio, 16000) for job in jobs]
    with ProcessPoolExecutor(2, multiprocessing.get_context(method)) as pool:
        outputs = [pool.submit(job, audio, 16000) for job in jobs]
        assert_array_equal([output.result(60) for output in outputs], expected)
        assert (
            pool.submit(operator.attrgetter("bridge_obstacle"), effect).result(60) == effect.bridge_obstacle
        )
