"""Distillation: a trained model's estimate takes the place of the clean speech.

Nobody can predict the part of the speech that the noise hides, so the clean signal is a noisy target. A
teacher's estimate lacks that part, and a student comes close to it in far fewer steps.
"""

import torch
from torch.nn.functional import pad

from diffbuf.models import Checkpoint
from diffbuf.runtime.config import ModelConfig
from diffbuf.training.objectives import Batch, Objective


class Teacher(Objective):
    """Maps a batch to one whose clean spectra are this model's estimates."""

    def __init__(self, model: Checkpoint, student: ModelConfig) -> None:
        config = model.config
        if not (config.carried and student.carried and config.front_end == student.front_end):
            raise ValueError("A teacher and its student must be carried models with the same front end.")
        super().__init__(model.network, config, config.schedule(config.buffer_frames)[None])

    @torch.no_grad()
    def forward(self, batch: Batch) -> Batch:
        """The mean of two one-call estimates, half a block apart, so that each frame has some look-ahead."""
        frames, size = batch.noisy.shape[2], self.config.buffer_frames
        estimates = []
        for delay in (0, size // 2):
            noisy = pad(batch.noisy, (0, 0, delay, -(frames + delay) % size))
            estimates.append(self.predict(noisy, noisy, self.times)[:, :, delay : delay + frames])
        return batch._replace(clean=torch.stack(estimates).mean(0))
