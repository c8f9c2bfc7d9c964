"""When pedalboard's methods are wrapped, and what was under way by then. Each test has a new interpreter."""

import shutil
from pathlib import Path

import pytest
from plugins import needs_bridge, run_script
from rig import Rig

pytestmark = needs_bridge


def test_only_a_bridged_plugin_wraps_the_processing():
    run_script("""
        from concurrent.futures import ThreadPoolExecutor
        import pedalboard, pytest

        def methods():
            owners = [pedalboard.PluginContainer, pedalboard.Chain, pedalboard.Mix, pedalboard.io.AudioStream]
            return [item for owner in owners for item in vars(owner).items()]

        def changed():
            return {name for name, method in methods() if not any(method is old for _, old in original)}

        original = methods()
        import diffbuf.plugin_bridge
        from plugins import Halver
        assert not changed()

        unbridged = ThreadPoolExecutor(1).submit(Halver).result()
        assert changed() == {"__init__", "__setitem__", "append", "insert", "__delitem__", "remove"}
        with pytest.raises(TypeError, match=r"main thread.*Chain"):
            pedalboard.Pedalboard([unbridged])

        Halver()
        assert {"process", "__call__", "reset", "__len__", "plugins"} < changed()
    """)


@pytest.mark.parametrize(
    "build",
    [
        "board.append(Halver())",  # the method is looked up before the first plug-in exists
        "board.insert(0, Mix([Halver(), Chain([Halver(3), Invert()]), Halver(7)]))",
        "diffbuf.plugin_bridge.Chain(); board.append(Halver())",
        "inner = Chain(); board.append(inner); plugin = Halver(); inner.append(plugin); del inner, plugin",
    ],
)
def test_an_older_container_takes_and_keeps_a_plugin(build):
    run_script(f"""
        import gc
        from numpy.testing import assert_allclose
        from pedalboard import Chain, Invert, Mix, Pedalboard
        from plugins import Halver, in_blocks, noise
        import diffbuf.plugin_bridge

        board = Pedalboard()
        {build}
        gc.collect()
        Halver()
        assert_allclose(in_blocks(board, noise(999), 16000), noise(999) / 2, atol=1e-7)
        assert isinstance(board[0] if isinstance(board[0], Halver) else board[0][0], Halver)
    """)


@pytest.mark.parametrize(
    ("before", "use"),
    [("", "board.append(Halver())"), ("Chain()", "board[1] = Halver()"), ("", "Halver(); board.reset()")],
)
def test_an_older_container_may_have_calls_running_and_waiting(before, use):
    run_script(f"""
        import faulthandler, threading, time
        from pedalboard import Gain, Pedalboard, Reverb
        from plugins import Halver, noise
        from diffbuf.plugin_bridge import Chain

        faulthandler.dump_traceback_later(30, exit=True)
        {before}
        board, audio = Pedalboard([Reverb(), *(Gain(0) for _ in range(8))]), noise(6_000_000)
        threads = [threading.Thread(target=board, args=(audio, 16000)) for _ in range(3)]
        for thread in threads:
            thread.start()
        {use}
        while any(thread.is_alive() for thread in threads):
            len(board)
            time.sleep(0.001)
    """)


def test_taking_a_plugin_does_not_disturb_the_stream_of_an_older_container():
    run_script("""
        import threading
        import numpy as np
        from pedalboard import Pedalboard, Reverb
        from plugins import Halver, noise

        threading.Thread(target=threading.main_thread().join).start()
        board, audio = Pedalboard([Reverb()]), noise(8000)
        board(audio[:4000], 16000, reset=False)
        board.append(Halver(0))
        np.testing.assert_allclose(board(audio[4000:], 16000, reset=False), Reverb()(audio, 16000)[4000:] / 2)
    """)


@pytest.mark.skipif(not shutil.which("pulseaudio"), reason="pulseaudio is not installed")
def test_older_audio_streams_refuse_a_plugin():
    code = """
        import pytest
        from pedalboard import Pedalboard
        from pedalboard.io import AudioStream
        from plugins import Halver

        speaker, board = AudioStream.default_output_device_name, Pedalboard()
        idle = AudioStream(output_device_name=speaker, plugins=board)
        with AudioStream(output_device_name=speaker, plugins=Pedalboard()) as running:
            with pytest.raises(TypeError, match="AudioStream cannot"):
                running.plugins.append(Halver())
            assert len(running.plugins) == 0
        board.append(Halver())
        with pytest.raises(TypeError, match="AudioStream cannot"), idle:
            pass
    """
    with Rig() as rig:
        run_script(code, rig.env | {"ALSA_PLUGIN_DIR": str(next(Path("/usr").glob("lib*/**/alsa-lib")))})


def test_the_first_plugin_is_freed_like_any_other():
    run_script("""
        import weakref
        from pedalboard import Pedalboard
        from plugins import Halver

        assert weakref.ref(Pedalboard([Halver()])[0].line)() is None
    """)


@pytest.mark.parametrize("name", ["PluginContainer.remove", "io.AudioStream.plugins", "VST3Plugin"])
def test_a_missing_attribute_is_named_and_nothing_is_wrapped(name):
    run_script(f"""
        import pedalboard, pytest
        del pedalboard.{name}
        from plugins import Halver

        for _ in range(2):
            with pytest.raises(RuntimeError, match="needs pedalboard.{name}.*pip install pedalboard=="):
                Halver()
        assert not hasattr(pedalboard.PluginContainer.append, "__wrapped__")
    """)
