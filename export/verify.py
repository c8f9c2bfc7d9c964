"""Compares a model file, loaded as the runtime loads it, with the plain PyTorch network."""

import numpy as np
import torch

from diffbuf.models import Checkpoint, State
from diffbuf.runtime.backends.cpu import CpuNetwork, cores
from diffbuf.runtime.model_file import ModelFile

TOLERANCE = 1e-4


def relative_error(checkpoint: Checkpoint, model: ModelFile) -> float:
    """The largest relative L2 error over a few calls on random input that the trace never saw."""
    config, rng = checkpoint.config, np.random.default_rng()
    network = CpuNetwork(model, frames_per_step=1, threads=cores())
    t = torch.tensor(config.network_times(), dtype=torch.float32)[None]
    # Two streams at once. State needs three calls to fill, and the last has several blocks.
    state, packed, errors = State(), [None, None], []
    for blocks in (1, 1, 1, 2) if config.carried else (1,):
        shape = (2, 2, 2, blocks * config.call_frames, config.front_end.bins)
        x, y = 0.1 * rng.standard_normal(shape, np.float32)
        carried = [state := State(state.saved)] if config.carried else []
        with torch.no_grad():
            expected = checkpoint.network(torch.from_numpy(x), torch.from_numpy(y), t, *carried).numpy()
        actual, packed = network.run(x, y, packed)
        errors.append(np.linalg.norm(actual - expected) / (np.linalg.norm(expected) + 1e-30))
    return float(np.max(errors))
