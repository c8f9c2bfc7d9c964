"""One network with its loss, optimisers and average: what a training step changes."""

import copy
from collections.abc import Sequence
from typing import Any

import torch
from accelerate import Accelerator
from torch import Tensor, nn

from diffbuf.models import Checkpoint, load_checkpoint
from diffbuf.training.muon import Muon
from diffbuf.training.objectives import Batch, objective_for
from diffbuf.training.presets import Recipe
from diffbuf.training.teacher import Teacher

LARGEST_GRADIENT = 5.0


class Learner:
    def __init__(self, start: Checkpoint, recipe: Recipe, accelerator: Accelerator, compiled: bool) -> None:
        self._recipe, device = recipe, accelerator.device
        self._network = start.network.to(device)
        self._parameters = [p for p in self._network.parameters() if p.requires_grad]
        self._optimisers = self._make_optimisers()
        # Gradients are made once and added to. Those of a replayed CUDA graph would be overwritten.
        for parameter in self._parameters:
            parameter.grad = torch.zeros_like(parameter)
        objective = objective_for(self._network, start.config, recipe.random_times, recipe.one_call_share).to(
            device
        )
        self._loss = accelerator.prepare_model(objective)
        if compiled:  # with CUDA graphs: the network is bound by kernel launches
            self._loss = torch.compile(self._loss, mode="reduce-overhead", dynamic=False)
        self._targets: nn.Module = nn.Identity()
        if recipe.teacher:
            self._targets = Teacher(load_checkpoint(recipe.teacher), start.config).to(device)
        averaged = copy.deepcopy(self._network) if recipe.ema_decay else self._network
        self.result = Checkpoint(averaged, start.config)
        """The weights to use: the moving average if there is one."""
        self._validation_loss = objective_for(averaged, start.config, False, recipe.one_call_share).to(device)

    def _make_optimisers(self) -> list[torch.optim.Optimizer]:
        if not self._recipe.muon:
            return [torch.optim.Adam(self._parameters, fused=True)]
        hidden = [
            layer
            for name, layer in self._network.named_modules()
            if isinstance(layer, nn.Conv2d | nn.ConvTranspose2d) and not name.startswith(("in_", "out_"))
        ]
        rest = [p for p in self._parameters if all(p is not layer.weight for layer in hidden)]
        return [Muon(hidden, 0.05), torch.optim.AdamW(rest, betas=(0.9, 0.98), weight_decay=0.01, fused=True)]

    def step(self, batch: Batch, rate: float, steps_done: int, micro_batch: int) -> Tensor:
        """Learn from one batch, without waiting for the device. The loss is NaN if it had to be dropped."""
        total = batch.clean.new_zeros(())
        for part in batch.split(micro_batch):
            torch.compiler.cudagraph_mark_step_begin()
            loss = self._loss(self._targets(part)) * (len(part.clean) / len(batch.clean))
            loss.backward()
            total += loss.detach()
        norm = nn.utils.clip_grad_norm_(self._parameters, LARGEST_GRADIENT)
        # Clipping by a norm that is not finite leaves only zeros and NaN, so this drops the batch.
        for parameter in self._parameters:
            assert parameter.grad is not None
            parameter.grad.nan_to_num_(0.0)
        for optimiser in self._optimisers:
            for group in optimiser.param_groups:
                group["lr"] = rate
            optimiser.step()
            optimiser.zero_grad(set_to_none=False)
        if self._recipe.ema_decay:
            # A short memory at first, so that the average forgets the starting weights.
            decay = min(self._recipe.ema_decay, (2 + steps_done) / (11 + steps_done))
            averaged, current = (
                [p.data for p in n.parameters()] for n in (self.result.network, self._network)
            )
            torch._foreach_lerp_(averaged, current, 1 - decay)
        return torch.where(norm.isfinite() & total.isfinite(), total, torch.nan)

    @torch.no_grad()
    def validate(self, batches: Sequence[Batch]) -> float:
        """The result's mean loss, with the same random draws every time."""
        torch.manual_seed(0)
        return float(torch.stack([self._validation_loss(batch) for batch in batches]).mean())

    def is_finite(self) -> bool:
        return all(p.isfinite().all() for p in (*self._parameters, *self.result.network.parameters()))

    def state_dict(self) -> list[dict[str, Any]]:
        return [part.state_dict() for part in self._parts()]

    def load_state_dict(self, states: list[dict[str, Any]]) -> None:
        for part, state in zip(self._parts(), states, strict=True):
            part.load_state_dict(state)

    def _parts(self) -> list[nn.Module | torch.optim.Optimizer]:
        return [self._network, self.result.network, *self._optimisers]
