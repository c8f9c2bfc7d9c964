"""Threads, processes, garbage collection and exit. What could hang or crash runs in its own interpreter."""

import os
from concurrent.futures import ThreadPoolExecutor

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


def test_ctrl_c_at_any_moment_reaches_the_caller():
    result = run_script("""
        import signal
        from pedalboard import Pedalboard, Reverb
        from plugins import Halver, noise

        signal.signal(signal.SIGALRM, signal.default_int_handler)
        board, audio = Pedalboard([Reverb(), Halver()]), noise(200000)
        expected = board(audio, 16000)
        for attempt in range(100):
            try:
                signal.setitimer(signal.ITIMER_REAL, 2e-5 * (attempt + 1))
                for _ in range(1000):
                    board(audio, 16000)
                raise AssertionError("the interrupt was swallowed")
            except KeyboardInterrupt:
                assert (board(audio, 16000) == expected).all()
    """)
    assert not result.stderr


def test_plugins_come_and_go_without_leaks_and_exit_is_clean(tmp_path):
    code = """
        import gc, threading
        from pedalboard import Pedalboard
        from plugins import Halver, noise
        from diffbuf.plugin_bridge.vst3 import host

        gc.set_threshold(5, 1, 1)
        for _ in range(60):
            cycle = [Halver()]
            cycle.append(cycle)
            threading.Thread(target=Pedalboard([Halver(), cycle[0]]), args=(noise(999), 16000)).start()
        for thread in threading.enumerate()[1:]:
            thread.join()
        gc.collect()
        alive_at_exit = Pedalboard([Halver()])
        assert len(host._loaded) <= 3
        alive_at_exit(noise(999), 16000, reset=False)
    """
    assert not run_script(code, os.environ | {"TMPDIR": str(tmp_path), "ORT_DISABLE_TELEMETRY": "1"}).stderr
    assert not list(tmp_path.iterdir())


def test_a_forked_process_uses_old_plugins_and_new_ones():
    run_script("""
        import multiprocessing
        from pedalboard import Pedalboard
        from plugins import Halver, noise

        inherited = Halver()

        def job(_):
            return Pedalboard([inherited, Halver()])(noise(999), 16000)

        with multiprocessing.get_context("fork").Pool(2) as pool:
            assert all((output == noise(999) / 4).all() for output in pool.map(job, range(6)))
    """)
