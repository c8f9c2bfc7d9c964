import os
import signal
import socket
import subprocess
import sys

import pytest
import support
import torch
from click.testing import CliRunner
from corpora import hiss, voice, write_pairs, write_speech_and_noise
from safetensors.torch import load_file
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from diffbuf.cli.main import main
from diffbuf.models import load_checkpoint
from diffbuf.runtime import Enhancer
from diffbuf.training import loop
from diffbuf.training.data import Source
from diffbuf.training.objectives import Batch

TINY = ["--preset", "tiny", "--device", "cpu"]
QUICK = [*TINY, "--channels", "4,4,4,4,4", "--batch-size", "2"]
ONE_THREAD = os.environ | {"OMP_NUM_THREADS": "1"}


def diffbuf(*arguments, status=0):
    result = CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result.output


def logged(run, name):
    return {
        event.step: event.value for event in EventAccumulator(str(run / "tensorboard")).Reload().Scalars(name)
    }


@pytest.fixture(autouse=True)
def one_thread():
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(before)


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write_speech_and_noise(tmp_path_factory.mktemp("corpus"))


def test_a_tiny_model_trains_exports_and_improves_audio_that_it_has_not_seen(data, tmp_path):
    diffbuf("train", *data, *TINY, "--steps", 60, "-o", tmp_path)
    diffbuf("export", tmp_path / "last.safetensors", "-o", tmp_path / "tiny.onnx")
    clean = voice(100, 4)
    noisy = clean + hiss(100, len(clean))
    enhanced = Enhancer(tmp_path / "tiny.onnx", "cpu").enhance(noisy, 16000)
    assert support.snr_db(clean, enhanced) > support.snr_db(clean, noisy) + 4
    validation = logged(tmp_path, "loss/validation")
    assert validation[60] < validation[0]
    assert list(logged(tmp_path, "loss/training")) == list(range(1, 61))


@pytest.mark.parametrize(("step", "lookahead"), [("dp", 9), ("dsm", 15), ("predictive", 9)])
def test_the_papers_recipes_learn_from_paired_folders_and_give_window_models(tmp_path, step, lookahead):
    pairs, run = write_pairs(tmp_path / "pairs", rate=48000, seconds=1.5), tmp_path / "run"
    options = [
        "--preset",
        f"paper-{step}",
        "--channels",
        "4,4,4,4,4",
        "--batch-size",
        2,
        "--learning-rate",
        3e-3,
    ]
    diffbuf("train", "--paired", pairs, *options, "--steps", 8, "-o", run)
    validation = logged(run, "loss/validation")
    assert validation[8] < validation[0]
    diffbuf("export", run / "last.safetensors", "-o", run / "model.onnx")
    enhancer = Enhancer(run / "model.onnx", "cpu", threads=1)
    assert (enhancer.config.step, enhancer.config.window_frames) == (step, 64)
    assert (enhancer.frames_per_step, enhancer.lookahead_frames, enhancer.noise_scale) == (1, lookahead, 1)
    assert enhancer.enhance(voice(0, 0.5), 16000).any()


def test_fine_tuning_starts_from_the_bundled_weights_and_stops_on_time(data, tmp_path):
    pairs = write_pairs(tmp_path / "pairs", speakers=1)
    options = ["--init", "small", "--batch-size", 1, "--minutes", 1e-5, "--validation", pairs]
    assert "Done after 2 steps" in diffbuf("train", *data, *options, "--device", "cpu", "-o", tmp_path)
    before, after = (
        load_checkpoint(s).network.state_dict() for s in ("small", tmp_path / "last.safetensors")
    )
    assert 0 < max((before[name] - after[name]).abs().max() for name in before) < 1e-3


def test_a_checkpoint_of_the_papers_authors_can_be_fine_tuned(data, shared, tmp_path):
    source = shared / "authors" / "ncsnpp_dsm_published_layout.ckpt"
    diffbuf("train", *data, "--init", source, "--batch-size", 1, "--steps", 1, "-o", tmp_path)
    before, after = load_checkpoint(source), load_checkpoint(tmp_path / "last.safetensors")
    assert after.config == before.config
    assert not torch.equal(after.network.output_layer.weight, before.network.output_layer.weight)


def test_a_run_that_states_fewer_settings_resumes(data, tmp_path):
    options = ["train", *data, *QUICK, "-o", tmp_path]
    diffbuf(*options, "--steps", "1")
    state = torch.load(tmp_path / "resume.pt")
    del state["settings"]["shares"], state["settings"]["one_call_share"]  # as in release 0.1.0
    torch.save(state, tmp_path / "resume.pt")
    assert "Resuming at step 1" in diffbuf(*options, "--steps", "2")


@pytest.mark.parametrize("blow", [signal.SIGKILL, signal.SIGINT])
def test_a_killed_run_resumes_and_ends_with_the_unbroken_runs_weights(data, tmp_path, blow):
    # Many shards, so that the choice of shard has to be resumed too.
    options = ["train", *data, *QUICK, "--steps", "8", "--ema-decay", "0.9", "--memory-hours", "0.001"]
    diffbuf(*options, "-o", tmp_path / "unbroken")
    command = [
        sys.executable,
        "-m",
        "diffbuf.cli",
        *options,
        "-o",
        tmp_path / "run",
        "--checkpoint-seconds",
        "0",
    ]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, env=ONE_THREAD) as process:
        assert any(line.startswith("Step 2:") for line in process.stderr)
        process.send_signal(blow)
        process.stderr.read()
    assert process.returncode == (130 if blow == signal.SIGINT else -blow)

    assert "Resuming at step" in diffbuf(*options, "-o", tmp_path / "run")
    resumed, unbroken = (load_file(tmp_path / name / "last.safetensors") for name in ("run", "unbroken"))
    assert all(torch.equal(resumed[name], unbroken[name]) for name in unbroken)


