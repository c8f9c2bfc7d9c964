"""The files of a training run. Each appears whole or not at all."""

import math
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch

from diffbuf.models import Checkpoint, save_checkpoint
from diffbuf.runtime.atomic import PARTIAL_SUFFIX, atomic_path


@dataclass
class Progress:
    step: int = 0
    seconds: float = 0.0
    best_loss: float = math.inf


class RunFolder:
    """``settings`` are what must not change when the run is resumed."""

    def __init__(self, path: Path, settings: dict[str, str]) -> None:
        self.path, self._settings = path, settings
        self.last, self.best = path / "last.safetensors", path / "best.safetensors"
        self.logs = path / "tensorboard"
        self._state = path / "resume.pt"

    def open(self) -> tuple[Progress, list[dict[str, Any]] | None]:
        """Make the folder, or read the progress and the learner's state of the run that it holds."""
        self.path.mkdir(parents=True, exist_ok=True)
        if not self._state.exists():
            if self.last.exists() or self.best.exists():
                raise FileExistsError(
                    f"{self.path} holds weights but no {self._state.name}. Choose another folder."
                )
            return Progress(), None
        try:
            state = torch.load(self._state, map_location="cpu", weights_only=True)
        except Exception as error:  # unpickling garbage raises almost anything
            raise ValueError(
                f"{self._state} is damaged. To go on, start a run in another folder with --init {self.last}"
            ) from error
        if state["progress"]["step"] == 0:  # nothing was learnt, so the settings may still change
            return Progress(), None
        for name, value in self._settings.items():  # a run of an earlier release has fewer
            if (before := state["settings"].get(name, value)) != value:
                raise ValueError(
                    f"{self.path} holds a run whose {name} is {before}, not {value}. "
                    "Repeat its command to resume it, or choose another folder."
                )
        for leftover in self.path.glob(f".*{PARTIAL_SUFFIX}"):
            leftover.unlink()
        return Progress(**state["progress"]), state["learner"]

    def save(
        self, progress: Progress, learner: list[dict[str, Any]], result: Checkpoint, loss: float
    ) -> None:
        # The state comes first, and notes the best loss only once that file is written. A kill in
        # between is then mended by the save with which every resumed run begins.
        with atomic_path(self._state) as scratch:
            torch.save(
                {"settings": self._settings, "progress": asdict(progress), "learner": learner}, scratch
            )
        save_checkpoint(result, self.last)
        if loss < progress.best_loss:
            save_checkpoint(result, self.best)
            progress.best_loss = loss
