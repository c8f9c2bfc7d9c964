"""The CUDA path. Its logic also runs with host memory standing in for the device's."""

import ctypes
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import onnxruntime
import pytest
from support import in_blocks, noisy_speech, snr_db

from diffbuf.runtime import Enhancer
from diffbuf.runtime.backends import cuda, cuda_graph, devices
from diffbuf.runtime.backends.network import session_options
from diffbuf.runtime.backends.pinning import pinned
from diffbuf.runtime.model_file import ModelFile


@pytest.fixture
def host_as_device(monkeypatch):
    def open_session(graph, index, half):
        return onnxruntime.InferenceSession(graph, session_options(), ["CPUExecutionProvider"])

    monkeypatch.setattr(devices, "cuda_problem", lambda index: None)
    monkeypatch.setattr(cuda, "open_session", open_session)
    monkeypatch.setattr(cuda, "MEMORY", "cpu")


@pytest.fixture(params=["host", "gpu"])
def audio(request, monkeypatch):
    """Speech for a stream, once the device is ready: 30 s on a GPU, and less on its stand-in."""
    monkeypatch.setattr(cuda, "FIRST_SLOTS", 4)  # so that the pools have to grow
    if request.param == "host":
        request.getfixturevalue("host_as_device")
        return noisy_speech()[:24000]
    if problem := devices.cuda_problem():
        pytest.skip(problem)
    return np.resize(noisy_speech(), 30 * 16000)


def test_interleaved_streams_match_the_cpu_also_after_reset(audio):
    enhancer, signals = Enhancer("small", "cuda"), [audio, audio[::-1]]
    assert enhancer.device == "cuda:0"
    on_cpu = Enhancer("small", "cpu")
    expected = [on_cpu.stream(16000).process(signal) for signal in signals]
    streams = [enhancer.stream(16000) for _ in signals]
    for _ in range(2):
        rounds = zip(*(np.array_split(signal, 40) for signal in signals), strict=True)
        outputs = [
            [stream.process(block) for stream, block in zip(streams, blocks, strict=True)]
            for blocks in rounds
        ]
        for index, stream in enumerate(streams):
            assert snr_db(expected[index], np.concatenate([each[index] for each in outputs])) > 80
            stream.reset()


def test_channels_that_part_ways_fill_padded_batches_from_another_thread(audio):
    channels = np.stack([audio] * 3)
    channels[1, 9000:] *= 0.5
    channels[2, 15000:] = 0
    stream = Enhancer("small", "cuda").stream(16000, 3)
    with ThreadPoolExecutor(1) as other:
        out = other.submit(in_blocks, stream, channels, [1000]).result()
    assert snr_db(Enhancer("small", "cpu").enhance(channels, 16000), out) > 80


def test_long_calls_match_the_cpu(audio, monkeypatch):
    monkeypatch.setattr(cuda.CudaNetwork, "max_batch", 2)
    outputs = [Enhancer("small", device, offline=True).enhance(audio, 16000) for device in ("cpu", "cuda")]
    assert snr_db(*outputs) > 80


def test_finished_streams_give_their_slots_back(audio):
    enhancer = Enhancer("small", "cuda")
    enhancer.enhance(audio[:8000], 16000)
    slots = enhancer._network._slots
    for _ in range(4):
        enhancer.enhance(audio[:8000], 16000)
    assert enhancer._network._slots == slots


def test_fp16_stays_close_on_speech_and_silent_in_silence(audio):
    audio = np.concatenate([audio[:12000], np.zeros(6000, np.float32)])
    out = Enhancer("small", "cuda", precision="fp16").enhance(audio, 16000)
    assert snr_db(Enhancer("small", "cpu").enhance(audio, 16000), out) > 40
    assert not out[13000:].any()


def test_fp16_keeps_the_norms_sums_in_fp32():
    model = cuda_graph.to_float16(pinned(ModelFile("small"), 4, 1))
    graph = onnx.shape_inference.infer_shapes(model, strict_mode=True).graph
    types = {
        value.name: value.type.tensor_type.elem_type
        for value in (*graph.input, *graph.value_info, *graph.output)
    }
    makers = {name: node for node in graph.node for name in node.output}

    def stays_exact(name):
        """Whether a tensor is fp32 all the way back to the sums over the bins."""
        node = makers.get(name)
        if types.get(name) == onnx.TensorProto.FLOAT16:
            return False
        return node is None or node.op_type == "ReduceSum" or all(map(stays_exact, node.input))

    assert stays_exact("next_sums")
    assert all(stays_exact(node.input[0]) for node in graph.node if node.op_type == "Sqrt")
    assert {types[node.output[0]] for node in graph.node if node.op_type == "Conv"} == {
        onnx.TensorProto.FLOAT16
    }


def test_a_device_that_computes_wrongly_is_never_used(host_as_device, monkeypatch):
    monkeypatch.setattr(onnxruntime.OrtValue, "update_inplace", lambda *_: None)
    with pytest.raises(RuntimeError, match="differs from the CPU"):
        Enhancer("small", "cuda")
    with pytest.warns(UserWarning, match="the CPU is used"):
        assert Enhancer("small", "auto").device == "cpu"


@pytest.mark.skipif(not devices.cuda_problem(), reason="CUDA works here")
@pytest.mark.parametrize("driver", [False, True])
def test_without_cuda_auto_is_quiet_and_cuda_says_what_to_install(driver, identity_model, monkeypatch, capfd):
    monkeypatch.setattr(devices, "cuda_problem", devices.cuda_problem.__wrapped__)
    if driver:  # so that ONNX Runtime's own attempt is reached, with its habit of falling back
        load = ctypes.CDLL
        monkeypatch.setattr(ctypes, "CDLL", lambda name: None if name == "libcuda.so.1" else load(name))
    assert Enhancer(identity_model).device == "cpu"
    assert capfd.readouterr() == ("", "")
    for settings in ({"device": "cuda"}, {"device": "cuda:1"}, {"precision": "fp16"}):
        with pytest.raises(RuntimeError, match=r"pip install 'onnxruntime-gpu\[cuda,cudnn\]'"):
            Enhancer(identity_model, **settings)
