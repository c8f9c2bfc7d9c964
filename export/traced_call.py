"""What the rewritten layers share while they are traced: packed state, and tables that depend on it.

The graph keeps its batch axis free when the rest is pinned, and a shape query on such a tensor would
be computed on every call (on the CPU, under CUDA). So nothing here asks for a tensor's shape.
"""

import torch
from torch import Tensor

from diffbuf.export.operators import reshape
from diffbuf.models import BCSettings
from diffbuf.models.layers import Call, State, sizes


class StateLayout:
    """Packs the layers' state into few tensors: those that differ only in channels become one."""

    def __init__(self, saved: list[Tensor]) -> None:
        self._channels = [sizes(tensor)[0] for tensor in saved]
        self._packs: dict[str, list[int]] = {}
        for index, tensor in enumerate(saved):
            name = "sums" if tensor.ndim == 3 else "past_{}x{}".format(*sizes(tensor)[1:])
            self._packs.setdefault(name, []).append(index)
        self.names = list(self._packs)

    def pack(self, saved: list[Tensor]) -> list[Tensor]:
        return [torch.cat([saved[index] for index in pack], 1) for pack in self._packs.values()]

    def unpack(self, packed: tuple[Tensor, ...]) -> State:
        parts: dict[int, Tensor] = {}
        for tensor, pack in zip(packed, self._packs.values(), strict=False):
            parts.update(zip(pack, tensor.split([self._channels[index] for index in pack], 1), strict=True))
        return State([parts[index] for index in sorted(parts)])


class TracedCall(Call):
    """A call whose number of blocks is traced. It is 1 in the example that the tracer runs.

    Attributes:
        age: Each row's number of blocks before this call, up to ``max_age``, as (batch,) indices.
        max_age: The age from which no convolution sees the time before the stream.
        seen: The faded number of blocks before this call, (batch, 1, 1). None when no state comes in.
    """

    def __init__(
        self, y: Tensor, blocks: int, embedding: Tensor | None, state: State | None, settings: BCSettings
    ) -> None:
        super().__init__(blocks, embedding, state)
        self._decay, self.max_age = settings.decay, 2 * max(settings.frame_spacings or (1,))
        self._averagers: dict[tuple[int, ...], Tensor] = {}
        self.seen = state.recall() if state else None
        age = None
        if state:
            count, zero = blocks * torch.ones(()), torch.zeros(1, 1, 1)
            added = (self._decay ** (1 + torch.arange(blocks).float())).sum()
            state.saved.append((zero if self.seen is None else self.seen) * self._decay**count + added)
            age = state.recall()
            state.saved.append(((zero if age is None else age) + count).clamp(max=self.max_age))
        self.age = reshape(y[:, :1, :1, :1].clamp(0, 0) if age is None else age, -1).long()
        self._first = self.age.float().clamp(0, 0).long()

    def for_each_row(self, values: Tensor) -> Tensor:
        """``values`` once for each row of the batch, flattened."""
        return reshape(values.reshape(1, -1).index_select(0, self._first), -1)

    def averager(self, frames: int, members: int, bins: int) -> Tensor:
        """The matrix that takes a norm's sums to its running means, (batch or 1, inputs, outputs).

        The inputs are a group's sums over the bins for each member and frame, then its carried sum. The
        outputs are the running mean, once for each member and frame, then the sum to carry on.
        """
        if (key := (frames, members, bins)) not in self._averagers:
            position = torch.arange(self.blocks * frames)
            block = torch.div(position, frames, rounding_mode="floor").float()
            # The weight of frame i in the sums of frame j, and the weight of the carried sum there.
            within = self._decay ** (block - block[:, None]).relu() * (position[:, None] <= position).float()
            carried = self._decay ** block[None]
            table, counts = within.repeat(members, 1) / (members * bins), within.sum(0)[None]
            if self.seen is not None:
                table = torch.cat([table, carried * self._decay])
            table = torch.cat([table.repeat(1, members), table[:, -1:]], 1)
            counts = torch.cat([counts.repeat(1, members), torch.ones(1, 1)], 1)[None]
            if self.seen is not None:
                counts = counts + self.seen * torch.cat(
                    [frames * carried.repeat(1, members), torch.zeros(1, 1)], 1
                )
            self._averagers[key] = table / counts
        return self._averagers[key]
