"""Whatever goes wrong gives one line, a non-zero status and no partial file, and loses nothing."""

import errno
import os
import signal
import subprocess
from pathlib import Path

import numpy as np
import pytest
import soundfile
from file_support import (
    FFMPEG,
    assert_refused,
    command,
    enhance,
    listing,
    needs_tools,
    read,
    run,
    save,
    wait_until,
)
from support import snr_db

from diffbuf.runtime.atomic import atomic_path

resource = pytest.importorskip("resource")


@pytest.mark.parametrize(
    ("content", "reason"),
    [
        (b"", "is empty"),
        (b"Dear diary,\n" * 100, "is not audio"),
        (b"RIFF\x00\x10\x00\x00WAVEfmt ", "is not audio"),
        (b"\x89PNG\r\n\x1a\n" + bytes(500), "holds no audio"),
        (b"ffconcat version 1.0\nfile other.wav\n", "is not audio"),
        (b"#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\nother.wav\n#EXT-X-ENDLIST\n", "is not audio"),
    ],
)
@pytest.mark.parametrize("name", ["in.wav", "in.mp3", "in.m3u8"])
def test_not_audio(identity_model, tmp_path, capfd, name, content, reason):
    save(tmp_path / "other.wav")
    (tmp_path / name).write_bytes(content)
    result = enhance(identity_model, tmp_path / name, tmp_path / "out.wav")
    assert_refused(result, f"{name} {reason}", tmp_path, [name, "other.wav"])
    assert capfd.readouterr().err == ""  # nor do the decoders print anything


def test_header_without_samples(identity_model, tmp_path):
    soundfile.write(tmp_path / "in.wav", np.zeros(0), 16000)
    result = enhance(identity_model, tmp_path / "in.wav", tmp_path / "out.wav")
    assert_refused(result, "holds no audio", tmp_path, ["in.wav"])


@needs_tools
@pytest.mark.parametrize("kept", [0.6, 0.93])
@pytest.mark.parametrize(
    "options",
    [
        *(f"-f {name}" for name in ("wav", "w64", "aiff", "au", "caf", "flac", "ogg", "opus", "mp3", "ipod")),
        *(f"-f {name}" for name in ("matroska", "webm", "avi", "wv", "tta", "adts")),
        "-f wav -rf64 always",
        "-f mp3 -q:a 4",
        "-f ipod -movflags faststart",
        f"-f wav -metadata title={'a' * 1500} -metadata comment={'a' * 1500}",
    ],
    ids=lambda options: options[:28],
)
def test_truncated(identity_model, tmp_path, capfd, options, kept):
    whole, source = save(tmp_path / "whole.wav", 4, 48000), tmp_path / "in"
    run(*FFMPEG, "-i", whole, *options.split(), source)
    os.truncate(source, int(source.stat().st_size * kept))
    result = enhance(identity_model, source, tmp_path / "out.wav")
    assert_refused(result, "truncated", tmp_path, ["in", "whole.wav"])
    assert capfd.readouterr().err == ""


@pytest.mark.parametrize(
    ("rate", "channels", "target", "reason"),
    [
        (44100, 1, "out.opus", "at 44100 Hz"),
        (96000, 1, "out.mp3", "at 96000 Hz"),
        (192000, 1, "out.m4a", "at 192000 Hz"),
        (384000, 1, "out.ogg", "at 384000 Hz"),
        (16000, 3, "out.mp3", "3-channel"),
        (16000, 1, "out.txt", "extensions"),
        (16000, 1, "missing/out.wav", "does not exist"),
        (100, 1, "out.wav", "100"),
        (16000, 40, "out.wav", "40"),
    ],
)
def test_what_cannot_be_written(identity_model, tmp_path, rate, channels, target, reason):
    soundfile.write(tmp_path / "in.wav", np.zeros((500, channels)), rate)
    assert_refused(
        enhance(identity_model, tmp_path / "in.wav", tmp_path / target), reason, tmp_path, ["in.wav"]
    )


@pytest.mark.parametrize("link", [None, os.symlink, os.link])
def test_input_is_never_overwritten(identity_model, tmp_path, link):
    source = target = save(tmp_path / "in.wav")
    content = source.read_bytes()
    if link:
        link(source, target := tmp_path / "link.wav")
    for pair in ((source, target), (target, source), (source, tmp_path)):
        result = enhance(identity_model, *pair, "--overwrite", "--mix", 0.5)
        assert_refused(result, "is the input", tmp_path, {source.name, target.name})
    assert source.read_bytes() == content


def test_redirected_input_is_never_overwritten(identity_model, tmp_path):
    source = save(tmp_path / "in.wav")
    with source.open("rb") as file:
        done = subprocess.run(
            command(identity_model, "-", source, "--overwrite"), stdin=file, capture_output=True
        )
    assert done.returncode == 1
    assert b"is the input" in done.stderr


