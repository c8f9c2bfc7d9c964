"""A private sound server with a microphone to speak into and a speaker to record, for tests and benchmarks.

The microphone and the speaker are the two channels of one sink. A recording of it therefore holds
what was said and what came out on the same clock, and their offset is the true delay.
"""

import collections
import contextlib
import os
import subprocess
import tempfile
import threading
import time
from pathlib import Path

import numpy as np
from scipy import signal

RATE = 48000
RAW = ["--raw", "--format=float32le", f"--rate={RATE}"]
WIREPLUMBER = 'load_module("metadata") device_defaults.enable() stream_defaults.enable()'
PROGRAMS = {
    "pulseaudio": ["pulseaudio", "pactl"],
    "pipewire": ["pipewire", "pipewire-pulse", "wireplumber", "pactl"],
}


def wait_until(condition, seconds=30):
    deadline = time.monotonic() + seconds
    while not condition():
        if time.monotonic() > deadline:
            raise TimeoutError(f"Still not true after {seconds} s: {condition}")
        time.sleep(0.05)


class Rig(contextlib.ExitStack):
    """Inside a ``with`` block, programs that run with ``env`` find this server and no other."""

    def __init__(self, server="pulseaudio"):
        super().__init__()
        self.server = server

    def __enter__(self):
        self.folder = Path(self.enter_context(tempfile.TemporaryDirectory(prefix="rig-")))
        inherited = {k: v for k, v in os.environ.items() if not k.startswith(("PULSE_", "PIPEWIRE_", "XDG_"))}
        self.env = inherited | {
            "HOME": str(self.folder),
            "XDG_RUNTIME_DIR": str(self.folder),
            "PULSE_SERVER": f"unix:{self.folder}/pulse/native",
            "DBUS_SESSION_BUS_ADDRESS": f"unix:path={self.folder}/no-bus",
            "DBUS_SYSTEM_BUS_ADDRESS": f"unix:path={self.folder}/no-bus",
        }
        try:
            self._start_server()
            self._add_devices()
        except BaseException:
            self.close()
            raise
        return self

    def spawn(self, *command, **options):
        """Start a program, which is killed at the end."""
        process = self.enter_context(subprocess.Popen(command, env=self.env, **options))
        self.callback(process.kill)
        return process

    def pactl(self, *arguments, check=True):
        command = ["pactl", *arguments]
        return subprocess.run(
            command, env=self.env, capture_output=True, text=True, check=check, timeout=20
        ).stdout

    def names(self, kind):
        return {line.split("\t")[1] for line in self.pactl("list", "short", kind, check=False).splitlines()}

    def _player(self, **options):
        return self.spawn("pacat", *RAW, "-d", "feed", "--channels=1", "--latency-msec=500", **options)

    def recorder(self, source, channels, **options):
        """Start a program that writes the raw samples of ``source`` to its output."""
        return self.spawn(
            "parec", *RAW, "-d", source, f"--channels={channels}", "--latency-msec=50", **options
        )

    def keep_speaking(self, audio):
        """Play mono audio into the microphone again and again, without a break."""
        pipe = self._player(stdin=subprocess.PIPE, bufsize=0).stdin

        def repeat():
            with contextlib.suppress(BrokenPipeError, ValueError):  # the rig has closed
                while True:
                    pipe.write(audio.astype(np.float32).tobytes())

        threading.Thread(target=repeat, daemon=True).start()

    def speak(self, audio):
        """Start playing mono audio into the microphone, and return the process."""
        with tempfile.TemporaryFile() as file:
            audio.astype(np.float32).tofile(file)
            file.seek(0)
            return self._player(stdin=file)

    def record(self, audio, source="room.monitor", channels=2):
        """Speak, and return (channels, frames) of ``source``: by default the microphone and the speaker."""
        with tempfile.TemporaryFile() as file:
            recorder = self.recorder(source, channels, stdout=file)
            self.speak(np.pad(audio, RATE * 3 // 4)).wait(len(audio) / RATE + 30)
            recorder.terminate()
            recorder.wait()
            file.seek(0)
            samples = np.fromfile(file, np.float32)
        return samples[: len(samples) // channels * channels].reshape(-1, channels).T

    def _start_server(self):
        quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        if self.server == "pulseaudio":
            self.process = self.spawn(
                *["pulseaudio", "-n", "--daemonize=no", "--exit-idle-time=-1", "--use-pid-file=no"],
                *["--disable-shm=yes", "-L", "module-native-protocol-unix auth-anonymous=1"],
                **quiet,
            )
        else:
            # WirePlumber is kept from the real hardware, which would need a message bus too.
            for part, text in {"bluetooth": "", "main": WIREPLUMBER}.items():
                config = self.folder / f".config/wireplumber/{part}.lua.d/90-enable-all.lua"
                config.parent.mkdir(parents=True)
                config.write_text(text)
            self.process = self.spawn("pipewire", **quiet)
            wait_until((self.folder / "pipewire-0").exists)
            self.spawn("wireplumber", **quiet)
            self.spawn("pipewire-pulse", **quiet)
        wait_until(lambda: self.pactl("info", check=False))

    def _add_devices(self):
        mono = "channels=1 channel_map=mono remix=no master_channel_map"
        no_rewinds = "norewinds=1" * (self.server == "pulseaudio")  # PipeWire rejects it after 1.6
        self.modules = {
            name: self.pactl("load-module", *module.split()).strip()
            for name, module in {
                "room": f"module-null-sink sink_name=room rate={RATE} format=float32le {no_rewinds}",
                "feed": f"module-remap-sink master=room sink_name=feed {mono}=front-left",
                "speaker": f"module-remap-sink master=room sink_name=speaker {mono}=front-right",
                "mic": f"module-remap-source master=room.monitor source_name=mic {mono}=front-left",
            }.items()
        }

        def chosen(kind, name):
            self.pactl(f"set-default-{kind}", name, check=False)
            return self.pactl(f"get-default-{kind}", check=False).strip() == name

        wait_until(lambda: chosen("source", "mic") and chosen("sink", "speaker"))


class Listener:
    """Records ``source`` without a break, and keeps its last two seconds with their time of arrival.

    Attributes:
        gaps: The stretches of digital silence, of 1 to 2 ms or more, in the last channel so far.
    """

    CHUNK_FRAMES = RATE // 20

    def __init__(self, rig, source, channels):
        self.gaps = 0
        self._chunks = collections.deque(maxlen=2 * RATE // self.CHUNK_FRAMES)
        pipe = rig.recorder(source, channels, stdout=subprocess.PIPE).stdout
        threading.Thread(target=self._listen, args=(pipe, channels), daemon=True).start()

    def delay_ms(self, other):
        """How much later this listener's last channel repeats the first channel of ``other``."""
        heard_seconds, heard = latest = self._latest()
        said_seconds, said = latest if other is self else other._latest()
        cut_frames = RATE // 4  # keeps the offset positive, though the recordings begin at different times
        offset_ms, _ = delay_ms(said[0, cut_frames:], heard[-1])
        return offset_ms + 1000 * (heard_seconds - said_seconds - cut_frames / RATE)

    def _latest(self):
        """When the kept audio began to arrive, going by its most punctual chunk, and (channels, frames)."""
        times, chunks = zip(*self._chunks.copy(), strict=True)
        return min(times - np.arange(len(times)) * self.CHUNK_FRAMES / RATE), np.concatenate(chunks).T

    def _listen(self, pipe, channels):
        size, was_silent = 4 * channels * self.CHUNK_FRAMES, True
        with contextlib.suppress(ValueError):  # the rig has closed
            while len(data := pipe.read(size)) == size:
                chunk = np.frombuffer(data, np.float32).reshape(-1, channels)
                self._chunks.append((time.perf_counter(), chunk))
                silent = ~chunk[:, -1].reshape(-1, RATE // 1000).any(axis=1)
                self.gaps += np.count_nonzero(silent & ~np.r_[was_silent, silent[:-1]])
                was_silent = silent[-1]


def delay_ms(said, heard):
    """How much later ``heard`` repeats ``said``, and how alike the two are, from 0 to 1."""
    correlation = signal.correlate(heard, said)[len(said) - 1 :][: 2 * RATE]
    lag = int(correlation.argmax())
    return 1000 * lag / RATE, float(correlation[lag] / (np.linalg.norm(said) * np.linalg.norm(heard) + 1e-12))
