"""A folder is mirrored, once, whatever is in it and however the run ends."""

import os
import shutil
import signal
import subprocess

import numpy as np
import psutil
import pytest
import soundfile
from file_support import command, enhance, ffmpeg, listing, needs_tools, read, save, voice, wait_until
from support import snr_db

from diffbuf.files.jobs import batch, tree, workers
from diffbuf.files.jobs.file import FileJob
from diffbuf.runtime import Enhancer
from diffbuf.runtime.atomic import atomic_path

NAMES = ["A.WAV", "a.flac", "a.wav", "a.wav.flac", "deep/er/Grüße 会議.mp3", "deep/x.wav/b.ogg"]


@pytest.fixture
def source(tmp_path):
    for number, name in enumerate(NAMES):
        save(tmp_path / "in" / name, 0.3 + number / 10)
    return tmp_path / "in"


@pytest.fixture
def target(tmp_path):
    return tmp_path / "out"


def finished(folder):
    return list(folder.glob("*.wav"))


@pytest.mark.parametrize("jobs", [1, 2])
def test_tree_is_mirrored_and_broken_files_are_named(identity_model, source, target, jobs):
    for name in ("._a.wav", ".DS_Store", "notes.txt", "deep/cover.jpg", "broken.wav", "deep/empty.mp3"):
        (source / name).write_bytes(b"" if "empty" in name else b"\x00\x05\x16\x07 no audio")
    (source / "gone.wav").symlink_to("nowhere")
    os.mkfifo(source / "pipe.wav")
    result = enhance(identity_model, source, target, "--jobs", jobs)

    assert result.exit_code == 1
    errors = [line for line in result.stderr.splitlines() if line.startswith("Error")]
    for name in ("broken.wav", "empty.mp3", "gone.wav", "pipe.wav"):
        assert sum(name in line for line in errors) == 1
    assert all(
        f"{name} holds no audio, and is left out" in result.stderr for name in ("notes.txt", "cover.jpg")
    )
    assert "6 cleaned, 0 already done, 4 failed, 2 other files ignored" in result.stderr
    assert "cpu" in result.stderr or "cuda" in result.stderr
    assert listing(target) == NAMES
    for name in NAMES:
        assert snr_db(read(source / name), read(target / name)) > 12


def test_model_is_loaded_once(identity_model, source, target, monkeypatch):
    loads = []
    monkeypatch.setattr(batch, "Enhancer", lambda **settings: loads.append(1) or Enhancer(**settings))
    batch.load.cache_clear()
    assert enhance(identity_model, source, target, "--jobs", 1).exit_code == 0
    assert len(loads) == 1


def test_second_run_does_only_what_is_missing(identity_model, source, target):
    enhance(identity_model, source, target, "--jobs", 1)
    (target / "a.flac").unlink()
    before = (target / "a.wav").stat().st_ino
    assert "1 cleaned, 5 already done" in enhance(identity_model, source, target, "--jobs", 1).stderr
    assert (target / "a.wav").stat().st_ino == before
    assert "6 cleaned" in enhance(identity_model, source, target, "--jobs", 1, "--overwrite").stderr


@pytest.mark.parametrize("name", ["a.wav", "a.flac", NAMES[4]])
@pytest.mark.parametrize("kept", [0, 0.5])
def test_cut_off_output_is_not_taken_for_finished(identity_model, source, target, name, kept):
    enhance(identity_model, source, target, "--jobs", 1)
    os.truncate(target / name, int((target / name).stat().st_size * kept))
    result = enhance(identity_model, source, target, "--jobs", 1)
    assert result.exit_code == 1
    assert "5 already done, 1 failed" in result.stderr


def second_run(model, source, target, *options):
    return enhance(model, source, target, "--jobs", 1, *options).stderr


