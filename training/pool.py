"""Training audio: cut into clips, split by speaker, and held on the device a shard at a time."""

import fnmatch
import math
import random
import re
from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from diffbuf.files.pairing import duration, fit_length, read_mono

CLIP_SECONDS = 60
HELD_OUT_SHARE, MOST_HELD_OUT = 0.03, 0.34


@dataclass(frozen=True)
class Clip:
    """A stretch of one recording, or of a clean and a noisy one."""

    name: str
    paths: tuple[Path, ...]
    start_s: float
    seconds: float
    weight: float
    babbles: bool = True
    """Whether the clip may be a voice in babble, which is noise."""

    @property
    def speaker(self) -> str:
        """The first folder (``p001/07``) or else the name's first part (``p232_001``, ``19-198-0001``)."""
        if "/" in self.name:
            return self.name.partition("/")[0]
        return re.split(r"-|(?<!_)_(?!_)", self.name)[0]


def cut_clips(
    recordings: Mapping[str, tuple[Path, ...]], power: float, weights: Mapping[str, float]
) -> list[Clip]:
    """Clips that are drawn by their recording's length to the ``power``, times each matching weight."""
    clips = []
    for name, paths in recordings.items():
        seconds = duration(paths[0])
        count = math.ceil(seconds / CLIP_SECONDS)
        factor = math.prod(value for pattern, value in weights.items() if fnmatch.fnmatch(name, pattern))
        weight = factor * seconds**power / count
        clips += [Clip(name, paths, i * seconds / count, seconds / count, weight) for i in range(count)]
    return clips


def share_out(folders: Sequence[tuple[Sequence[Clip], float | None]]) -> list[Clip]:
    """The clips of several folders, weighted so that each folder gets its share of the draws.

    Folders without a share get the rest, as if they were one.
    """
    groups = [(clips, share) for clips, share in folders if share is not None]
    rest = [clip for clips, share in folders if share is None for clip in clips]
    if rest:
        groups.insert(0, (rest, 1 - sum(share for _, share in groups)))
    if not all(0 < share < math.inf for _, share in groups):
        raise ValueError("Shares must be positive, and leave some of 1 to the folders that have none.")
    weighted = []
    for clips, share in groups:
        total = sum(clip.weight for clip in clips)
        weighted += [replace(clip, weight=clip.weight * share / total) for clip in clips]
    return weighted


def hold_out(clips: Sequence[Clip]) -> tuple[list[Clip], list[Clip], str]:
    """Training clips, validation clips, and what was held out: whole speakers where there are enough."""
    total = sum(clip.seconds for clip in clips)
    units: dict[str, Callable[[Clip], Hashable]] = {
        "speakers": lambda clip: clip.speaker,
        "files": lambda clip: clip.name,
        "clips": lambda clip: clip,
    }
    for unit, key in units.items():
        seconds: dict[Hashable, float] = defaultdict(float)
        for clip in clips:
            seconds[key(clip)] += clip.seconds
        held, share = set(), 0.0
        for group in random.Random(0).sample(list(seconds), len(seconds)):
            if share < HELD_OUT_SHARE and share + seconds[group] / total <= MOST_HELD_OUT:
                held.add(group)
                share += seconds[group] / total
        if held:
            rest, chosen = ([c for c in clips if (key(c) in held) == side] for side in (False, True))
            return rest, chosen, f"{len(held)} of {len(seconds)} {unit}"
    raise ValueError("There is too little speech to hold some out. Add recordings, or pass --validation.")


class Pool:
    """Clips end to end in one tensor, each scaled to unit power, so that drawing needs no host."""

    def __init__(self, clips: Sequence[Clip], sample_rate: int) -> None:
        def read(clip: Clip) -> tuple[Tensor, float]:
            tracks = [read_mono(path, sample_rate, clip.start_s, clip.seconds) for path in clip.paths]
            audio = np.stack([fit_length(track, max(1, len(tracks[0]))) for track in tracks])
            # The floor keeps the noisy side of a silent clip within half precision.
            level = max(float(np.sqrt(np.mean(audio[0] ** 2))), 1e-3 * float(np.abs(audio).max()), 1e-6)
            return torch.from_numpy(audio / level).half(), level

        with ThreadPoolExecutor(8) as readers:
            parts, levels = zip(*readers.map(read, clips), strict=True)
        self.samples = torch.cat(parts, 1)
        self.lengths = torch.tensor([part.shape[1] for part in parts])
        self.starts = self.lengths.cumsum(0) - self.lengths
        self.levels = torch.tensor(levels)
        weights = [(clip.weight, clip.weight * clip.babbles) for clip in clips]
        self.cumulative_weights = torch.tensor(weights, dtype=torch.float64).T.contiguous().cumsum(1)

    def to(self, device: torch.device) -> "Pool":
        vars(self).update({name: tensor.to(device) for name, tensor in vars(self).items()})
        return self

    def choose(self, count: int, babble: bool = False) -> Tensor:
        """The indices of ``count`` random clips."""
        edges = self.cumulative_weights[int(babble)]
        return torch.searchsorted(
            edges, edges[-1] * torch.rand(count, dtype=edges.dtype, device=edges.device)
        )

    def read(self, clips: Tensor, positions: Tensor) -> Tensor:
        """(tracks, count, n) samples at (count, n) positions in the clips, with silence outside them."""
        inside = (positions >= 0) & (positions < self.lengths[clips, None])
        return self.samples[:, self.starts[clips, None] + positions * inside].float() * inside


class Shards:
    """The clips as pools of at most about ``hours``. The next pool is read while one is in use."""

    def __init__(self, clips: Sequence[Clip], sample_rate: int, hours: float, device: torch.device) -> None:
        self.count = min(len(clips), math.ceil(sum(clip.seconds for clip in clips) / (3600 * hours)))
        self._clips, self._sample_rate, self._device = clips, sample_rate, device
        self._current: tuple[int, Pool] | None = None
        self._next: dict[int, Future[Pool]] = {}
        self._reader = ThreadPoolExecutor(1)

    def pool(self, turn: int) -> Pool:
        """The pool of that turn. Any ``count`` turns from a multiple of ``count`` on cover every clip."""
        turn = turn if self.count > 1 else 0
        if self._current is None or self._current[0] != turn:
            self._current = None  # frees the device's memory first
            pool = self._next.pop(turn).result() if turn in self._next else self._read(turn)
            self._current = turn, pool.to(self._device)
            if self.count > 1:
                self._next = {turn + 1: self._reader.submit(self._read, turn + 1)}
        return self._current[1]

    def _read(self, turn: int) -> Pool:
        epoch, index = divmod(turn, self.count)
        shuffled = random.Random(epoch).sample(self._clips, len(self._clips))
        return Pool(shuffled[index :: self.count], self._sample_rate)