@pytest.mark.parametrize("existing", ["out.wav", "out.png"])
def test_existing_output_needs_overwrite(identity_model, tmp_path, existing):
    source = save(tmp_path / "in.wav")
    (tmp_path / existing).write_bytes(b"precious")
    result = enhance(identity_model, source, tmp_path / "out.wav", "--plot")
    assert_refused(result, "--overwrite", tmp_path, ["in.wav", existing])
    assert (tmp_path / existing).read_bytes() == b"precious"
    assert enhance(identity_model, source, tmp_path / "out.wav", "--plot", "--overwrite").exit_code == 0
    assert len(read(tmp_path / "out.wav")) == 16000


def test_overwriting_keeps_the_mode_and_writes_through_a_link(identity_model, tmp_path):
    real = save(tmp_path / "elsewhere" / "real.wav", 2)
    real.chmod(0o640)
    (link := tmp_path / "link.wav").symlink_to(real)
    assert enhance(identity_model, save(tmp_path / "in.wav"), link, "--overwrite").exit_code == 0
    assert (link.is_symlink(), len(read(real)), real.stat().st_mode & 0o777) == (True, 16000, 0o640)
    with atomic_path(real) as scratch:
        assert scratch.stat().st_mode & 0o777 == 0o600  # nobody else may read it meanwhile


@pytest.mark.parametrize(("source", "target"), [("in/a.wav", "out/a.wav"), ("in", "out")])
def test_read_only_folder(identity_model, tmp_path, monkeypatch, source, target):
    def refuse(path, *_, **__):
        raise PermissionError(errno.EACCES, "Permission denied", str(path))

    save(tmp_path / "in" / "a.wav")
    (tmp_path / "out").mkdir()
    monkeypatch.setattr(Path, "touch", refuse)  # root may write anywhere
    result = enhance(identity_model, tmp_path / source, tmp_path / target)
    assert_refused(
        result, f"Cannot write {tmp_path / target}: Permission denied. Choose", tmp_path, ["in/a.wav"]
    )


@pytest.mark.parametrize("how", ["2>&-", "2>/dev/full"])
@pytest.mark.parametrize(("source", "target"), [("in/a.wav", "a.wav"), ("in", ".")])
def test_closed_standard_error_stops_nothing(identity_model, tmp_path, how, source, target):
    save(tmp_path / "in" / "a.wav")
    words = command(identity_model, source, target, "--keep", "5-")  # which warns
    assert run("sh", "-c", f'exec "$@" {how}', "sh", *words, cwd=tmp_path) == b""
    assert snr_db(read(tmp_path / "in" / "a.wav"), read(tmp_path / "a.wav")) > 60


def test_failure_keeps_the_output_that_was_to_be_replaced(identity_model, tmp_path):
    source, target = save(tmp_path / "in.flac", 30), tmp_path / "out.wav"
    os.truncate(source, source.stat().st_size - 5000)
    target.write_bytes(b"precious")
    result = enhance(identity_model, source, target, "--overwrite")
    assert_refused(result, "truncated", tmp_path, ["in.flac", "out.wav"])
    assert target.read_bytes() == b"precious"


@pytest.mark.parametrize("room", [0, 0.5, 0.9995], ids=["none", "half", "all but the end"])
@pytest.mark.parametrize("extension", ["wav", "flac", "aiff", "ogg", "opus", "mp3", "m4a", "mkv", "mov"])
def test_full_disk(identity_model, tmp_path, extension, room):
    source, target = save(tmp_path / "in.wav", 3), tmp_path / f"out.{extension}"
    enhance(identity_model, source, target)
    limit = int(target.stat().st_size * room)
    target.unlink()
    usual = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (limit, usual[1]))
    try:
        result = enhance(identity_model, source, target)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, usual)
    assert_refused(result, f"Cannot write {target}: File too large", tmp_path, ["in.wav"])


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
@pytest.mark.parametrize("piped", [False, True])
def test_interrupt(tmp_path, number, piped):
    source, target = save(tmp_path / "in.wav", 12 if piped else 600), tmp_path / "out.wav"
    words = command("small", "-" if piped else source, target)
    with subprocess.Popen(words, stdin=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        if piped:  # the pipe stays open, so the signal comes while the decoder waits for more
            process.stdin.write(source.read_bytes()[:200_000])
            process.stdin.flush()
        wait_until(lambda: len(listing(tmp_path)) > 1, process)
        process.send_signal(number)
        assert process.wait(60) == 130
        assert process.stderr.read() == b"Interrupted.\n"
    assert listing(tmp_path) == ["in.wav"]