def test_second_run_redoes_what_has_other_settings_or_a_changed_input(identity_model, source, target):
    second_run(identity_model, source, target)
    times = (source / "a.wav").stat()
    soundfile.write(source / "a.wav", 0.5 * read(source / "a.wav"), 16000)
    os.utime(source / "a.wav", ns=(times.st_atime_ns, times.st_mtime_ns))  # nor has its size changed
    assert "1 cleaned, 5 already done" in second_run(identity_model, source, target)
    assert snr_db(read(source / "a.wav"), read(target / "a.wav")) > 60
    for options in (["--mix", 0.5], ["--mix", 0.5, "--keep", "0.1-"], []):
        assert "6 cleaned" in second_run(identity_model, source, target, *options)
        assert "6 already done" in second_run(identity_model, source, target, *options)


def test_copy_of_a_finished_job_is_finished(identity_model, source, target, tmp_path):
    second_run(identity_model, source, target)
    copies = [
        shutil.copytree(f, tmp_path / "copy" / f.name, copy_function=shutil.copy) for f in (source, target)
    ]
    assert "0 cleaned, 6 already done" in second_run(identity_model, *copies)


@pytest.mark.parametrize("history", ["edited", "no record"])
def test_file_that_the_job_did_not_write_is_never_replaced(identity_model, source, target, history):
    second_run(identity_model, source, target)
    soundfile.write(target / "a.wav", 0.5 * read(target / "a.wav"), 16000)
    (target / "a.flac").write_bytes(b"precious")
    if history == "no record":
        shutil.rmtree(target / ".diffbuf")
    edited = (target / "a.wav").read_bytes()
    report = second_run(identity_model, source, target, "--mix", 0.5)
    assert f"{1 if history == 'edited' else 3} left alone, 1 failed" in report
    assert all(f"{target / name} was changed" in report for name in ("a.wav", "a.flac"))
    assert ((target / "a.wav").read_bytes(), (target / "a.flac").read_bytes()) == (edited, b"precious")
    assert "6 cleaned" in second_run(identity_model, source, target, "--overwrite")


def test_another_days_take_does_not_replace_one_of_the_same_name(identity_model, tmp_path, target):
    for day, seconds in (("monday", 1), ("tuesday", 2)):
        report = second_run(identity_model, save(tmp_path / day / "ZOOM0001.WAV", seconds).parent, target)
    assert "was made from another recording" in report
    assert len(read(target / "ZOOM0001.WAV")) == 16000


@needs_tools
def test_everything_readable_is_cleaned(identity_model, tmp_path, target):
    source = save(tmp_path / "in" / "a.wav", 1, 48000).parent
    for line in (
        "a.ac3",
        "a.wv",
        "b.aac",
        "-f flac c",
        "PICTURE d.mp4",
        "PICTURE e.mts",
        "-map 0 -map 0 f.ts",
    ):
        ffmpeg(source, f"-i a.wav {line}")
    ffmpeg(source, "-i a.wav PICTURE -c:v wmv2 g.wmv")
    ffmpeg(source, "PICTURE silent.mp4")
    result = enhance(identity_model, source, target, "--jobs", 1)
    assert result.exit_code == 0
    assert "silent.mp4 holds no audio, and is left out" in result.stderr
    assert listing(target) == [
        "a.ac3.wav",
        "a.wav",
        "a.wv.wav",
        "b.wav",
        "c.wav",
        "d.mp4",
        "e.mkv",
        "f.mka",
        "g.avi",
    ]


def test_several_inputs_and_a_format(identity_model, source, target):
    inputs = [source / "a.flac", source / "deep", source / "a.wav"]
    assert (
        enhance(identity_model, source / "A.WAV", target, *inputs, "--format", "FLAC", "-j", 1).exit_code == 0
    )
    expected = ["A.flac", "a.flac", "a.wav.flac", "deep/er/Grüße 会議.flac", "deep/x.wav/b.flac"]
    assert listing(target) == expected
    assert {soundfile.info(target / name).format for name in expected} == {"FLAC"}


def test_pattern_that_matches_one_file_still_gives_a_folder(identity_model, source, target):
    assert enhance(identity_model, source / "a.wav", target, "--format", "mp3").exit_code == 0
    assert listing(target) == ["a.mp3"]


