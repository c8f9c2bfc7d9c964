"""The command gives what the API gives, in constant memory, and shows what it does."""

import os
import subprocess
import sys
import tracemalloc

import numpy as np
import pytest
import soundfile
from file_support import assert_refused, command, enhance, listing, read, save
from support import noisy_speech, snr_db, write_gain_model

from diffbuf.files import enhance_file
from diffbuf.files.jobs.plot import COLUMNS, Spectrogram
from diffbuf.runtime import Enhancer


@pytest.mark.parametrize(
    ("options", "settings"),
    [([], {}), (["--mix", 0.5], {"mix": 0.5}), (["--max-attenuation-db", 6], {"max_attenuation_db": 6})],
)
def test_file_equals_the_api_and_every_run(tmp_path, options, settings):
    noisy = np.resize(noisy_speech(44100), 11 * 44100 if not options else 44100)  # more than one block
    soundfile.write(tmp_path / "in.wav", noisy, 44100, "FLOAT")
    for name in ("a.wav", "b.wav"):
        result = enhance("small", tmp_path / "in.wav", tmp_path / name, *options)
    enhancer = Enhancer("small", threads=1, offline=True, **settings)
    assert enhancer.describe() in result.stderr
    assert snr_db(enhancer.enhance(noisy, 44100), read(tmp_path / "a.wav")[:, 0]) > 80
    assert np.array_equal(read(tmp_path / "a.wav"), read(tmp_path / "b.wav"))


def test_script_needs_only_two_names_and_overwrites_only_if_asked(tmp_path):
    source, target = str(save(tmp_path / "in.wav")), str(tmp_path / "out.flac")
    enhance_file(source, target)
    assert snr_db(Enhancer(offline=True).enhance(read(source), 16000), read(target)) > 40
    with pytest.raises(FileExistsError):
        enhance_file(source, target)
    with pytest.raises(ValueError, match="no track 0"):
        enhance_file(source, target, overwrite=True, tracks=[0])


@pytest.mark.parametrize("channels", [1, 2])
def test_kept_ranges_are_exact_and_the_removed_is_the_rest(tmp_path, channels):
    model = write_gain_model(tmp_path / "mute.onnx", 0.0)
    audio = np.full((20 * 16000, channels), 0.25)
    soundfile.write(source := tmp_path / "in.wav", audio, 16000, "PCM_24")
    ranges = "--keep", "0:00-0:02", "--keep", "8-9.5", "--keep", "9-10", "--keep", "0:00:19-"
    assert (
        enhance(model, source, tmp_path / "out.wav", *ranges, "--removed", tmp_path / "r.flac").exit_code == 0
    )
    out, time = read(tmp_path / "out.wav"), np.arange(len(audio)) / 16000
    distance = np.min([time - 2, abs(time - 9) - 1, 19 - time], axis=0)
    assert (out[distance <= 0] == 0.25).all()
    assert (out[distance > 0.05] < 0.03).all()
    assert np.abs(np.diff(out, axis=0)).max() < 0.001
    assert np.abs(out + read(tmp_path / "r.flac") - audio).max() < 1e-6


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        (["--keep", "12"], "not a range"),
        (["--keep", "0:12-0:05"], "before its end"),
        (["--removed", "in.wav", "--overwrite"], "is the input"),
        (["--removed", "./out.wav"], "share a file"),
        (["--removed", "noise.opus"], "at 44100 Hz"),
        (["--format", "flac"], "not of the format"),
        (["--format", "doc"], "Choose one of"),
    ],
)
def test_impossible_controls_are_refused(identity_model, tmp_path, monkeypatch, options, reason):
    monkeypatch.chdir(tmp_path)
    result = enhance(identity_model, save(tmp_path / "in.wav", 1, 44100), "out.wav", *options)
    assert_refused(result, reason, tmp_path, ["in.wav"])


def test_range_past_the_end_is_named(identity_model, tmp_path):
    with pytest.warns(UserWarning, match="from 90 s"):
        enhance(identity_model, save(tmp_path / "in.wav"), tmp_path / "out.wav", "--keep", "1:30-")


def test_absurd_rate_is_refused_before_the_plot_takes_memory(identity_model, tmp_path, monkeypatch):
    monkeypatch.setattr("diffbuf.files.jobs.file.Spectrogram", None)
    soundfile.write(tmp_path / "in.wav", np.zeros(100), 10**9)
    result = enhance(identity_model, tmp_path / "in.wav", tmp_path / "out.wav", "--plot")
    assert_refused(result, "sample rate must be", tmp_path, ["in.wav"])


def test_digital_silence_stays_silent(tmp_path):
    soundfile.write(tmp_path / "in.wav", np.zeros((24000, 2)), 48000, "PCM_U8")
    assert enhance("small", tmp_path / "in.wav", tmp_path / "out.wav", "--plot", "--quiet").stderr == ""
    assert (tmp_path / "out.wav").read_bytes() == (tmp_path / "in.wav").read_bytes()


