"""pedalboard's process and reset contract, and the chain that stands in for its containers."""

import copy
import pickle

import numpy as np
import pedalboard
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from pedalboard import Compressor, Gain, HighpassFilter, Mix, Pedalboard, Reverb
from plugins import Halver, in_blocks, needs_bridge, noise

from diffbuf.plugin_bridge import Chain
from diffbuf.plugin_bridge.vst3 import host


@pytest.fixture
def no_bridge(monkeypatch, tmp_path):
    monkeypatch.setattr(host, "STUB", tmp_path / "missing.so")


@pytest.fixture(params=["alone", "without the bridge", "in our chain"])
def plugin(request):
    if request.param == "without the bridge":
        request.getfixturevalue("no_bridge")
    return Chain([Gain(0), Halver(), Gain(0)]) if request.param == "in our chain" else Halver()


@pytest.mark.parametrize(
    "shape",
    [(1,), (5,), (20000,), (1, 1), (1, 500), (500, 1), (2, 500), (500, 2), (2, 1), (0,), (2, 0), (0, 2)],
)
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_whole_call_keeps_shape_and_alignment(plugin, shape, dtype):
    output = plugin(noise(*shape).astype(dtype), 16000)
    assert output.dtype == np.float32
    assert_array_equal(output, noise(*shape) / 2, strict=True)


def test_blocks_come_back_short_by_the_latency(plugin):
    assert [len(plugin.process(noise(256), 15000, reset=False)) for _ in range(4)] == [0, 212, 256, 256]


@pytest.mark.parametrize("sizes", [[1], [333], [0, 1, 2, 700, 9000]])
def test_any_cutting_gives_the_same_audio(plugin, sizes):
    audio = noise(2, 700 if sizes == [1] else 12000)
    plugin(audio[:, :0], 16000, reset=False)  # the layout of a first (2, 1) block would be a guess
    assert_array_equal(in_blocks(plugin, audio, 16000, sizes), audio / 2)


def test_square_blocks_take_the_layout_before_them_until_a_reset(plugin):
    for shape in [(2, 9), (9, 2)]:
        plugin(noise(*shape), 16000)
        assert_array_equal(plugin(noise(2, 2), 16000), noise(2, 2) / 2)
    plugin.reset()
    with pytest.raises(RuntimeError):
        plugin(noise(2, 2), 16000)


@pytest.mark.parametrize(
    ("audio", "error"),
    [
        ([0.0, 0.1], TypeError),
        (np.zeros(9, np.int16), TypeError),
        (np.zeros(9, np.float16), TypeError),
        (np.zeros((2, 3, 4)), RuntimeError),
        (np.zeros((0, 0)), RuntimeError),
    ],
)
def test_bad_audio_raises_what_pedalboard_raises(plugin, audio, error):
    for each in (Gain(0), plugin):
        with pytest.raises(error):
            each(audio, 16000)


def test_flags_copies_and_a_zero_buffer(plugin):
    assert plugin.is_effect and not plugin.is_instrument
    for duplicate in (copy.copy, copy.deepcopy, pickle.dumps):
        with pytest.raises(TypeError, match="cannot be copied"):
            duplicate(plugin)
    with pytest.raises(ValueError, match="buffer_size"):
        plugin(noise(9), 16000, buffer_size=0)


def test_the_input_is_left_alone(plugin):
    audio = noise(2, 999)
    plugin(audio, 16000)
    assert_array_equal(audio, noise(2, 999))


@needs_bridge
@pytest.mark.parametrize("shape", [(20000,), (2, 20000)])
def test_our_chain_equals_a_native_one(shape):
    def members(nest):
        return [HighpassFilter(300), nest([Halver(), Compressor(-30, 4)]), Mix([Reverb(), Gain(-6)])]

    ours, native, audio = Chain(members(Chain)), Pedalboard(members(Pedalboard)), noise(*shape)
    assert_allclose(in_blocks(ours, audio, 44100), in_blocks(native, audio, 44100), atol=1e-6)
    assert_allclose(ours(audio, 44100), native(audio, 44100), atol=1e-6)


def test_native_filters_keep_their_state_in_our_chain_when_blocks_grow():
    chain, audio = Chain([HighpassFilter(300), Halver(), HighpassFilter(300)]), noise(9000)
    assert_allclose(in_blocks(chain, audio, 16000, [10, 500, 4000]), chain(audio, 16000), atol=1e-6)


def test_our_chain_is_a_list():
    first, second = Halver(), Gain(0)
    chain = Chain([first])
    chain.append(second)
    chain.reverse()
    assert list(chain) == [second, first] and first in chain
    chain[0] = first
    with pytest.raises(RuntimeError, match="twice"):
        chain(noise(9), 16000)
    del chain[0]
    assert len(chain) == 1
    with pytest.raises(TypeError, match="effect plug-ins"):
        chain.append(print)


@pytest.mark.parametrize(
    "use", [lambda p: Pedalboard([p]), lambda p: Mix([p]), lambda p: pedalboard.Chain().append(p)]
)
def test_native_containers_refuse_what_they_would_skip(no_bridge, use):
    with pytest.raises(TypeError, match=r"bridge.*diffbuf\.plugin_bridge\.Chain"):
        use(Halver())
    with pytest.raises(TypeError, match="not a native plug-in"):
        use(Chain())
