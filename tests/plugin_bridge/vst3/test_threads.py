"""Containers that several threads use at once."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from numpy.testing import assert_array_equal
from pedalboard import Pedalboard
from plugins import Halver, needs_bridge, noise, run_script

from diffbuf.plugin_bridge import Chain

pytestmark = needs_bridge


def test_a_plugin_from_another_thread_works_but_native_containers_refuse_it():
    with ThreadPoolExecutor(1) as pool:
        plugin = pool.submit(Halver).result()
    assert_array_equal(Chain([plugin])(noise(999), 16000), noise(999) / 2)
    with pytest.raises(TypeError, match=r"main thread.*Chain"):
        Pedalboard([plugin])
    assert_array_equal(Pedalboard([Halver()])(noise(999), 16000), noise(999) / 2)


def test_threads_process_their_own_boards_and_a_shared_one():
    shared, audio = Pedalboard([Halver()]), noise(30000)
    boards = [shared] * 8 + [Pedalboard([Halver()]) for _ in range(8)]
    with ThreadPoolExecutor(4) as pool:
        for output in pool.map(lambda board: board(audio, 16000, 512), boards):
            assert_array_equal(output, audio / 2)


def test_a_board_can_be_used_while_another_thread_processes_it():
    run_script("""
        import threading, time
        from pedalboard import Chain, Gain, Pedalboard
        from plugins import Halver, noise

        plugin, beside = Halver(), Chain([Gain(0)])
        board, other_board = Pedalboard([Chain([plugin]), beside]), Pedalboard([plugin])
        inside = threading.Event()
        plugin.line.hook = lambda: (inside.set(), time.sleep(0.01))
        for use in [
            lambda: len(board), lambda: board[0], lambda: plugin in board, lambda: repr(board),
            lambda: board.append(Gain(0)), lambda: len(beside), board.reset, other_board.reset, plugin.reset,
        ]:
            inside.clear()
            thread = threading.Thread(target=board, args=(noise(2000), 16000, 512))
            thread.start()
            inside.wait()
            use()
            thread.join()
    """)


@pytest.mark.parametrize("seed", [0, 1])
def test_random_operations_on_several_threads_neither_hang_nor_mix_up_audio(seed):
    result = run_script(f"""
        import runpy
        sys.argv[1:] = ["{seed}"]
        runpy.run_path({str(Path(__file__).with_name("stress.py"))!r})
    """)
    assert (result.stdout, result.stderr) == ("done\n", "")
