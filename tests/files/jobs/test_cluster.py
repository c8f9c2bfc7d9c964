"""The folder job on a real Ray, which `--ray local` keeps on loopback."""

import contextlib
import ipaddress
import os
import subprocess
import sys

import psutil
import pytest
from file_support import command, enhance, listing, save, wait_until

from diffbuf.files.jobs import cluster


def stop_a_writing_worker(process):
    """Freeze one of this run's workers while it has an unfinished output open."""
    for child in psutil.Process(process.pid).children(recursive=True):
        with contextlib.suppress(psutil.NoSuchProcess):
            if "".join(child.cmdline()).startswith("ray::_call"):
                child.suspend()
                if any(file.path.endswith(".diffbuf-partial") for file in child.open_files()):
                    return child
                child.resume()


def test_killed_worker_loses_nothing(tmp_path):
    pytest.importorskip("ray")
    source, alone, target = tmp_path / "in", tmp_path / "alone", tmp_path / "out"
    for number in range(16):
        save(source / f"{number % 3}" / f"{number}.wav", 2 + number / 10)
    (source / "broken.wav").write_text("no audio")
    enhance("small", source, alone, "--jobs", 1, "--device", "cpu")

    words = command("small", "in", "out", "--ray", "local", "--jobs", 2, "--device", "cpu")
    with subprocess.Popen(words, cwd=tmp_path, stderr=subprocess.PIPE, text=True) as process:
        wait_until(lambda: list(target.glob("*/*.wav")), process)
        worker = wait_until(lambda: stop_a_writing_worker(process), process)
        family, ends = psutil.Process(process.pid).children(recursive=True), set()
        for member in family:
            with contextlib.suppress(psutil.NoSuchProcess):
                ends |= {end.ip for c in member.net_connections() for end in (c.laddr, c.raddr) if end}
                assert "dashboard.py" not in " ".join(member.cmdline())
        worker.kill()
        report = process.communicate(timeout=240)[1]

    assert ends
    assert all(ipaddress.ip_address(end.removeprefix("::ffff:")).is_loopback for end in ends)
    assert process.returncode == 1
    assert "broken.wav is not audio" in report
    assert "16 cleaned, 0 already done, 1 failed" in report
    assert listing(target) == listing(alone)
    for name in listing(alone):
        assert (target / name).read_bytes() == (alone / name).read_bytes()


HEAD = """
import pathlib, sys
from diffbuf.files.jobs.cluster import ray_workers
with ray_workers("local", {"model": sys.argv[1]}, 1, pathlib.Path.cwd()):
    import ray
    print(ray.get_runtime_context().gcs_address, flush=True)
    sys.stdin.read()
"""


def test_running_cluster_is_joined_by_its_address(identity_model, tmp_path):
    pytest.importorskip("ray")
    save(tmp_path / "in" / "a.wav")
    # Ray then treats 127.0.0.1 as this machine's address, and does not look for a public one.
    loopback = os.environ | {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
    words = [sys.executable, "-c", HEAD, identity_model]
    with subprocess.Popen(words, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as head:
        address = head.stdout.readline().strip()
        assert address.startswith("127.0.0.1:")
        words = command(identity_model, "in", "out", "--ray", address)
        done = subprocess.run(words, cwd=tmp_path, env=loopback, capture_output=True, text=True, timeout=240)
    assert done.returncode == 0, done.stderr
    assert listing(tmp_path / "out") == ["a.wav"]


def test_bad_setting_is_one_line(tmp_path):
    pytest.importorskip("ray")
    save(tmp_path / "in" / "a.wav")
    words = command("small", "in", "out", "--ray", "local", "--jobs", 1, "--mix", 7)
    done = subprocess.run(words, cwd=tmp_path, capture_output=True, text=True, timeout=240)
    assert done.returncode == 1
    assert done.stderr.splitlines()[-1].startswith("Error: mix")
    assert "Traceback" not in done.stderr
    assert listing(tmp_path / "out") == []


@pytest.mark.parametrize(
    ("settings", "resources", "expected"),
    [
        ({"threads": 1}, {"CPU": 16}, ({"num_cpus": 1, "num_gpus": 0}, 16)),
        ({"threads": 4}, {"CPU": 18}, ({"num_cpus": 4, "num_gpus": 0}, 4)),
        ({"threads": 1}, {"CPU": 16, "GPU": 2}, ({"num_cpus": 1, "num_gpus": 1}, 2)),
        ({"threads": 1, "device": "cuda"}, {"CPU": 16, "GPU": 2}, ({"num_cpus": 1, "num_gpus": 1}, 2)),
        ({"threads": 1, "device": "cpu"}, {"CPU": 16, "GPU": 2}, ({"num_cpus": 1, "num_gpus": 0}, 16)),
    ],
)
def test_tasks_ask_for_what_they_use(settings, resources, expected):
    assert cluster.plan(settings, resources) == expected


@pytest.mark.parametrize("settings", [{"threads": 1, "device": "cuda"}, {"threads": 8}])
def test_tasks_that_could_never_run_are_refused(settings):
    with pytest.raises(RuntimeError, match="This Ray cluster has no"):
        cluster.plan(settings, {"CPU": 4})


def test_worker_without_the_shared_folder_is_refused(tmp_path):
    with pytest.raises(OSError, match="storage that all machines share"):
        cluster._call(tmp_path / "only on the driver", print)


def test_ray_without_the_patched_attribute_is_not_started(monkeypatch, tmp_path):
    ray = pytest.importorskip("ray")
    monkeypatch.setattr(os, "environ", dict(os.environ))
    monkeypatch.delattr(cluster._START_API_SERVER)
    monkeypatch.setattr(ray, "init", lambda *_, **__: pytest.fail("Ray was started"))
    with pytest.raises(RuntimeError, match="off the network"), cluster.ray_workers("local", {}, 1, tmp_path):
        pass
