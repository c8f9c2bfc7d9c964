"""The same weights and the same pipeline, with PyTorch in place of ONNX Runtime."""

import copy

import torch

from diffbuf.models import State, load_checkpoint


class TorchNetwork:
    """Replaces an enhancer's network. ``mode`` is eager, compiled, or graph (compiled, in a CUDA graph)."""

    precision = "fp32"

    def __init__(self, enhancer, mode):
        self.device, self._mode = enhancer.device, mode
        self._network = load_checkpoint(enhancer.model_name).network.to(self.device)
        for block in self._network.modules():
            if hasattr(block, "merges_upsampling"):  # merging kernels at every call pays only in training
                block.merges_upsampling = False
        times = enhancer.config.network_times(enhancer.frames_per_step)
        self._t = torch.tensor(times, dtype=torch.float32, device=self.device)[None]
        self._empty = None
        if enhancer.config.carried:
            silence = torch.zeros(1, 2, len(times), enhancer.config.front_end.bins, device=self.device)
            with torch.no_grad():
                self._network(silence, silence, self._t, first := State())
            self._empty = [torch.zeros(tensor.shape, device=self.device) for tensor in first.saved]
        self._call = self._eager
        if mode != "eager":
            self._call = torch.compile(self._packed, mode="reduce-overhead" if mode == "graph" else None)

    def _eager(self, x, y, past):
        if self._empty is None:
            return self._network(x, y, self._t), None
        return self._network(x, y, self._t, state := State(past or self._empty)), state.saved

    def _packed(self, x, y, past):
        """With the state in one tensor, a CUDA graph needs one copy in and one out."""
        if self._empty is None:
            return self._eager(x, y, None)
        parts = past.split([tensor.numel() for tensor in self._empty])
        out, saved = self._eager(
            x, y, [part.view_as(like) for part, like in zip(parts, self._empty, strict=True)]
        )
        return out, torch.cat([tensor.flatten() for tensor in saved])

    def plan(self, waiting, done):
        return 1, 1

    def start(self, channels):
        packed = self._empty and self._mode != "eager"
        return torch.cat([tensor.flatten() for tensor in self._empty]) if packed else None

    @torch.no_grad()
    def run(self, x, y, states, calls):
        out, state = self._call(
            *(torch.from_numpy(rows[0][None]).to(self.device) for rows in (x, y)), states[0]
        )
        # A CUDA graph's next replay overwrites its outputs.
        return [(out[0].cpu().numpy(), state.clone() if self._mode == "graph" and self._empty else state)]


def on_pytorch(enhancer, mode="eager"):
    torch.set_num_threads(enhancer.threads)
    twin = copy.copy(enhancer)
    twin._network = TorchNetwork(enhancer, mode)
    return twin
