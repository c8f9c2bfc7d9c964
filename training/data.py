"""Where the training and validation examples come from."""

import fnmatch
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

import torch

from diffbuf.files.pairing import find_pairs, find_recordings, paired_folders
from diffbuf.runtime.config import ModelConfig
from diffbuf.training import spectra
from diffbuf.training.mixing import Mixer, crop_pairs, from_db
from diffbuf.training.objectives import Batch
from diffbuf.training.pool import Clip, Shards, cut_clips, hold_out, share_out

CARRIED_FRAMES = 128
USES_OF_A_SHARD = 8
"""About how often a shard's audio is drawn before the next one takes its place."""


class Folder(NamedTuple):
    path: Path
    share: float | None = None
    """Its part of the draws. Folders without one get the rest."""


@dataclass(frozen=True)
class DataSettings:
    """Either ``speech`` and ``noise``, which are mixed, or ``speech`` and its ``noisy`` counterpart."""

    speech: Sequence[Folder]
    """Babble is made of the first folder alone, and validation speakers are held out of it."""
    noise: Sequence[Folder] = ()
    noisy: Path | None = None
    validation: Path | None = None
    """A folder with clean/ and noisy/. Without it, some of ``speech`` is held out."""
    weights: Mapping[str, float] = field(default_factory=dict)
    """Recordings whose name matches a pattern are drawn that many times as often."""
    memory_hours: float = 12.0
    """The most speech, and the most noise, that is held on the device."""

    def __post_init__(self) -> None:
        if bool(self.noise) == bool(self.noisy):
            raise ValueError("Training needs either a folder of noise or one of noisy recordings.")
        if self.noisy and len(self.speech) != 1:
            raise ValueError("Noisy recordings go with exactly one folder of clean ones.")
        if not all(0 < weight < float("inf") for weight in self.weights.values()):
            raise ValueError("Weights must be positive numbers.")


class Source:
    """Compressed spectra, clean and noisy, of ``count`` random examples at a time."""

    def __init__(
        self,
        speech: Sequence[Clip],
        noise: Sequence[Clip],
        config: ModelConfig,
        count: int,
        hours: float,
        device: torch.device,
    ) -> None:
        self._front_end = front = config.front_end
        frames = (
            config.window_frames or math.ceil(CARRIED_FRAMES / config.buffer_frames) * config.buffer_frames
        )
        # A stream's first frame meets a block that is otherwise empty.
        self._crop = count, (frames - 1) * front.hop + front.n_fft, (config.call_frames - 1) * front.hop
        self._speech = Shards(speech, front.sample_rate, hours, device)
        self._noise = Shards(noise, front.sample_rate, hours, device) if noise else None
        self._mixer = Mixer(*self._crop, front.sample_rate, device)
        self._examples_per_shard = USES_OF_A_SHARD * 3600 * hours * front.sample_rate / self._crop[1]

    def draw(self, drawn_before: int = 0, rank: int = 0) -> Batch:
        """The arguments choose the shard, if there are several."""
        turn = int(drawn_before / self._examples_per_shard) + rank
        if self._noise is None:
            examples = crop_pairs(self._speech.pool(turn), *self._crop)
        else:
            examples = self._mixer(self._speech.pool(turn), self._noise.pool(turn))
        front = self._front_end
        clean, noisy = spectra.stft(examples.clean, front), spectra.stft(examples.noisy, front)
        gain = torch.ones_like(examples.speech_level[..., None])
        if front.level == "tracker":
            # Most crops stand in mid-stream, where the tracker remembers louder speech.
            chance, spread = torch.rand(2, len(clean), 1, device=clean.device)
            earlier = examples.speech_level * from_db(22 + 14 * spread) * (chance < 0.6)
            gain = spectra.level_gain(noisy, earlier)
        elif front.level == "peak":
            gain = 1 / examples.noisy.abs().amax(1).clamp_min(1e-4)[:, None, None]
        to_unit_power = 1 / (gain * examples.speech_level[..., None])
        return Batch(
            spectra.compress(gain * clean, front), spectra.compress(gain * noisy, front), to_unit_power
        )


@dataclass(frozen=True)
class Corpus:
    """The clips of a run. Paired clips come with no noise."""

    training: tuple[list[Clip], list[Clip]]
    validation: tuple[list[Clip], list[Clip]]
    description: str

    @classmethod
    def scan(cls, settings: DataSettings) -> "Corpus":
        def singles(folder: Path, power: float) -> list[Clip]:
            recordings = {name: (path,) for name, path in find_recordings(folder).items()}
            return cut_clips(recordings, power, settings.weights)

        def pairs(clean: Path, noisy: Path) -> list[Clip]:
            recordings = {pair.name: (pair.clean, pair.noisy) for pair in find_pairs(clean, noisy)}
            return cut_clips(recordings, 1, settings.weights)

        # Powers below 1 keep a few long recordings from crowding out the many short ones.
        folders = [
            pairs(folder.path, settings.noisy) if settings.noisy else singles(folder.path, 0.65)
            for folder in settings.speech
        ]
        noise = share_out([(singles(folder.path, 0.9), folder.share) for folder in settings.noise])
        names = [clip.name for clips in (*folders, noise) for clip in clips]
        for pattern in settings.weights:
            if not fnmatch.filter(names, pattern):
                raise ValueError(f"No recording's name matches {pattern!r}. Names look like {names[0]!r}.")
        if settings.validation:
            held, held_noise, what = pairs(*paired_folders(settings.validation)), [], str(settings.validation)
        else:
            (folders[0], held, what), held_noise = hold_out(folders[0]), noise
        folders[1:] = [[replace(clip, babbles=False) for clip in clips] for clips in folders[1:]]
        speech = share_out([(clips, f.share) for clips, f in zip(folders, settings.speech, strict=True)])
        amount = f"{_minutes(speech)} of " + (f"speech and {_minutes(noise)} of noise" if noise else "pairs")
        return cls((speech, noise), (held, held_noise), f"{amount}; validating on {what} ({_minutes(held)})")


def _minutes(clips: Sequence[Clip]) -> str:
    return f"{sum(clip.seconds for clip in clips) / 60:.1f} min"
