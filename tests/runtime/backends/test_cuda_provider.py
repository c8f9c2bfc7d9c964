"""ONNX Runtime's real CUDA provider, on do-nothing CUDA libraries that report broken rules.

They compute nothing, so the comparison with the CPU is bypassed.
"""

import os
import re
import subprocess
import sys
import textwrap

import onnxruntime
import pytest
from support import STORED

PREAMBLE = """
import ctypes, gc, os, sys, threading
import numpy as np
from diffbuf.runtime import Enhancer
from diffbuf.runtime.backends import devices

devices._check_agreement = lambda network, *_: network.start(1)
runtime = ctypes.CDLL("libcudart.so.13")
counters = ctypes.c_size_t.in_dll(runtime, "stub_bytes"), ctypes.c_int.in_dll(runtime, "stub_graphs")
used = lambda: [counter.value for counter in counters]
audio = 0.1 * np.random.default_rng(0).standard_normal(3000)
"""


@pytest.fixture(scope="module")
def libraries(shared, tmp_path_factory):
    if sys.platform != "linux" or "CUDAExecutionProvider" not in onnxruntime.get_available_providers():
        pytest.skip("needs onnxruntime-gpu on Linux")
    folder = tmp_path_factory.mktemp("cuda")
    subprocess.run([sys.executable, shared / "cuda_stub" / "build.py", folder], check=True)
    return folder


@pytest.fixture
def run(libraries):
    def run(code, folder=libraries, **environment):
        command = [sys.executable, "-c", PREAMBLE + textwrap.dedent(code)]
        environment = os.environ | {"LD_LIBRARY_PATH": str(folder), **environment}
        done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=240)
        assert done.returncode == 0 and "VIOLATION" not in done.stderr, done.stderr
        return done

    return run


def test_a_step_of_base_takes_at_most_550_launches_and_nothing_is_printed(run):
    done = run(
        """
        import onnxruntime
        onnxruntime.set_default_logger_severity = None
        Enhancer("base", "cuda").enhance(audio, 16000)
        """,
        STUB_KERNELS="1",
    )
    ((kernels, calls, copies),) = re.findall(
        r"captured: (\d+) kernels, (\d+) library calls, (\d+) d2d", done.stderr
    )
    assert (
        int(kernels) + int(calls) <= 550 and copies == "0"
    )  # a pool that was not updated in place is a copy
    assert int(re.search(r"ScatterElements\S* grid (\d+)", done.stderr)[1]) > 100
    assert all(line.startswith("[stub") for line in done.stderr.splitlines()) and not done.stdout


def test_fp16_uses_tensor_cores_and_adds_no_transposes(run):
    done = run(
        """
        plans = (ctypes.c_int * 2).in_dll(ctypes.CDLL("libcudnn.so.9"), "stub_plans")
        devices.cuda_setup.cuda_problem(0)
        plans[:] = 0, 0
        Enhancer("small", "cuda", precision="fp16").enhance(audio, 16000)
        print(*plans)
        """,
        STUB_KERNELS="1",
    )
    with_cores, without = map(int, done.stdout.split())
    assert with_cores > 60 and without == 0
    assert not re.search("Transpose|geam|Sgemm", done.stderr)


def test_many_streams_and_long_files_need_nothing_more_once_open_and_give_all_back(run):
    run(f"""
        devices.cuda_setup.cuda_problem(0)
        idle = used()
        for settings, count, samples in ({{"frames_per_step": 1}}, 70, 300), ({{"offline": True}}, 3, 30000):
            enhancer = Enhancer({str(STORED / "format1.onnx")!r}, "cuda", **settings)
            streams = [enhancer.stream(16000) for _ in range(count)]
            before = used()
            for present in (count, 1, 2, 3, 5, 9, 17, 33, count):
                enhancer.process_many(streams[:present], [np.resize(audio, samples)] * len(streams[:present]))
            assert used() == before
            thread = enhancer._network._thread
            del enhancer, streams
            thread.call(gc.collect)
            assert used()[1] == idle[1]
    """)


def test_dropping_an_enhancer_waits_for_anothers_capture(run):
    run("""
        doomed = [Enhancer("small", "cuda")]

        @ctypes.CFUNCTYPE(None)
        def drop():
            thread = threading.Thread(target=doomed.clear)
            thread.start()
            thread.join()

        ctypes.c_void_p.in_dll(runtime, "stub_on_capture").value = ctypes.cast(drop, ctypes.c_void_p).value
        Enhancer("small", "cuda").enhance(audio, 16000)
        assert not doomed
    """)


def test_a_thread_may_outlive_the_main_one_and_a_forked_child_is_told_why_not(run):
    done = run("""
        enhancer = Enhancer("small", "cuda")
        if not (child := os.fork()):
            try:
                enhancer.enhance(audio, 16000)
            except RuntimeError as error:
                print(error, Enhancer("small").device, flush=True)
            os._exit(0)
        os.waitpid(child, 0)

        def late():
            threading.main_thread().join()
            print(len(enhancer.enhance(audio, 16000)))

        threading.Thread(target=late).start()
    """)
    assert re.fullmatch(r"CUDA does not work in a forked .*'spawn' method\. cpu\n3000\n", done.stdout)


def test_with_two_gpus_each_replay_synchronises_its_own(run):
    done = run("""
        streams = [Enhancer("small", f"cuda:{index}").stream(16000) for index in range(2)]
        runtime.stub_trace(1)
        for index in (0, 1, 0):
            print(f"using {index}", file=sys.stderr, flush=True)
            streams[index].process(audio)
        runtime.stub_trace(0)
    """)
    for part in done.stderr.split("using ")[1:]:
        assert "graphLaunch" in part and set(re.findall(r"on device (\d)", part)) == {part[0]}


def test_missing_cudnn_is_named_by_info_and_by_loading(run, libraries, tmp_path):
    for library in libraries.glob("lib*"):
        if "cudnn" not in library.name:
            (tmp_path / library.name).symlink_to(library)
    code = """
        from diffbuf.cli.main import main
        assert Enhancer("small").device == "cpu"
        main(["info"])
    """
    done = run(code, tmp_path)
    advice = r"cuDNN 9 is missing.*onnxruntime-gpu\[cuda,cudnn\]"
    assert re.search(advice, done.stdout) and re.search(advice, done.stderr) and "picks: cpu" in done.stdout
