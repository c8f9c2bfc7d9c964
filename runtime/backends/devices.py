"""Chooses the device and the precision, and loads the network there."""

import functools
import re
import warnings

import numpy as np

from diffbuf.runtime.backends import cuda_setup
from diffbuf.runtime.backends.cpu import CpuNetwork
from diffbuf.runtime.backends.cuda import CudaNetwork
from diffbuf.runtime.backends.cuda_thread import CudaError
from diffbuf.runtime.backends.network import Network
from diffbuf.runtime.config import check_choice
from diffbuf.runtime.model_file import ModelFile

_TOLERANCES = {"fp32": 1e-3, "fp16": 3e-2}


def open_network(
    file: ModelFile, frames_per_step: int, device: str, threads: int, precision: str, prefer_int8: bool
) -> Network:
    """Load the network. ``precision="auto"`` is int8 if that is preferred and faster, and otherwise fp32."""
    check_choice("precision", precision, ("auto", "fp32", "fp16", "int8"))
    if not (match := re.fullmatch(r"auto|cpu|cuda(?::(\d+))?", str(device))):
        raise ValueError(f"device must be 'auto', 'cpu', 'cuda' or 'cuda:N', not {device!r}.")
    index, required = int(match[1] or 0), device.startswith("cuda") or precision == "fp16"
    on_cpu = device == "cpu" or precision == "int8"
    if required and on_cpu:
        raise ValueError(
            f"precision={precision!r} cannot run on {device}: fp16 is for CUDA, int8 for the CPU."
        )
    if not on_cpu and (problem := cuda_setup.cuda_problem(index)):
        if required:
            raise RuntimeError(f"CUDA is not available. {problem.advice} Or use device='cpu'.")
        if problem.is_broken:
            _warn_once(f"CUDA is not available, so the CPU is used. {problem.advice}")
    elif not on_cpu:
        try:
            network = CudaNetwork(file, frames_per_step, index, "fp16" if precision == "fp16" else "fp32")
            _check_agreement(network, CpuNetwork(file, frames_per_step, threads), file, frames_per_step)
            return network
        except CudaError as error:
            if required:
                raise RuntimeError(f"The model does not run on CUDA: {error} Use device='cpu'.") from error
            warnings.warn(f"The model does not run on CUDA, so the CPU is used: {error}", stacklevel=4)
    if precision == "auto":
        precision = "int8" if prefer_int8 and int8_is_faster() else "fp32"
    return CpuNetwork(file, frames_per_step, threads, precision)


def int8_is_faster() -> bool:
    """Whether this is an x86 processor with AVX2. On others the gain has not been measured."""
    extensions = np.show_config(mode="dicts")["SIMD Extensions"]
    return not {"AVX2", "X86_V3"}.isdisjoint([*extensions.get("baseline", ()), *extensions.get("found", ())])


@functools.cache
def _warn_once(message: str) -> None:
    warnings.warn(message, stacklevel=5)


def _check_agreement(network: Network, reference: Network, file: ModelFile, frames_per_step: int) -> None:
    """Check the replays of each of the network's graphs, and the state that passes between them."""
    config, rng = file.config, np.random.default_rng(0)
    long = network.plan(2**20, 2**20)[1] if frames_per_step == config.call_frames else 1
    state, expected_state = network.start(1), reference.start(1)
    for blocks in (1, long, 1):
        x, y = 0.1 * rng.standard_normal(
            (2, 2, blocks * config.call_frames, config.front_end.bins), np.float32
        )
        ((actual, state),) = network.run([x], [y], [state])
        ((expected, expected_state),) = reference.run([x], [y], [expected_state], calls=blocks)
        if not np.linalg.norm(actual - expected) <= _TOLERANCES[network.precision] * np.linalg.norm(expected):
            raise CudaError("Its output differs from the CPU's.")
