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
    # A carried model is run as for a recording: cut into stages, with two calls under way at once.
    step = config.call_frames if config.carried else 1
    network = CpuNetwork(model, step, threads=2 if config.carried else cores())
    t = torch.tensor(config.network_times(step), dtype=torch.float32)[None]
    expected_state, state, errors = State(), network.start(1), []
    for calls, blocks in ((1, 1), (3, 1), (2, 3), (1, 1)) if config.carried else ((1, 1),):
        shape = (2, 1, 2, calls * blocks * config.call_frames, config.front_end.bins)
        x, y = 0.1 * rng.standard_normal(shape, np.float32)
        carried = [expected_state := State(expected_state.saved)] if config.carried else []
        with torch.no_grad():
            expected = checkpoint.network(torch.from_numpy(x), torch.from_numpy(y), t, *carried).numpy()
        ((actual, state),) = network.run(list(x), list(y), [state], calls)
        errors.append(np.linalg.norm(actual - expected) / (np.linalg.norm(expected) + 1e-30))
    return float(np.max(errors))
