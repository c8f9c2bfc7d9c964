"""Chooses between CUDA and the CPU, and explains why CUDA does not work."""

import contextlib
import ctypes
import functools
import io
import re
import sys
import warnings

import numpy as np
import onnxruntime as ort
from onnx import TensorProto, helper

from diffbuf.runtime.backends import cuda
from diffbuf.runtime.backends.cpu import CpuNetwork
from diffbuf.runtime.backends.network import Network
from diffbuf.runtime.config import check_choice
from diffbuf.runtime.model_file import ModelFile

_INSTALL = "pip install 'onnxruntime-gpu[cuda,cudnn]'"
_REINSTALL = f"pip uninstall -y onnxruntime onnxruntime-gpu && {_INSTALL}"


def open_network(
    model: ModelFile, frames_per_step: int, device: str, threads: int, precision: str
) -> Network:
    """Load the network on ``device``, ready for its first call."""
    check_choice("precision", precision, ("fp32", "fp16", "int8"))
    if not (match := re.fullmatch(r"auto|cpu|cuda(?::(\d+))?", str(device))):
        raise ValueError(f"device must be 'auto', 'cpu', 'cuda' or 'cuda:N', not {device!r}.")
    index, half = int(match[1] or 0), precision == "fp16"
    required = device.startswith("cuda") or half
    if required and (device == "cpu" or precision == "int8"):
        raise ValueError(
            f"precision={precision!r} cannot run on {device}: fp16 is for CUDA, int8 for the CPU."
        )
    on_cpu = CpuNetwork(model, frames_per_step, threads)
    if precision == "int8":
        from diffbuf.runtime.backends.int8 import Int8Network  # ONNX Runtime's quantiser is slow to import

        on_cpu, device = Int8Network(model, frames_per_step, threads), "cpu"
    if required and (problem := cuda_problem(index)):
        raise RuntimeError(f"CUDA is not available. {problem} Or use device='cpu'.")
    if device != "cpu" and not cuda_problem(index):
        try:
            on_cuda = cuda.CudaNetwork(model, frames_per_step, index, half)
            _check_agreement(on_cuda, on_cpu, model, tolerance=3e-2 if half else 1e-3)
            return on_cuda
        except Exception as error:  # ONNX Runtime's errors share no other base class
            if required:
                raise RuntimeError(f"The model does not run on CUDA: {error} Use device='cpu'.") from error
            warnings.warn(f"The model does not run on CUDA, so the CPU is used: {error}", stacklevel=3)
    on_cpu.warm_up(1)
    return on_cpu


def _check_agreement(network: Network, reference: Network, model: ModelFile, tolerance: float) -> None:
    """Capture the graph, and check that its replays and the state on the device are right."""
    shape = (2, 1, 2, model.config.call_frames, model.config.front_end.bins)
    rng, past, expected_past = np.random.default_rng(0), [None], [None]
    for _ in range(3):
        x, y = 0.1 * rng.standard_normal(shape, np.float32)
        actual, past = network.run(x, y, past)
        expected, expected_past = reference.run(x, y, expected_past)
        if not np.linalg.norm(actual - expected) <= tolerance * np.linalg.norm(expected):
            raise RuntimeError("Its output differs from the CPU's.")


@functools.cache
def cuda_problem(index: int = 0) -> str | None:
    """Why this GPU cannot be used and what to do about it, or None if it can."""
    if cuda.PROVIDER not in ort.get_available_providers():
        return double_install() or f"This ONNX Runtime has no CUDA provider. On x86-64, run: {_REINSTALL}."
    try:
        ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError:
        return f"No NVIDIA driver was found. Install one for CUDA 13, then the libraries: {_INSTALL}."
    a, b = (helper.make_tensor_value_info(name, TensorProto.FLOAT, [1]) for name in "ab")
    graph = helper.make_graph([helper.make_node("Relu", ["a"], ["b"])], "probe", [a], [b])
    probe = helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 17)])
    ort.set_default_logger_severity(4)  # a failure is our answer here, not something to print
    try:
        with contextlib.redirect_stdout(io.StringIO()):
            ort.preload_dlls()
            cuda.worker.submit(cuda.open_session, probe.SerializeToString(), index).result()
    except Exception as error:
        return (
            f"ONNX Runtime cannot start on GPU {index} ({str(error).strip().splitlines()[0]}). It needs a "
            f"driver for CUDA 13 and the libraries: {_INSTALL}."
        )
    finally:
        ort.set_default_logger_severity(2)
    return None


def describe_providers() -> str:
    return f"ONNX Runtime {ort.__version__}, built with: {', '.join(ort.get_available_providers())}"


def double_install() -> str | None:
    """Advice if two builds of ONNX Runtime are installed, which overwrite each other's files."""
    from importlib import metadata

    builds = [name for name in ("onnxruntime", "onnxruntime-gpu") if any(metadata.distributions(name=name))]
    if len(builds) < 2:
        return None
    return f"onnxruntime and onnxruntime-gpu are both installed and overwrite each other. Run: {_REINSTALL}."