def test_several_inputs_cannot_share_an_output(identity_model, tmp_path, target):
    first, second = (save(tmp_path / day / "a.wav", seconds) for day, seconds in (("x", 1), ("y", 2)))
    assert "need a folder" in enhance(identity_model, first, tmp_path / "out.wav", second).stderr
    result = enhance(identity_model, first, target, second, "--overwrite", "-j", 1)
    assert result.exit_code == 1
    assert "would be one name" in result.stderr
    assert len(read(target / "a.wav")) == 16000


def test_output_that_links_to_another_input_is_not_written_through(identity_model, source, target):
    target.mkdir()
    (target / "a.wav").symlink_to(source / "A.WAV")
    content = (source / "A.WAV").read_bytes()
    assert "among the inputs" in second_run(identity_model, source, target, "--overwrite")
    assert (source / "A.WAV").read_bytes() == content


def test_another_jobs_scratch_file_is_spared(identity_model, source, target):
    target.mkdir()
    (elsewhere := target / ".another-machine.diffbuf-partial").touch()
    with atomic_path(target / "other.wav") as scratch:
        scratch.write_bytes(b"precious")
        second_run(identity_model, source, target)
    assert (target / "other.wav").read_bytes() == b"precious"
    second_run(identity_model, source, target)
    assert elsewhere.exists()
    os.utime(elsewhere, (0, 0))
    second_run(identity_model, source, target)
    assert not elsewhere.exists()


def test_output_inside_the_input_is_not_read_back(identity_model, source):
    for _ in range(2):
        assert enhance(identity_model, source, source / "deep" / "clean", "--jobs", 1).exit_code == 0
        assert listing(source / "deep" / "clean") == NAMES
    (source / "shortcut").symlink_to("deep/clean/deep")
    assert (
        "link into the output" in enhance(identity_model, source, source / "deep" / "clean", "-j", 1).stderr
    )
    assert listing(source / "deep" / "clean") == NAMES


def test_input_inside_the_output(identity_model, source, tmp_path):
    assert enhance(identity_model, source, tmp_path, "--jobs", 1).exit_code == 0
    assert listing(tmp_path) == sorted(NAMES + [f"in/{name}" for name in NAMES])
    save(source / "in" / "a.wav")  # its output would be in/a.wav
    assert "among the inputs" in enhance(identity_model, source, tmp_path, "--overwrite").stderr


def test_inputs_are_never_overwritten(identity_model, source, target, tmp_path):
    (tmp_path / "alias").symlink_to(source)
    for same in (source, tmp_path / "alias"):
        assert "among the inputs" in enhance(identity_model, source, same, "--overwrite").stderr
    target.mkdir()
    (target / "deep").symlink_to(source / "deep")
    os.link(source / "a.wav", target / "a.wav")
    assert (
        enhance(identity_model, source, target, "--overwrite", "-j", 1).stderr.count("never overwritten") == 3
    )


def test_links_are_followed_but_not_in_circles(identity_model, tmp_path, target):
    save(tmp_path / "elsewhere" / "a.wav")
    (tmp_path / "in").mkdir()
    for name, goal in (("linked", "../elsewhere"), ("b.wav", "../elsewhere/a.wav"), ("circle", ".")):
        (tmp_path / "in" / name).symlink_to(goal)
    assert enhance(identity_model, tmp_path / "in", target, "--jobs", 1).exit_code == 0
    assert listing(target) == ["b.wav", "linked/a.wav"]


def test_names_that_the_output_disk_cannot_tell_apart(identity_model, source, target, monkeypatch):
    monkeypatch.setattr(tree, "_ignores_case", lambda folder: True)
    result = enhance(identity_model, source, target, "--jobs", 1)
    assert result.exit_code == 1
    assert f"a.wav and {source / 'A.WAV'} would be one name" in result.stderr
    assert listing(target) == [name for name in NAMES if name != "a.wav"]


