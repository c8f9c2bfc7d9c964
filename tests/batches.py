"""Random batches, and the widths of a network that is quick on them, for the tests of training."""

import torch

from diffbuf.training.objectives import Batch

NARROW = (4, 4, 4, 4, 4)


def examples(count, frames, bins=256):
    clean, noise = 0.1 * torch.randn(2, count, 2, frames, bins)
    return Batch(clean, clean + noise, torch.ones(count, 1, 1))
