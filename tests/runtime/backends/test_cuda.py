"""What the CUDA path computes: on a GPU where there is one, and with host memory standing in for it."""

import ctypes
import gc
import importlib.metadata
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnxruntime
import pytest
from support import STORED, in_blocks, noise, noisy_speech, snr_db

from diffbuf.runtime import Enhancer
from diffbuf.runtime.backends import cuda, cuda_setup, devices
from diffbuf.runtime.backends.network import session_options


@pytest.fixture
def host_as_device(monkeypatch):
    def open_session(graph, index, half):
        return onnxruntime.InferenceSession(graph, session_options(), ["CPUExecutionProvider"])

    monkeypatch.setattr(cuda_setup, "cuda_problem", lambda index: None)
    monkeypatch.setattr(cuda, "open_session", open_session)
    monkeypatch.setattr(cuda, "MEMORY", "cpu")
    monkeypatch.setattr(cuda, "LONG_CALL_BLOCKS", 2)


@pytest.fixture(params=["host", "gpu"])
def audio(request, monkeypatch):
    """Speech for a stream, once the device is ready: 30 s on a GPU, and less on its stand-in."""
    monkeypatch.setattr(cuda, "GROUP_CHANNELS", 4)  # so that there are several groups
    if request.param == "host":
        request.getfixturevalue("host_as_device")
        return noisy_speech()[:24000]
    if problem := cuda_setup.cuda_problem():
        pytest.skip(problem.advice)
    return np.resize(noisy_speech(), 30 * 16000)


def on_cpu(model="small", **settings):
    return Enhancer(model, "cpu", precision="fp32", **settings)


def test_interleaved_streams_match_the_cpu_also_after_reset(audio):
    enhancer, signals = Enhancer("small", "cuda"), [audio, audio[::-1]]
    assert (enhancer.device, enhancer.precision) == ("cuda:0", "fp32")
    expected = [on_cpu().stream(16000).process(signal) for signal in signals]
    streams = [enhancer.stream(16000) for _ in signals]
    for _ in range(2):
        rounds = zip(*(np.array_split(signal, 40) for signal in signals), strict=True)
        outputs = [[s.process(block) for s, block in zip(streams, blocks, strict=True)] for blocks in rounds]
        for index, stream in enumerate(streams):
            assert snr_db(expected[index], np.concatenate([each[index] for each in outputs])) > 80
            stream.reset()


def test_channels_that_part_ways_fill_padded_batches_from_another_thread(audio):
    channels = np.stack([audio] * 3)
    channels[1, 9000:] *= 0.5
    channels[2, 15000:] = 0
    stream = Enhancer("small", "cuda", link_channels=False).stream(16000, 3)
    with ThreadPoolExecutor(1) as other:
        out = other.submit(in_blocks, stream, channels, [1000]).result()
    assert snr_db(on_cpu(link_channels=False).enhance(channels, 16000), out) > 80


def test_streams_of_several_groups_are_stepped_together(audio):
    signals = [np.roll(audio, -2000 * index)[:5000] for index in range(6)]
    enhancer = Enhancer("small", "cuda")
    assert (
        snr_db(on_cpu().enhance_many(signals, [16000] * 6), enhancer.enhance_many(signals, [16000] * 6)) > 80
    )
    assert len(enhancer._network._objects.pools) == 2


@pytest.mark.parametrize("model", ["small", STORED / "format1.onnx"])
def test_long_calls_match_the_cpu(audio, model):
    expected = on_cpu(model, offline=True).enhance(audio, 16000)
    assert snr_db(expected, Enhancer(model, "cuda", offline=True).enhance(audio, 16000)) > 80


def test_finished_streams_give_their_room_back(audio):
    enhancer = Enhancer("small", "cuda")
    for _ in range(6):
        enhancer.enhance(audio[:3000], 16000)
    (group,) = enhancer._network._objects.pools
    assert len(group.free_channels) == 4 and len(set(group.free_slots)) == 4 * (4 + 2)


def test_nothing_is_allocated_or_captured_once_the_streams_are_open(host_as_device, monkeypatch):
    monkeypatch.setattr(cuda, "GROUP_CHANNELS", 4)
    enhancer = Enhancer(STORED / "format1.onnx", "cuda", frames_per_step=1)
    streams = [enhancer.stream(16000, channels) for channels in (1, 2, 1, 3, 1)]
    monkeypatch.setattr(cuda.CudaNetwork, "_upload", lambda *_: pytest.fail("allocated in mid-stream"))
    for count in (5, 1, 2, 3, 4):
        blocks = [noise((stream.channels, 600), seed) for seed, stream in enumerate(streams[:count])]
        assert all(out.any() for out in enhancer.process_many(streams[:count], blocks))
        streams[count - 1].reset()


