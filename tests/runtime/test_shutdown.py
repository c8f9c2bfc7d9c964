"""Threads that still process audio when the interpreter exits."""

import subprocess
import sys
import textwrap

import pytest

# The interpreter lingers while it takes this module apart, which lets a daemon thread ask for the GIL.
PREAMBLE = """
import atexit, os, queue, sys, threading, time, types
import numpy as np

class Linger:
    def __del__(self, sleep=time.sleep):
        sleep(0.3)

sys.modules["linger"] = types.ModuleType("linger")
sys.modules["linger"].linger = Linger()
audio = 0.1 * np.random.default_rng(0).standard_normal(8000, np.float32)

def repeat_on_a_daemon_thread(job):
    def repeat():
        while True:
            job()
    threading.Thread(target=repeat, daemon=True).start()
    time.sleep(0.1)
"""


def output_of(code):
    command = [sys.executable, "-c", PREAMBLE + textwrap.dedent(code)]
    result = subprocess.run(command, capture_output=True, text=True, timeout=90)
    assert (result.returncode, result.stderr) == (0, "")
    return result.stdout


@pytest.mark.parametrize(
    "job",
    [
        "stream.process(audio)",
        "stream.process(np.tile(audio, 1200)); print('exit waited for ten minutes of audio')",
        "Enhancer('small', 'cpu').stream(16000)",
    ],
)
def test_a_busy_daemon_thread_neither_aborts_nor_delays_the_exit(job):
    code = f"""
        from diffbuf.runtime import Enhancer, shutdown

        shutdown.MAX_WAIT_SECONDS = 1000
        stream = Enhancer("small", "cpu").stream(16000)

        def job():
            {job}

        repeat_on_a_daemon_thread(job)
    """
    assert output_of(code) == ""


def test_other_threads_and_atexit_handlers_still_process():
    code = """
        blocks, outputs = queue.Queue(), queue.Queue()

        @atexit.register  # before the import, so it is called after any handler of ours
        def handler():
            blocks.put(audio)
            print("daemon", len(outputs.get()), "handler", len(enhancer.enhance(audio, 16000)))

        from diffbuf.runtime import Enhancer

        def outlive_the_main_thread():
            threading.main_thread().join()
            print("thread", len(enhancer.enhance(audio, 16000)))

        enhancer = Enhancer("small", "cpu")
        repeat_on_a_daemon_thread(lambda: outputs.put(enhancer.enhance(blocks.get(), 16000)))
        threading.Thread(target=outlive_the_main_thread).start()
    """
    assert output_of(code) == "thread 8000\ndaemon 8000 handler 8000\n"


@pytest.mark.skipif(sys.platform != "linux", reason="it forks")
def test_a_stuck_thread_holds_up_neither_the_exit_nor_that_of_a_forked_process():
    code = """
        import warnings
        from diffbuf.runtime import shutdown

        warnings.simplefilter("ignore", DeprecationWarning)  # about forking with threads
        shutdown.MAX_WAIT_SECONDS = 1000
        repeat_on_a_daemon_thread(shutdown.safe_at_exit(threading.Event().wait))
        if os.fork():
            print(os.wait()[1])
            shutdown.MAX_WAIT_SECONDS = 0.1
    """
    assert output_of(code) == "0\n"
