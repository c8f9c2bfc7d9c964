"""Standard input and output, with sox and ffmpeg at the other ends."""

import os
import shlex
import subprocess

import pytest
import soundfile
from file_support import command, listing, needs_tools, read, save
from support import snr_db

pytestmark = needs_tools


def shell(line, folder):
    return subprocess.run(["bash", "-o", "pipefail", "-c", line], cwd=folder, capture_output=True, text=True)


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ("sox in.wav -t wav -", "sox -t wav - out.wav"),
        ("sox in.wav -t raw - | sox -t s24 -r 44100 -c 2 - -t wav -", "cat > out.wav"),
        ("ffmpeg -i in.wav -c:a pcm_s24le -f wav -", "ffmpeg -i - -c:a pcm_s24le out.wav"),
        ("ffmpeg -i in.wav -f flac -", "sox -t wav - out.wav"),
        ("sox in.wav -t au -", "sox -t wav - out.wav"),
    ],
)
def test_through_a_pipe(identity_model, tmp_path, before, after):
    source = save(tmp_path / "in.wav", 2, 44100, 2, subtype="PCM_24")
    done = shell(f"{before} | {shlex.join(command(identity_model, '-', '-'))} | {after}", tmp_path)
    assert done.returncode == 0, done.stderr
    info = soundfile.info(tmp_path / "out.wav")
    assert (info.samplerate, info.channels, info.frames, info.subtype) == (44100, 2, 88200, "PCM_24")
    assert snr_db(read(source), read(tmp_path / "out.wav")) > 35


def test_tags_after_the_audio_are_not_taken_for_samples(identity_model, tmp_path):
    with soundfile.SoundFile(save(tmp_path / "in.wav"), "r+") as file:
        file.title = "Written after the audio"
    assert (
        shell(f"cat in.wav | {shlex.join(command(identity_model, '-', 'out.wav'))}", tmp_path).returncode == 0
    )
    assert len(read(tmp_path / "out.wav")) == 16000


@pytest.mark.parametrize(
    ("before", "reason"),
    [
        ("true", "is empty"),
        ("echo text", "not audio"),
        ("head -c 9000 in.wav", "truncated"),
        ("cat in.wav in.wav", "joined"),
    ],
)
def test_bad_input(identity_model, tmp_path, before, reason):
    save(tmp_path / "in.wav")
    done = shell(f"{before} | {shlex.join(command(identity_model, '-', 'out.wav'))}", tmp_path)
    assert (done.returncode, len(done.stderr.splitlines())) == (1, 1)
    assert reason in done.stderr
    assert listing(tmp_path) == ["in.wav"]


def test_reader_that_leaves_early(identity_model, tmp_path):
    save(tmp_path / "in.wav", 30)
    done = shell(f"{shlex.join(command(identity_model, 'in.wav', '-'))} | head -c 100 > head", tmp_path)
    assert (done.returncode, done.stderr) == (1, "Error: Cannot write -: Broken pipe.\n")


def test_named_pipes_are_used_and_not_replaced(identity_model, tmp_path):
    source = save(tmp_path / "in.wav")
    os.mkfifo(tmp_path / "fifo")
    line = f"timeout 60 cat fifo > out.wav & {shlex.join(command(identity_model, 'IN', 'fifo'))} && wait"
    assert shell(line.replace(" IN ", " <(cat in.wav) "), tmp_path).returncode == 0
    assert (tmp_path / "fifo").is_fifo()
    assert snr_db(read(source), read(tmp_path / "out.wav")) > 60