def test_a_run_can_be_extended_but_not_changed_or_overwritten(data, tmp_path):
    options = ["train", *data, *QUICK, "-o", tmp_path]
    diffbuf(*options, "--steps", 1)
    assert "Resuming at step 1" in diffbuf(*options, "--steps", 2)
    weights = (tmp_path / "last.safetensors").read_bytes()
    assert "seed is 0, not 1" in diffbuf(*options, "--seed", 1, status=1)
    (tmp_path / "resume.pt").write_bytes(b"broken")
    assert "is damaged" in diffbuf(*options, status=1)
    (tmp_path / "resume.pt").unlink()
    assert "Choose another folder" in diffbuf(*options, status=1)
    assert (tmp_path / "last.safetensors").read_bytes() == weights


def test_a_diverged_run_stops_and_leaves_finite_checkpoints(data, tmp_path):
    options = ["--learning-rate", 1e30, "--checkpoint-seconds", 0]
    assert "no longer finite" in diffbuf("train", *data, *QUICK, *options, "-o", tmp_path, status=1)
    for name in ("last", "best"):
        assert all(
            weight.abs().max() < 100 for weight in load_file(tmp_path / f"{name}.safetensors").values()
        )


def test_a_run_that_drops_every_batch_gives_up(data, tmp_path, monkeypatch):
    draw = Source.draw
    monkeypatch.setattr(loop, "MOST_DROPPED_IN_A_ROW", 3)
    monkeypatch.setattr(
        Source, "draw", lambda self, *at: Batch(*(s * torch.nan if at else s for s in draw(self, *at)))
    )
    assert "no longer finite at step 3" in diffbuf("train", *data, *QUICK, "-o", tmp_path, status=1)


def test_rounds_of_several_steps_as_on_cuda_keep_to_the_budget(data, tmp_path, monkeypatch):
    monkeypatch.setitem(loop.STEPS_PER_ROUND, "cpu", 4)
    diffbuf("train", *data, *QUICK, "--steps", 6, "-o", tmp_path)
    assert list(logged(tmp_path, "loss/training")) == [4, 6]


WORKER = """
import os, sys, torch
from pathlib import Path
from diffbuf.cli.main import main
from diffbuf.training.learner import Learner

step = Learner.step
def spied(self, batch, *rest):
    loss = step(self, batch, *rest)
    weights = self.result.network.state_dict()
    torch.save((batch.clean, weights), Path(sys.argv[-1], os.environ["RANK"] + ".pt"))
    return loss
Learner.step = spied
main()
"""


def test_two_processes_see_different_examples_and_keep_the_same_weights(data, tmp_path):
    diffbuf("train", *data, *QUICK, "--steps", 1, "-o", tmp_path)
    (tmp_path / "worker.py").write_text(WORKER)
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    torchrun = [
        "-m",
        "torch.distributed.run",
        "--nproc-per-node=2",
        "--master-addr=127.0.0.1",
        f"--master-port={port}",
    ]
    command = [
        sys.executable,
        *torchrun,
        tmp_path / "worker.py",
        "train",
        *data,
        *QUICK,
        "--steps=4",
        "-o",
        tmp_path,
    ]
    loopback = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    done = subprocess.run(command, capture_output=True, text=True, env=ONE_THREAD | loopback, timeout=300)
    assert done.returncode == 0, done.stderr
    assert "on 2 × cpu" in done.stderr and done.stdout.count("Done after 4 steps") == 1

    (first_examples, first), (second_examples, second) = (torch.load(tmp_path / f"{r}.pt") for r in range(2))
    assert len(first_examples) == 1 and not torch.equal(first_examples, second_examples)
    saved = load_file(tmp_path / "last.safetensors")
    assert all(
        torch.equal(first[name], second[name]) and torch.equal(first[name], saved[name]) for name in saved
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--preset", "huge"], "must be one of"),
        (["--init", "small", "--preset", "base"], "brings its own network"),
        (["--noise", "nowhere=0.2"], "no folder nowhere"),
        (["--noise", ".=half"], "half"),
        (["--noisy", "."], "Give --speech and --noise"),
        (["--preset", "tiny", "--random-times"], "only to the paper's"),
        (["--preset", "tiny", "--minutes", "nan"], "finite"),
        (["--channels", "8,8"], "one more in number"),
    ],
)
def test_contradictory_options_are_refused(data, tmp_path, options, message):
    result = CliRunner().invoke(main, ["train", *data, *options, "-o", str(tmp_path)], catch_exceptions=False)
    assert result.exit_code != 0 and message in result.output


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without CUDA")
def test_missing_cuda_is_an_error_and_not_a_slow_run(data, tmp_path):
    assert "no CUDA device" in diffbuf("train", *data, "--device", "cuda", "-o", tmp_path, status=1)