def test_model_that_needs_the_peak_gets_it_from_files_but_not_from_pipes(tmp_path):
    class Spy:
        needs_peak, device = True, "cpu"

        def enhance_blocks(self, blocks, sample_rate, channels, peak):
            self.peak = peak
            return blocks

    audio = np.full(25 * 8000, 0.1)
    audio[[5, 6, -3]] = np.nan, 1e9, -0.75
    soundfile.write(source := tmp_path / "in.wav", audio, 8000, "FLOAT")
    enhance_file(source, tmp_path / "a.wav", spy := Spy())
    assert spy.peak == 0.75
    with subprocess.Popen(["cat", source], stdout=subprocess.PIPE) as cat:
        enhance_file(f"/dev/fd/{cat.stdout.fileno()}", tmp_path / "b.wav", spy)
    assert spy.peak is None


def test_terminal_shows_progress_and_device(identity_model, tmp_path):
    termios = pytest.importorskip("termios")
    ours, theirs = os.openpty()
    termios.tcsetwinsize(theirs, (24, 200))
    words = command(identity_model, save(tmp_path / "in.wav", 25), tmp_path / "out.wav", "--device", "cpu")
    subprocess.run(words, stderr=theirs, check=True, env=os.environ | {"TQDM_MININTERVAL": "0"})
    shown = os.read(ours, 2**16).decode()
    os.close(ours)
    os.close(theirs)
    assert "on cpu" in shown
    assert "%|" in shown


def test_plain_job_imports_nothing_slow(identity_model, tmp_path):
    words = command(identity_model, save(tmp_path / "in.wav"), tmp_path / "out.wav")
    log = subprocess.run(
        [sys.executable, "-X", "importtime", *words[1:]], check=True, capture_output=True
    ).stderr
    imported = {line.split("|")[-1].strip() for line in log.decode().splitlines()}
    assert "av" in imported
    assert not imported & {"scipy.signal", "torch", "matplotlib", "ray", "pedalboard"}


@pytest.mark.parametrize("extension", ["wav", "mp3"])
def test_memory_does_not_grow_with_length(identity_model, tmp_path, monkeypatch, extension):
    monkeypatch.setattr("diffbuf.files.jobs.file.draw", lambda *_: None)  # its memory is fixed, but larger
    enhancer, peaks = Enhancer(identity_model, threads=1, offline=True), []
    for seconds in (60, 300):
        source = save(tmp_path / f"{seconds}.{extension}", seconds)
        tracemalloc.start()
        extras = {"plot": tmp_path / "out.png", "removed": tmp_path / "noise.wav", "keep": [(5, 50)]}
        enhance_file(source, tmp_path / f"out.{extension}", enhancer, overwrite=True, **extras)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < peaks[0] + 2e6  # the added samples are 15 MB


@pytest.mark.parametrize(
    ("options", "name", "start"), [([], "$x^$.png", b"\x89PNG"), (["chart.SVG"], "chart.SVG", b"<?xml")]
)
def test_plot(identity_model, tmp_path, monkeypatch, options, name, start):
    monkeypatch.chdir(tmp_path)
    assert (
        enhance(
            identity_model, save(tmp_path / "in.wav", 1 / 16000), "$x^$.wav", "--plot", *options
        ).exit_code
        == 0
    )
    assert (tmp_path / name).read_bytes().startswith(start)


def test_impossible_plot_is_refused_before_the_work(identity_model, tmp_path):
    source = save(tmp_path / "in.wav")
    for plot in (source, tmp_path / "out.wav", tmp_path / "missing" / "a.png"):
        assert "Cannot draw" in enhance(identity_model, source, tmp_path / "out.wav", "--plot", plot).stderr
    assert listing(tmp_path) == ["in.wav"]


@pytest.mark.parametrize(("seconds", "block"), [(2, 100), (2, 10**6), (200, 70001)])
def test_spectrogram_shows_a_tone_at_its_time_frequency_and_level(seconds, block):
    time = np.arange(seconds * 8000) / 8000
    tone = (0.1 * np.sin(2 * np.pi * 1000 * time) * (time >= 0.75 * seconds)).astype(np.float32)
    spectrogram = Spectrogram(8000)
    for start in range(0, len(tone), block):
        spectrogram.add(tone[None, start : start + block])
    picture = spectrogram.decibels()
    assert picture.shape[1] <= COLUMNS
    row = picture[(len(picture) - 1) // 4]
    assert row[-1] == pytest.approx(-20, abs=0.1)
    assert np.argmax(row > -26) / len(row) == pytest.approx(0.75, abs=0.02)