@pytest.mark.parametrize("model", ["small", STORED / "format1.onnx"])
def test_fp16_stays_close_on_speech_and_silent_in_silence(audio, model):
    audio = np.concatenate([audio[:12000], np.zeros(6000, np.float32)])
    out = Enhancer(model, "cuda", precision="fp16").enhance(audio, 16000)
    assert snr_db(on_cpu(model).enhance(audio, 16000), out) > 40
    assert not out[13000:].any()


@pytest.mark.parametrize("wrong_frames", [16, 32])
def test_a_graph_that_computes_wrongly_is_never_used(host_as_device, monkeypatch, wrong_frames):
    update = onnxruntime.OrtValue.update_inplace
    monkeypatch.setattr(
        onnxruntime.OrtValue,
        "update_inplace",
        lambda self, values: values.shape[2:3] == (wrong_frames,) or update(self, values),
    )
    with pytest.raises(RuntimeError, match="differs from the CPU"):
        Enhancer("small", "cuda", offline=True)
    with pytest.warns(UserWarning, match="the CPU is used"):
        assert Enhancer("small", "auto", offline=True).device == "cpu"


def test_ctrl_c_while_loading_is_no_failure_of_cuda(host_as_device, identity_model, monkeypatch):
    class Interrupt(KeyboardInterrupt, Exception):
        """As the command raises it."""

    def interrupt(*_):
        raised.set()
        raise Interrupt

    def open_session(*_):
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        raised.wait(10)

    raised, before = threading.Event(), signal.signal(signal.SIGINT, interrupt)
    monkeypatch.setattr(cuda, "open_session", open_session)
    try:
        with pytest.raises(KeyboardInterrupt):
            Enhancer(identity_model, "auto")
    finally:
        signal.signal(signal.SIGINT, before)


def test_a_dropped_enhancer_is_freed_on_the_gpus_thread(host_as_device, identity_model, monkeypatch):
    freed_on = []
    monkeypatch.setattr(
        cuda._Capture, "__del__", lambda _: freed_on.append(threading.current_thread()), False
    )
    enhancer = Enhancer(identity_model, "cuda")
    thread = enhancer._network._thread
    del enhancer
    gc.collect()
    assert set(freed_on) <= {thread.call(threading.current_thread)} and freed_on


@pytest.fixture
def uncached(monkeypatch):
    monkeypatch.setattr(cuda_setup, "cuda_problem", cuda_setup.cuda_problem.__wrapped__)
    devices._warn_once.cache_clear()


def pretend_driver(monkeypatch):
    load = ctypes.CDLL
    monkeypatch.setattr(ctypes, "CDLL", lambda name: None if name == "libcuda.so.1" else load(name))


@pytest.mark.skipif(not cuda_setup.cuda_problem(), reason="CUDA works here")
@pytest.mark.parametrize("driver", [False, True])
def test_without_cuda_auto_is_quiet_and_cuda_says_what_to_install(
    driver, uncached, identity_model, monkeypatch, capfd, recwarn
):
    if driver:
        pretend_driver(monkeypatch)
    assert Enhancer(identity_model).device == "cpu"
    assert capfd.readouterr() == ("", "") and not recwarn
    for settings in ({"device": "cuda"}, {"device": "cuda:1"}, {"precision": "fp16"}):
        with pytest.raises(RuntimeError, match=r"pip install 'onnxruntime-gpu\[cuda,cudnn\]'"):
            Enhancer(identity_model, **settings)


@pytest.mark.parametrize("driver", [False, True])
def test_a_replaced_gpu_build_is_reported_once_where_there_is_a_driver(
    driver, uncached, identity_model, monkeypatch, recwarn
):
    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: ["CPUExecutionProvider"])
    monkeypatch.setattr(importlib.metadata, "distributions", lambda name: [name])
    monkeypatch.setattr(cuda_setup, "_has_driver", lambda: driver)
    assert [Enhancer(identity_model).device for _ in range(2)] == ["cpu"] * 2
    assert ["pip uninstall -y onnxruntime" in str(warning.message) for warning in recwarn] == [True] * driver
