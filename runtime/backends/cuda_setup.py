"""Finds out whether CUDA works on this machine, and explains why not."""

import contextlib
import ctypes
import functools
import io
import sys
from dataclasses import dataclass

import numpy as np
import onnxruntime as ort

from diffbuf.runtime.backends import cuda
from diffbuf.runtime.backends.cuda_thread import CudaError, thread_of
from diffbuf.runtime.backends.graph import Graph, TensorType

_INSTALL = "pip install 'onnxruntime-gpu[cuda,cudnn]'"
_REINSTALL = f"pip uninstall -y onnxruntime onnxruntime-gpu && {_INSTALL}"


@dataclass(frozen=True)
class Problem:
    """Why a GPU cannot be used."""

    advice: str
    is_broken: bool = False
    """Whether CUDA seems to have been set up, so that its owner expects it to work."""


@functools.cache
def cuda_problem(index: int = 0) -> Problem | None:
    """What keeps this GPU from being used, or None if it works."""
    if cuda.PROVIDER not in ort.get_available_providers():
        if advice := double_install():
            return Problem(advice, is_broken=_has_driver())
        return Problem(f"This ONNX Runtime has no CUDA provider. On x86-64, run: {_REINSTALL}.")
    if not _has_driver():
        return Problem(
            f"No NVIDIA driver was found. Install one for CUDA 13, then the libraries: {_INSTALL}."
        )
    with contextlib.redirect_stdout(io.StringIO()) as report:  # it prints its failures
        ort.preload_dlls()
    if "Failed to load" in report.getvalue():
        return Problem(f"The libraries of CUDA 13 are missing. Run: {_INSTALL}.")
    try:
        thread_of(index).call(lambda: _convolve(index))
    except CudaError as error:
        if "cuDNN" in (cause := str(error).splitlines()[0]):
            return Problem(f"cuDNN 9 is missing or does not work ({cause}). Run: {_INSTALL}.", is_broken=True)
        return Problem(
            f"ONNX Runtime cannot start on GPU {index} ({cause}). It needs a driver for CUDA 13 and the "
            f"libraries: {_INSTALL}."
        )
    return None


def double_install() -> str | None:
    """Advice if two builds of ONNX Runtime are installed, which overwrite each other's files."""
    from importlib import metadata

    if not all(any(metadata.distributions(name=name)) for name in ("onnxruntime", "onnxruntime-gpu")):
        return None
    return (
        "onnxruntime and onnxruntime-gpu are both installed and overwrite each other. Packages such as "
        f"faster-whisper and piper bring the first. Run: {_REINSTALL}."
    )


def describe_providers() -> str:
    return f"ONNX Runtime {ort.__version__}, built with: {', '.join(ort.get_available_providers())}"


def _has_driver() -> bool:
    try:
        ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError:
        return False
    return True


def _convolve(index: int) -> None:
    """Run one convolution, since cuDNN is not loaded before that."""
    ones = np.ones((1, 1, 3, 3), np.float32)
    graph = Graph([], {}, dict.fromkeys(("x", "out"), TensorType(ones.dtype, ones.shape)), {})
    graph.add("Conv", ["x", ones], "out", pads=[1] * 4)
    options = ort.RunOptions()
    options.add_run_config_entry("gpu_graph_id", "-1")  # no capture
    cuda.open_session(graph.serialise(graph.nodes, ["x"], ["out"]), index).run(None, {"x": ones}, options)
