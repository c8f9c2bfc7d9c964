"""Live audio through real PortAudio devices on a private sound server.

PortAudio reads its environment once, so each run has its own process. Buffers are generous and
recordings are retried, because a busy machine causes real dropouts.
"""

import os
import re
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
from plugins import needs_bridge, noise, run_script, script_command
from rig import PROGRAMS, RATE, Rig, delay_ms, wait_until
from scipy.signal import butter, sosfilt
from support import REPOSITORY, level_db, speech

from diffbuf.plugin_bridge.live.sound_server import watch_server

LIVE = [sys.executable, "-m", "diffbuf.cli", "live"]
# Low, so that the correlation survives the slight changes of speed that hold the delay.
PROBE = sosfilt(butter(4, 500, fs=RATE, output="sos"), 5 * noise(RATE // 2))
both_servers = pytest.mark.parametrize("rig", PROGRAMS, indirect=True)


@pytest.fixture
def rig(request):
    server = getattr(request, "param", "pulseaudio")
    if missing := [program for program in PROGRAMS[server] if not shutil.which(program)]:
        required = server == "pulseaudio" and os.environ.get("CI") == "true"
        (pytest.fail if required else pytest.skip)(f"{missing[0]} is not installed")
    with Rig(server) as running:
        yield running


class Run:
    """A program on the rig. Returns once it has printed ``ready``."""

    def __init__(self, rig, *command, ready="Ctrl-C stops"):
        self._log = rig.folder / f"{time.monotonic_ns()}.log"
        with self._log.open("w") as log:
            self.process = rig.spawn(*command, stdin=subprocess.PIPE, stdout=log, stderr=log)
        wait_until(lambda: ready in self.output or self.process.poll() is not None, 60)
        assert ready in self.output

    @property
    def output(self):
        return self._log.read_text()

    def end(self, with_signal=signal.SIGINT):
        self.process.send_signal(with_signal)
        return self.process.wait(30)

    def tell(self, line):
        self.process.stdin.write(f"{line}\n".encode())
        self.process.stdin.flush()


def heard_delay_ms(rig):
    """The delay of a probe that came through whole."""
    for _ in range(5):
        delay, likeness = delay_ms(*rig.record(PROBE))
        if likeness > 0.9:
            return delay
    raise AssertionError(f"the probe never came through (likeness {likeness:.2f})")


def run_command(rig, *options):
    return subprocess.run([*LIVE, *options], env=rig.env, capture_output=True, text=True, timeout=90)


def test_the_command_plays_shows_its_status_recovers_and_exits(rig, identity_model):
    run = Run(rig, *LIVE, "--model", identity_model, "-i", "pulse", "-o", "0", "--buffer-ms", "200")
    before = heard_delay_ms(rig)
    run.process.send_signal(signal.SIGSTOP)
    time.sleep(1.5)
    run.process.send_signal(signal.SIGCONT)
    assert heard_delay_ms(rig) == pytest.approx(before, abs=60)
    wait_until(lambda: "dropouts" in run.output)
    assert run.end() == 0
    shown = re.search(r"in +-\d+ dB +out +-\d+ dB +delay +(\d+) ms +load +\d+% +dropouts \d", run.output)
    assert int(shown[1]) == pytest.approx(before, abs=80)
    assert re.search(r"with [1-9]\d* dropout.*\n.*--buffer-ms", run.output)
    assert "Traceback" not in run.output


@needs_bridge
def test_a_stalled_chain_sheds_its_backlog_and_its_error_reaches_the_caller(rig):
    code = """
        import time
        from pedalboard import Gain, Pedalboard
        from plugins import Halver
        from diffbuf.plugin_bridge import Live

        board, pauses = Pedalboard([Halver(), Gain(0)]), []
        board[0].line.hook = lambda: pauses and time.sleep(pauses.pop())
        with Live(board, buffer_ms=200) as live:
            print("up", flush=True)
            input()
            pauses.append(1.5)
            while pauses or live.status.dropouts == 0:
                board[1].gain_db = len(board)  # while the other thread is inside it
            print("stalled", flush=True)
            input()
            pauses.append("no number")
            live.wait()
    """
    run = Run(rig, *script_command(code), ready="up")
    before = heard_delay_ms(rig)
    run.tell("stall")
    wait_until(lambda: "stalled" in run.output)
    assert heard_delay_ms(rig) == pytest.approx(before, abs=60)
    run.tell("fail")
    assert run.process.wait(30) == 1
    assert run.output.splitlines()[-1].startswith("TypeError")


@needs_bridge
def test_the_example_removes_noise_and_keeps_speech(rig):
    example = REPOSITORY / "examples" / "live_chain.py"
    run = Run(rig, sys.executable, example, ready="dropouts")
    said, heard = rig.record(noise(2 * RATE) / 5)
    assert level_db(heard) < level_db(said) - 15
    said, heard = rig.record(speech(RATE)[: 3 * RATE] + noise(3 * RATE) / 5)
    assert level_db(heard) > level_db(said) - 10
    assert run.end() == 0


@needs_bridge
def test_an_effect_without_a_model_is_live_during_the_run_and_as_before_afterwards(rig):
    code = """
        import numpy as np
        from pedalboard import Gain, Pedalboard
        from support import noisy_speech
        from diffbuf.plugin_bridge import DiffusionBuffer, Live
        from diffbuf.plugin_bridge.live import warm_up

        warm_up.SAFE_LOAD = 1
        board, audio = Pedalboard([DiffusionBuffer(mix=0.9), Gain(0)]), noisy_speech()[:16000]
        before = board(audio, 16000, reset=False)
        with Live(board, buffer_ms=200) as live:
            assert (board[0].enhancer.model_name, board[0].mix) == ("live", 0.9)
            assert round(board[0].enhancer.latency_ms) == 48
            during = live.wait(1)
        assert np.array_equal(board(audio, 16000, reset=False), before)
        assert abs(live.status.delay_ms - live.status.buffer_ms - during.delay_ms + during.buffer_ms) < 40
    """
    run_script(code, rig.env)


@both_servers
def test_an_output_that_keeps_running_dry_is_reopened_with_more_buffer_on_the_same_device(rig):
    code = """
        import time
        from pedalboard import Gain
        from diffbuf.plugin_bridge import Live
        from diffbuf.plugin_bridge.live.relay import Relay

        def late_play(relay, *arguments, play=Relay.play):
            if relay.output.buffer_seconds < 0.03 and relay.output.frames // len(arguments[0]) % 50 == 49:
                time.sleep(0.1)
            play(relay, *arguments)

        Relay.play = late_play
        with Live(Gain(0), virtual_mic="clean") as live:
            while live._relay.output.buffer_seconds < 0.03:
                live.wait(0.1)
            print("reopened", flush=True)
            live.wait()
    """
    run = Run(rig, *script_command(code), ready="reopened")
    wait_until(lambda: delay_ms(PROBE, rig.record(PROBE, "clean", 1)[0])[1] > 0.9)
    rig.pactl("unload-module", rig.modules["mic"])
    assert run.process.wait(30) == 1
    assert "Was it unplugged?" in run.output


def test_the_server_is_asked_again_only_after_a_change(rig, monkeypatch):
    monkeypatch.setattr(os, "environ", rig.env)
    with watch_server() as may_have_changed:
        wait_until(lambda: rig.pactl("info") and not may_have_changed())
        rig.pactl("unload-module", rig.modules["mic"])
        wait_until(may_have_changed)
        wait_until(lambda: not may_have_changed())
        rig.process.kill()
        wait_until(lambda: may_have_changed() and may_have_changed())


@both_servers
def test_the_virtual_mic_carries_the_signal_even_as_the_default(rig, identity_model):
    modules = rig.pactl("list", "short", "modules")
    run = Run(rig, *LIVE, "--model", identity_model, "--buffer-ms", "200", "--virtual-mic")
    rig.pactl("set-default-source", "diffbuf")  # the server then moves our own input there too
    wait_until(lambda: delay_ms(PROBE, rig.record(PROBE, "diffbuf", 1)[0])[1] > 0.9)
    assert not rig.record(PROBE)[1].any()  # nothing reaches the speaker
    assert ("norewinds" in rig.pactl("list", "short", "modules")) == (rig.server == "pulseaudio")
    assert "exists already" in run_command(rig, "--model", identity_model, "--virtual-mic").stderr
    assert run.end() == 0
    assert rig.pactl("list", "short", "modules") == modules


@pytest.mark.parametrize("ending", [signal.SIGTERM, signal.SIGKILL])
def test_the_virtual_mic_goes_when_the_process_is_killed(rig, identity_model, ending):
    sources = rig.names("sources")
    run = Run(rig, *LIVE, "--model", identity_model, "--virtual-mic", "clean-voice")
    assert "clean-voice" in rig.names("sources")
    run.end(ending)
    wait_until(lambda: rig.names("sources") == sources)
    wait_until(lambda: len(rig.pactl("list", "short", "clients").splitlines()) == 1)  # the one that asks


@both_servers
@pytest.mark.parametrize(("device", "options"), [("mic", []), ("speaker", []), ("mic", ["--virtual-mic"])])
def test_an_unplugged_device_is_reported_and_not_replaced(rig, identity_model, device, options):
    run = Run(rig, *LIVE, "--model", identity_model, *options)
    rig.pactl("unload-module", rig.modules[device])
    assert run.process.wait(30) == 1
    assert re.match(r"Error: .*Was it unplugged\?", run.output.splitlines()[-1])
    assert "diffbuf" not in rig.names("sources")


def test_a_vanished_server_is_reported(rig, identity_model):
    run = Run(rig, *LIVE, "--model", identity_model)
    rig.process.kill()
    assert run.process.wait(30) == 1
    assert re.match(
        r"Error: The (audio device '\w+' has stopped|sound server failed)", run.output.splitlines()[-1]
    )


def test_devices_are_listed_and_a_timed_stereo_run_ends(rig, identity_model):
    assert "pulse, ALSA" in run_command(rig, "--list-devices").stdout
    options = ["--model", identity_model, "--seconds", "1", "--channels", "2", "--sample-rate", "44100"]
    result = run_command(rig, *options)
    assert result.returncode == 0
    assert "2 channel(s) at 44100 Hz" in result.stderr and "Stopped after" in result.stderr


def test_bad_choices_are_named(rig):
    code = """
        import pytest
        from pedalboard import Gain
        from diffbuf.plugin_bridge import Live

        for options, message in [
            ({"input_device": "no such"}, "No input device matching 'no such'.*--list-devices"),
            ({"output_device": 999}, "no output device 999"),
            ({"channels": 999}, "do not both take 999 channel"),
            ({"buffer_ms": float("nan")}, "buffer_ms must be"),
            ({"virtual_mic": "a b=c"}, "name takes a letter"),
            ({"virtual_mic": "a", "output_device": 0}, "either"),
        ]:
            with pytest.raises(ValueError, match=message):
                Live(Gain(), **options)
    """
    run_script(code, rig.env)


def test_a_forgotten_run_ends_with_the_interpreter(rig):
    code = """
        from plugins import Halver
        from diffbuf.plugin_bridge import Live

        Live(Halver(), virtual_mic="forgotten").start()
    """
    run_script(code, rig.env)
    assert "forgotten" not in rig.names("sources")


def test_without_a_server_the_virtual_mic_says_what_it_needs(rig, identity_model):
    rig.process.kill()
    result = run_command(rig, "--model", identity_model, "--virtual-mic")
    assert result.returncode == 1
    assert "needs PulseAudio or PipeWire" in result.stderr


def test_missing_portaudio_is_one_line():
    code = """
        import ctypes.util
        from diffbuf.cli.main import main

        ctypes.util.find_library = lambda name: None
        main(["live", "--list-devices"])
    """
    result = subprocess.run(script_command(code), capture_output=True, text=True, timeout=90)
    assert result.returncode == 1
    assert re.fullmatch(r"Error: Live audio needs the PortAudio library.*libportaudio2\n", result.stderr)


@needs_bridge
def test_pedalboards_audio_stream_is_refused_with_advice(rig):
    code = """
        import pytest
        from pedalboard import Chain, Gain, Pedalboard
        from pedalboard.io import AudioStream
        from plugins import Halver

        board = Pedalboard([Chain([Halver()])])
        speaker = AudioStream.default_output_device_name
        stream = AudioStream(output_device_name=speaker, plugins=Pedalboard([Chain()]))
        for attempt in [
            lambda: AudioStream(None, speaker, board),
            lambda: AudioStream(output_device_name=speaker, plugins=board),
            lambda: setattr(stream, "plugins", board),
            lambda: stream.plugins.append(board[0][0]),
            lambda: stream.plugins[0].insert(0, board),
        ]:
            with pytest.raises(TypeError, match=r"AudioStream cannot.*Live"):
                attempt()
        with stream:  # without Python plug-ins, it works as before
            stream.plugins.append(Gain(0))
        assert len(stream.plugins) == 2
    """
    # pedalboard brings its own ALSA library, which has to be shown the system's plug-ins.
    plugins = next(Path("/usr").glob("lib*/**/alsa-lib"))
    run_script(code, rig.env | {"ALSA_PLUGIN_DIR": str(plugins)})
