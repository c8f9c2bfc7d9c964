"""What the tests of files and folders share: ways to run the command, and to make and read recordings."""

import json
import shlex
import shutil
import subprocess
import sys
import time

import numpy as np
import pytest
import soundfile
from click.testing import CliRunner
from scipy.signal import correlate
from support import speech

from diffbuf.cli.main import main
from diffbuf.files.reading import open_recording

DIFFBUF = [sys.executable, "-m", "diffbuf.cli"]
FFMPEG = ["ffmpeg", "-v", "error", "-y"]

needs_tools = pytest.mark.skipif(
    not (shutil.which("ffmpeg") and shutil.which("sox")), reason="needs ffmpeg and sox"
)


def arguments(model, source, target, *options):
    return ["enhance", *map(str, (source, "-o", target, "--model", model, "--threads", 1, *options))]


def enhance(*args):
    """Run `diffbuf enhance` in this process. Takes the model, the input, the output and more options."""
    return CliRunner().invoke(main, arguments(*args), catch_exceptions=False)


def command(*args):
    """The same as the command line of another process."""
    return DIFFBUF + arguments(*args)


def run(*words, **options):
    return subprocess.run(list(map(str, words)), check=True, capture_output=True, **options).stdout


def voice(seconds=1.0, rate=16000, channels=1):
    """Speech as (frames, channels), with a different part of it in each channel."""
    audio, frames = speech(rate), round(seconds * rate)
    return np.stack([np.resize(audio[rate // 2 + c * rate // 20 :], frames) for c in range(channels)], axis=1)


def save(path, seconds=1.0, rate=16000, channels=1, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    soundfile.write(path, voice(seconds, rate, channels), rate, **options)
    return path


def read(path):
    return soundfile.read(path, dtype="float32", always_2d=True)[0]


def decode(path, channels):
    """A second opinion on a file, from the ffmpeg program."""
    return np.frombuffer(run(*FFMPEG, "-i", path, "-f", "f32le", "-"), "<f4").reshape(-1, channels)


def listing(folder):
    """Every file under a folder, hidden ones too, but for the records of folder jobs."""
    paths = (path for path in folder.rglob("*") if not path.is_dir() and path.parent.name != ".diffbuf")
    return sorted(path.relative_to(folder).as_posix() for path in paths)


def ffmpeg(folder, line):
    """Run ffmpeg in ``folder``, and return the path of its output. PICTURE stands for 4 s of video."""
    words = shlex.split(line.replace("PICTURE", "-f lavfi -i testsrc=s=64x48:d=4:r=25"))
    run(*FFMPEG, *words, cwd=folder)
    return folder / words[-1]


def probe(path, *options):
    """What the ffprobe program says of a file."""
    options = options or ("-show_streams", "-show_format", "-show_chapters")
    return json.loads(run("ffprobe", "-v", "error", "-of", "json", *options, path))


def samples(path, track=1):
    """A track as diffbuf reads it, as (frames, channels)."""
    with open_recording(path, track) as recording:
        return np.concatenate(list(recording.blocks), axis=1).T


def lag(reference, audio):
    """The frames by which the first channel of ``audio`` is later than that of ``reference``."""
    return int(np.argmax(correlate(audio[:, 0], reference[:, 0]))) - len(reference) + 1


def assert_refused(result, reason, folder, files):
    assert result.exit_code == 1
    assert len(result.stderr.splitlines()) == 1
    assert reason in result.stderr
    assert listing(folder) == sorted(files)


def wait_until(condition, process, seconds=120):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert process.poll() is None, "the process ended too early"
        assert time.monotonic() < deadline
        time.sleep(0.005)
    return result