def test_folder_without_recordings(identity_model, tmp_path, target):
    (tmp_path / "in").mkdir()
    result = enhance(identity_model, tmp_path / "in", target)
    assert result.exit_code == 1
    assert "has no file" in result.stderr


@pytest.mark.parametrize("victim", ["Ctrl-C", "parent", "worker"])
def test_stopped_run_is_continued(tmp_path, target, victim):
    names = [save(tmp_path / "in" / f"{number:02}.wav", 3).name for number in range(16)]
    words = command("small", tmp_path / "in", target, "--jobs", 2, "--quiet")
    with subprocess.Popen(words, stderr=subprocess.PIPE, start_new_session=True) as process:
        wait_until(lambda: finished(target) and list(target.glob(".*-partial")), process)
        children = psutil.Process(process.pid).children()
        if victim == "Ctrl-C":
            os.killpg(process.pid, signal.SIGINT)
        elif victim == "parent":
            process.kill()
        else:
            next(child for child in children if "spawn_main" in " ".join(child.cmdline())).kill()
        message = process.communicate(timeout=60)[1].decode()  # ends only once no worker is left
    assert process.returncode != 0
    if victim != "parent":
        assert len(message.splitlines()) == 1
        assert set(listing(target)) < set(names)

    done = len(finished(target))
    assert (
        f"{16 - done} cleaned, {done} already done"
        in enhance("small", tmp_path / "in", target, "-j", 1).stderr
    )
    assert listing(target) == names
    assert len({(target / name).read_bytes() for name in names}) == 1


def test_gpu_workers_get_batches(monkeypatch):
    class OnGpu:
        device = "cuda:0"

        def describe(self):
            return self.device

    monkeypatch.setattr(workers, "load", lambda **settings: OnGpu())
    with workers.local_workers({}, None, files=1000) as pool:
        assert (pool.batch_files, pool.batches_at_once) == (batch.GPU_BATCH_FILES, 1)


def test_batch_shares_calls_and_equals_single_files(tmp_path, monkeypatch):
    shapes = [(0.5, 16000, 1), (1.1, 44100, 2), (0.2, 8000, 1), (7, 16000, 1), (1 / 8000, 16000, 2)]
    sources = [save(tmp_path / f"{n}.wav", *shape, subtype="FLOAT") for n, shape in enumerate(shapes)]
    (broken := tmp_path / "broken.wav").write_text("no audio")
    shared, enhance_many = [], Enhancer.enhance_many
    monkeypatch.setattr(Enhancer, "enhance_many", lambda e, a, r: shared.append(r) or enhance_many(e, a, r))
    monkeypatch.setattr(batch, "SHORT_SAMPLES", 100_000)
    settings = {"model": "small", "threads": 1}

    jobs = [FileJob(path, tmp_path / "together" / path.name) for path in [broken, *sources]]
    assert [outcome.status for outcome in batch.run_batch(settings, jobs)] == ["failed"] + ["cleaned"] * 5
    assert shared == [[16000, 44100, 8000]]
    for path in sources:
        batch.run_batch(settings, [FileJob(path, alone := tmp_path / "alone" / path.name)])
        np.testing.assert_allclose(read(tmp_path / "together" / path.name), read(alone), atol=1e-4)


@pytest.mark.parametrize(("rate", "sample", "status"), [(100, 0, "failed"), (16000, np.nan, "cleaned")])
def test_one_bad_file_in_a_batch_is_named(identity_model, tmp_path, rate, sample, status):
    good, bad, audio = save(tmp_path / "good.wav"), tmp_path / "bad.wav", voice()
    audio[100] = sample
    soundfile.write(bad, audio, rate, "FLOAT")
    jobs = [FileJob(path, tmp_path / "out" / path.name) for path in (good, bad)]
    first, second = batch.run_batch({"model": str(identity_model), "threads": 1}, jobs)
    assert (first.status, first.messages, second.status) == ("cleaned", [], status)
    assert [str(bad) in message for message in second.messages] == [True]
