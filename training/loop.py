"""The training loop, in one process or in each of torchrun's."""

import math
import signal
import statistics
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path

import torch
from accelerate import Accelerator
from accelerate.utils import broadcast_object_list
from torch.utils.tensorboard import SummaryWriter
from tqdm import tqdm

from diffbuf.training.data import Corpus, DataSettings, Source
from diffbuf.training.learner import Learner
from diffbuf.training.presets import Plan
from diffbuf.training.run_folder import Progress, RunFolder

STEPS_PER_ROUND = {"cuda": 8, "cpu": 1}
"""Steps whose examples are mixed at once, and after which the host first waits for the GPU."""
CPU_MICRO_BATCH = 4
VALIDATION_BATCHES = 8
MOST_DROPPED_IN_A_ROW = 16


@dataclass(frozen=True)
class Machine:
    """How a run is carried out. These may change when it is resumed."""

    device: str = "auto"
    micro_batch: int | None = None
    """Examples per pass through the network. Default: a process's whole batch on CUDA, 4 on the CPU."""
    compile: bool | None = None
    """Default: on CUDA only."""
    checkpoint_seconds: float = 120.0


class Run:
    """A new run, or the one that ``folder`` already holds."""

    def __init__(self, plan: Plan, data: DataSettings, folder: Path, machine: Machine) -> None:
        if machine.device == "cuda" and not torch.cuda.is_available():
            raise RuntimeError("PyTorch finds no CUDA device. Install its CUDA build, or pass --device cpu.")
        self._accelerator = Accelerator(cpu=machine.device == "cpu" or not torch.cuda.is_available())
        self._recipe, self._checkpoint_seconds = plan.recipe, machine.checkpoint_seconds
        device, processes = self._accelerator.device, self._accelerator.num_processes
        self.is_main = self._accelerator.is_main_process
        self._batch, rest = divmod(plan.recipe.batch_size, processes)
        if rest:
            raise ValueError(
                f"{processes} processes cannot share a batch of {plan.recipe.batch_size} evenly."
            )
        cuda = device.type == "cuda"
        if cuda:
            torch.backends.cudnn.benchmark = True
            torch.set_float32_matmul_precision("high")
        self._round_steps = STEPS_PER_ROUND[device.type]
        self._micro_batch = min(
            self._batch, machine.micro_batch or (self._batch if cuda else CPU_MICRO_BATCH)
        )

        corpus = Corpus.scan(data)
        fixed = {"start": plan.origin, "data": corpus.description, "weights": data.weights}
        fixed["shares"] = str([folder.share for folder in (*data.speech, *data.noise)])
        fixed |= {key: value for key, value in asdict(plan.recipe).items() if key not in ("steps", "minutes")}
        self.folder = RunFolder(folder, {key: str(value) for key, value in fixed.items()})
        self.progress: Progress
        # Only the main process reads it: other machines need not see the folder.
        self.progress, state = broadcast_object_list([self.folder.open() if self.is_main else None])[0]
        compiled = cuda if machine.compile is None else machine.compile
        self._learner = Learner(plan.start, plan.recipe, self._accelerator, compiled)
        self._say(f"Training {plan.origin} on {processes} × {device.type}, with {corpus.description}.")
        if state:
            self._learner.load_state_dict(state)
            self._say(f"Resuming at step {self.progress.step}.")

        config, hours = plan.start.config, data.memory_hours
        if self.is_main:
            held_out = Source(*corpus.validation, config, self._micro_batch, hours, device)
            torch.manual_seed(0)
            self._validation = [held_out.draw() for _ in range(VALIDATION_BATCHES)]
            del held_out
        self._source = Source(*corpus.training, config, self._batch * self._round_steps, hours, device)

    def train(self) -> None:
        """Spend the budget.

        Ctrl-C and SIGTERM save a checkpoint and then raise KeyboardInterrupt. If the loss stops
        being finite, RuntimeError is raised and the last good checkpoint stays.
        """
        progress = self.progress
        with ExitStack() as stack:
            stack.callback(self._accelerator.end_training)
            interrupted = stack.enter_context(_noting_signals())
            self._bar = stack.enter_context(self._progress_bar())
            if self.is_main:  # purge_step hides what a killed run logged after its last checkpoint
                self._log = stack.enter_context(SummaryWriter(self.folder.logs, purge_step=progress.step + 1))
            self._checkpoint()
            first_step, saved_at, dropped, stop = progress.step, progress.seconds, 0, False
            while not stop and self._spent() < 1:
                began = time.monotonic()
                losses = self._round()
                # The round's only wait for the device. It also makes all processes agree on the
                # time, and with it on the learning rate and the end.
                losses = self._accelerator.reduce(losses, "mean").tolist()
                news = torch.tensor([time.monotonic() - began, interrupted.is_set()])
                seconds, stop = self._accelerator.reduce(news.to(self._accelerator.device), "mean").tolist()
                if progress.step - first_step > len(losses):  # the first round reads audio and compiles
                    progress.seconds += seconds
                for loss in losses:
                    dropped = 0 if math.isfinite(loss) else dropped + 1
                if dropped >= MOST_DROPPED_IN_A_ROW:
                    raise self._diverged()
                self._report(losses, seconds)
                if stop or self._spent() >= 1 or progress.seconds - saved_at >= self._checkpoint_seconds:
                    self._checkpoint()
                    saved_at = progress.seconds
        if stop:
            self._say(f"Saved at step {progress.step}. Repeat the command to go on.")
            raise KeyboardInterrupt

    def _round(self) -> torch.Tensor:
        progress, recipe, rank = self.progress, self._recipe, self._accelerator.process_index
        # Seeding by the step makes a resumed run draw what the unbroken one would have drawn.
        torch.manual_seed(hash((recipe.seed, rank, progress.step)))
        examples = self._source.draw(progress.step * self._batch, rank)
        losses = []
        for batch in examples.split(self._batch):
            if self._spent() < 1:
                rate = recipe.rate(progress.step, progress.seconds)
                losses.append(self._learner.step(batch, rate, progress.step, self._micro_batch))
                progress.step += 1
        return torch.stack(losses)

    def _report(self, losses: list[float], seconds: float) -> None:
        if not self.is_main:
            return
        step, finite = self.progress.step, list(filter(math.isfinite, losses))
        if len(finite) < len(losses):
            self._say(
                f"Step {step}: dropped {len(losses) - len(finite)} batch(es) whose loss was not finite."
            )
        if finite:
            speed, loss = len(losses) / seconds, statistics.fmean(finite)
            self._log.add_scalar("loss/training", loss, step)
            self._log.add_scalar("learning_rate", self._recipe.rate(step - 1, self.progress.seconds), step)
            self._log.add_scalar("steps_per_second", speed, step)
            self._bar.set_postfix_str(f"step {step}, {speed:.2g}/s, loss {loss:.4g}", refresh=False)
        self._bar.update(min(1, self._spent()) - self._bar.n)

    def _checkpoint(self) -> None:
        if not self.is_main:
            return
        loss = self._learner.validate(self._validation)
        if not (math.isfinite(loss) and self._learner.is_finite()):
            raise self._diverged()
        self.folder.save(self.progress, self._learner.state_dict(), self._learner.result, loss)
        self._log.add_scalar("loss/validation", loss, self.progress.step)
        self._log.flush()
        self._say(f"Step {self.progress.step}: validation loss {loss:.4g}")

    def _diverged(self) -> RuntimeError:
        return RuntimeError(
            f"The loss is no longer finite at step {self.progress.step}. The last good weights stay in "
            f"{self.folder.last}: go on from them with --init and a lower --learning-rate."
        )

    def _spent(self) -> float:
        return self._recipe.spent(self.progress.step, self.progress.seconds)

    def _progress_bar(self) -> tqdm:
        layout = "{percentage:3.0f}%|{bar}| {remaining} left{postfix}"
        hidden = None if self.is_main else True  # None hides it where there is no terminal
        return tqdm(total=1, initial=min(1, self._spent()), bar_format=layout, leave=False, disable=hidden)

    def _say(self, line: str) -> None:
        if self.is_main:
            tqdm.write(line, sys.stderr)


@contextmanager
def _noting_signals() -> Iterator[threading.Event]:
    """Note the first Ctrl-C or SIGTERM, so that the step can finish. A second Ctrl-C acts at once."""
    noted = threading.Event()

    def note(number: int, frame: object) -> None:
        noted.set()
        signal.signal(signal.SIGINT, signal.default_int_handler)

    before = {number: signal.signal(number, note) for number in (signal.SIGINT, signal.SIGTERM)}
    try:
        yield noted
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
