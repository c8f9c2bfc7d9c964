"""A Python plug-in inside pedalboard's own containers."""

import gc
import inspect
import weakref

import numpy as np
import pedalboard
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from pedalboard import Gain, HighpassFilter, Mix, Pedalboard
from plugins import Halver, in_blocks, needs_bridge, noise

pytestmark = needs_bridge


def fail(error):
    def hook():
        raise error

    return hook


def test_the_entry_stub_was_built():
    assert Halver().bridge_obstacle is None


@pytest.mark.parametrize("rate", [16000, 44100, 48000])
@pytest.mark.parametrize("channels", [1, 2, 6])
def test_nested_containers_compensate_the_latency(rate, channels):
    plugin, audio = Halver(), noise(channels, 5000)
    board = Pedalboard([Gain(0), Pedalboard([pedalboard.Chain([plugin])])])
    assert_array_equal(in_blocks(board, audio, rate), audio / 2)  # straight after construction
    assert_array_equal(board(audio, rate), audio / 2)
    assert plugin.reported_latency_samples == rate // 50


@pytest.mark.filterwarnings("ignore:Many short blocks")
def test_every_channel_count_up_to_32():
    board = Pedalboard([Halver()])
    for channels in range(1, 33):
        assert_array_equal(board(noise(channels, 900), 16000), noise(channels, 900) / 2)


def test_latencies_add_up_in_series():
    board, audio = Pedalboard([Halver(20), Gain(0), Halver(7)]), noise(5000)
    assert_array_equal(in_blocks(board, audio, 16000, [100]), audio / 4)
    assert_array_equal(board(audio, 16000), audio / 4)


def test_growing_blocks_keep_the_state():
    audio = noise(9000)
    assert_array_equal(in_blocks(Pedalboard([Halver()]), audio, 16000, [0, 1, 50, 700, 3000]), audio / 2)


def test_a_reset_clears_the_state_without_rebuilding_the_plugin():
    plugin = Halver()
    board = Pedalboard([plugin])
    board(noise(1000), 16000, reset=False)
    board.reset()
    assert not in_blocks(board, np.zeros(1000, np.float32), 16000).any()
    assert plugin._reload_type == pedalboard.ExternalPluginReloadType.ClearsAudioOnReset


def test_a_stream_can_pass_between_a_container_and_the_plugin():
    plugin, audio = Halver(), noise(2000)
    board = Pedalboard([plugin])
    pieces = [board(audio[:1000], 16000, reset=False), plugin(audio[1000:], 16000, reset=False)]
    assert_array_equal(np.concatenate(pieces), audio[:-320] / 2)


@pytest.mark.parametrize("error", [ZeroDivisionError("in the callback"), KeyboardInterrupt()])
@pytest.mark.parametrize("reset", [True, False])
@pytest.mark.parametrize("container", [Mix, pedalboard.Chain])
def test_an_exception_reaches_the_caller_and_the_plugin_recovers(error, reset, container):
    plugin, audio = Halver(), noise(20000)
    board = Pedalboard([HighpassFilter(1), container([pedalboard.Chain([plugin])])])
    plugin.line.hook = fail(error)
    with pytest.raises(type(error)) as caught:
        board(audio, 16000, reset=reset)
    assert caught.value is error
    plugin.line.hook = lambda: None
    assert_allclose(in_blocks(board, audio, 16000), audio / 2, atol=0.01)


def test_an_exception_with_no_caller_is_printed_and_mutes(capsys):
    plugin = Halver()
    plugin.line.hook = fail(ZeroDivisionError("in the callback"))
    assert not pedalboard.process(noise(20000), 16000, [plugin]).any()
    assert capsys.readouterr().err.count("ZeroDivisionError: in the callback") == 1


def test_a_plugin_that_was_freed_inside_a_container_is_an_error():
    plugin, board = Halver(), Pedalboard()
    inspect.unwrap(pedalboard.PluginContainer.append)(board, plugin)
    del plugin
    with pytest.raises(RuntimeError, match="Keep a reference"):
        board(noise(999), 16000)


def test_output_of_the_wrong_length_is_an_error():
    plugin = Halver()
    plugin.line.process = lambda block, sample_rate: block[:, 1:]
    with pytest.raises(ValueError, match="length"):
        Pedalboard([plugin])(noise(1000), 16000)


def test_containers_keep_the_python_object():
    board = Pedalboard([pedalboard.Chain([Halver()]), Gain(0)])
    board[0].append(Halver())
    board.insert(0, Halver())
    board[2] = Mix([Halver()])
    gc.collect()
    assert all(isinstance(plugin, Halver) for plugin in [board[0], *board[1], board[2][0]])
    assert_array_equal(board(noise(999), 16000), noise(999) / 16)


@pytest.mark.parametrize("drop", [lambda boards: boards.clear(), lambda boards: boards[0].__delitem__(0)])
def test_a_dropped_plugin_frees_its_processor(drop):
    boards = [Pedalboard([Halver()])]
    line = weakref.ref(boards[0][0].line)
    drop(boards)
    gc.collect()
    assert line() is None


def test_one_instance_twice_is_refused():
    plugin = Halver()
    with pytest.raises(RuntimeError, match="multiple times"):
        Pedalboard([plugin, plugin])(noise(100), 16000)


def test_boards_without_python_plugins_work_as_before():
    board = Pedalboard(plugins=[Gain(6), None, Mix([Gain(0), Gain(0)])])
    board.append(plugin=pedalboard.Chain())
    board.remove(board[3])
    assert len(board) == 3 and board[0] in board
    output = board.process(input_array=noise(2, 50), sample_rate=8000, buffer_size=7, reset=False)
    assert_allclose(output, noise(2, 50) * 2 * 10**0.3, rtol=1e-5)
    with pytest.raises(TypeError):
        Pedalboard([object()])
