"""Ctrl-C, processes, garbage collection and exit. What could hang or crash runs in its own interpreter."""

import os

import pytest
from plugins import needs_bridge, run_script

pytestmark = needs_bridge


def test_ctrl_c_at_any_moment_reaches_the_caller():
    result = run_script("""
        import signal, threading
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
        other = threading.Thread(target=board.reset)  # it would wait for any lock that was left held
        other.start()
        other.join()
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


def test_a_plugin_is_not_destroyed_by_a_collection_on_another_thread():
    run_script("""
        import gc, threading
        from plugins import Halver
        from diffbuf.plugin_bridge.vst3 import host

        collecting, loaded = threading.Event(), threading.Event()

        class Slow:
            def __del__(self):
                collecting.set()
                loaded.wait()

        gc.disable()
        cycle = [Halver(), Slow()]
        cycle.append(cycle)
        del cycle
        component, collector = host._loaded[0].component, threading.Thread(target=gc.collect)
        collector.start()
        collecting.wait()
        Halver()
        loaded.set()
        collector.join()
        assert component.abandoned and component.in_use
        Halver()
        assert not component.in_use
    """)


@pytest.mark.parametrize("board", ["Pedalboard([Reverb(), Halver()])", "Chain([Reverb(), Halver()])"])
def test_daemon_threads_may_be_processing_at_exit(board):
    result = run_script(f"""
        import threading, time, types
        from pedalboard import Pedalboard, Reverb
        from plugins import Halver, noise
        from diffbuf.plugin_bridge import Chain

        class Linger:  # gives the threads time to ask for the GIL while the interpreter is taken apart
            def __del__(self, sleep=time.sleep):
                sleep(0.3)

        def repeat(job, *arguments):
            while True:
                job(*arguments)

        sys.modules["linger"] = types.ModuleType("linger")
        sys.modules["linger"].linger, board = Linger(), {board}
        for job in [(board, noise(99999), 16000), (board, noise(99999), 16000, 512, False), (board.reset,)]:
            threading.Thread(target=repeat, args=job, daemon=True).start()
        time.sleep(0.1)
    """)
    assert not result.stderr


def test_an_atexit_handler_creates_and_runs_boards():
    result = run_script("""
        import atexit

        @atexit.register  # before any other, so that it is called last
        def handler():
            for count in range(1, 6):
                board = Pedalboard([Mix([Halver(), *(Gain(0) for _ in range(count))])])
                print(board(np.ones(999), 16000)[0])

        import numpy as np
        from pedalboard import Gain, Mix, Pedalboard
        from plugins import Halver

        Halver()
    """)
    assert result.stdout.split() == ["1.5", "2.5", "3.5", "4.5", "5.5"]


def test_a_process_forked_by_another_thread_gets_plugins_without_the_bridge():
    result = run_script("""
        import os, threading
        from plugins import Halver

        def fork():
            if not os.fork():
                print(Halver().bridge_obstacle, flush=True)
                os._exit(0)
            os.wait()

        first, thread = Halver(), threading.Thread(target=fork)
        thread.start()
        thread.join()
    """)
    assert "main thread" in result.stdout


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
