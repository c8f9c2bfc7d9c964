"""pedalboard's process and reset contract, and the chain that stands in for its containers."""

import warnings

import numpy as np
import pedalboard
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from pedalboard import Compressor, Gain, HighpassFilter, Mix, Pedalboard, Reverb
from plugins import BUILT_IN_EFFECTS, Halver, in_blocks, needs_bridge, noise

from diffbuf.plugin_bridge import Chain

CANNOT_STREAM = (pedalboard.PitchShift, pedalboard.GSMFullRateCompressor)


@pytest.fixture(
    params=["alone", "without the bridge", "in our chain", pytest.param("in a Mix", marks=needs_bridge)]
)
def plugin(request):
    if request.param == "without the bridge":
        request.getfixturevalue("no_bridge")
    if request.param == "in a Mix":
        return Pedalboard([Gain(0), Mix([Halver(), Mix([])])])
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


def test_flags_and_a_zero_buffer(plugin):
    assert plugin.is_effect and not plugin.is_instrument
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


@pytest.mark.parametrize("native", [kind for kind in BUILT_IN_EFFECTS if kind not in CANNOT_STREAM])
def test_native_effects_keep_their_state_in_our_chain_when_blocks_shrink_and_grow(native):
    chain, audio = Chain([HighpassFilter(300), Halver(), native()]), noise(2, 20000)
    blocks = in_blocks(chain, audio, 44100, [10, 1000, 1, 2, 4000])
    assert_allclose(blocks[:, :15000], chain(audio, 44100)[:, :15000], atol=1e-4)


def test_our_chain_runs_whole_recordings_through_effects_that_cannot_stream():
    audio = noise(20000)
    output = Chain([pedalboard.PitchShift(3), Halver(0)])(audio, 16000)
    assert_array_equal(output, pedalboard.PitchShift(3)(audio, 16000) / 2)


def test_a_whole_call_hears_the_same_ending_as_a_stream():
    ahead = Halver()
    delay = ahead.line.process
    ahead.line.process = lambda block, sample_rate: delay(block, sample_rate) + block  # 20 ms early
    chain, audio = Chain([Reverb(), ahead]), noise(9000)
    assert_allclose(in_blocks(chain, audio, 16000), chain(audio, 16000), atol=1e-6)


@pytest.mark.parametrize(
    "host", [lambda effects: effects[0], Chain, pytest.param(Pedalboard, marks=needs_bridge)]
)
def test_many_short_whole_calls_in_a_row_draw_one_warning(host):
    board = host([Halver(), Halver()])
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for frames, reset in [(16000, True)] * 20 + [(512, False)] * 20 + [(512, True), (16000, True)] * 20:
            board(noise(frames), 16000, reset=reset)
        for _ in range(20):
            Chain([Gain(0)])(noise(512), 16000)
            Pedalboard([Gain(0)])(noise(512), 16000)
        assert not caught
        for _ in range(50):
            board(noise(2, 8192), 16000)
    assert ["reset=False" in str(warning.message) for warning in caught] == [True]
    assert caught[0].filename == __file__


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
    chain[1:] = iter([second, Gain(6)])
    assert chain.pop().gain_db == 6 and chain[:] == [first, second]
    with pytest.raises(TypeError, match="effect plug-ins"):
        chain[:] = [second, print]
    assert_array_equal(chain(noise(9), 16000), noise(9) / 2)


@pytest.mark.parametrize(
    "use", [lambda p: Pedalboard([p]), lambda p: Mix([p]), lambda p: pedalboard.Chain().append(p)]
)
def test_native_containers_refuse_what_they_would_skip(no_bridge, use):
    with pytest.raises(TypeError, match=r"bridge.*diffbuf\.plugin_bridge\.Chain"):
        use(Halver())
    with pytest.raises(TypeError, match="not a native plug-in"):
        use(Chain())
