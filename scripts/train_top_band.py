"""Trains the small network that sets the gains above the models' band.

    python scripts/train_top_band.py fullband/speech fullband/noise runtime/dsp/top_band.npz

Mixtures at 48 kHz are streamed through the bundled models once, and what the runtime would show the
network is kept. So training and running share the code of the features.
"""

import functools
from pathlib import Path
from unittest import mock

import click
import numpy as np
import torch
from scipy.signal import resample_poly
from torch import Tensor, nn
from tqdm import trange

from diffbuf.files.pairing import find_recordings, read_mono
from diffbuf.runtime import Enhancer
from diffbuf.runtime.dsp import top_band, top_gains
from diffbuf.runtime.dsp.resample import rate_ratio, resampler
from diffbuf.runtime.dsp.stft import Analysis, power_of
from diffbuf.runtime.dsp.tape import Tape

RATE, SAMPLES = 48000, 3 * 48000
WIDTH = 96
BATCH_SIZE = 16
HZ = np.fft.rfftfreq(SAMPLES, 1 / RATE)
SECONDS = np.arange(SAMPLES) / RATE

random = np.random.default_rng(0)


def chance(probability: float) -> bool:
    return bool(random.random() < probability)


def from_db(decibels: float) -> float:
    return float(10 ** (decibels / 20))


def shaped(audio: np.ndarray, response: np.ndarray) -> np.ndarray:
    return np.fft.irfft(np.fft.rfft(audio) * response)


def coloured(audio: np.ndarray, spread_db: float) -> np.ndarray:
    """At unit power, through a random equaliser."""
    curve = np.interp((HZ / HZ[-1]) ** 0.6, np.linspace(0, 1, 9), random.normal(0, spread_db, 9))
    audio = shaped(audio, 10 ** (curve / 20))
    return audio / (audio.std() + 1e-9)


def low_pass(edge_hz: float) -> np.ndarray:
    return 0.5 - 0.5 * np.tanh((HZ - edge_hz) / random.uniform(30, 200))


def excerpt(recordings: list[np.ndarray], speeds: tuple[int, int]) -> np.ndarray:
    """A random stretch, played at ``speeds`` fortieths of its own speed."""
    weights = np.array([len(audio) for audio in recordings]) ** 0.7
    audio, speed = (
        recordings[random.choice(len(weights), p=weights / weights.sum())],
        random.integers(*speeds),
    )
    positions = random.integers(len(audio)) + np.arange(SAMPLES * speed // 40 + 1)
    return np.asarray(resample_poly(audio.take(positions, mode="wrap"), 40, speed)[:SAMPLES])


def mixture(speech: list[np.ndarray], noise: list[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    """A clean and a noisy signal."""
    clean = coloured(excerpt(speech, (36, 53)), 4) * (random.uniform(0, 0.8) * chance(0.5) < SECONDS)
    if chance(0.15):
        clean = shaped(clean, low_pass(random.choice([7800, 7800, 11000, 12000])))
    hiss = [coloured(random.standard_normal(SAMPLES), random.uniform(0, 9)) for _ in range(2)]
    added = coloured(excerpt(noise, (30, 56)), 7) if chance(0.75) else hiss[0]
    added = added + chance(0.3) * coloured(excerpt(noise, (30, 56)), 7) * from_db(random.uniform(-20, 0))
    added = added + chance(0.4) * hiss[1] * from_db(random.uniform(-50, -10))
    added = added * from_db(-random.uniform(25, 70) if chance(0.2) else -random.uniform(-2, 25))
    for _ in range(chance(0.15) * random.integers(1, 4)):  # whines
        added = added + np.sin(2 * np.pi * random.uniform(7000, 20000) * SECONDS) * from_db(
            random.uniform(-50, -5)
        )
    band = low_pass(random.choice([10500, 11500, 15500, 20000])) if chance(0.15) else np.ones(len(HZ))
    return 0.04 * shaped(clean, band), 0.04 * shaped(clean + added, band)


class Recorder:
    """Stands in for ``TopGains``, and keeps what it is shown."""

    def __init__(self, calls: list[tuple[np.ndarray, ...]], hz: np.ndarray) -> None:
        self._calls, self._features = calls, top_gains.TopFeatures(hz)
        Recorder.bands = self._features.bands

    def __call__(self, spectra: np.ndarray, scales: np.ndarray, guide: np.ndarray) -> np.ndarray:
        self._calls.append((spectra, *self._features(power_of(spectra) * scales, guide)))
        return np.ones(spectra.shape, np.float32)


def example(enhancer: Enhancer, clean: np.ndarray, noisy: np.ndarray) -> list[Tensor]:
    """The network's three inputs, and for each bin the noisy and clean magnitudes and the best real gain."""
    calls: list[tuple[np.ndarray, ...]] = []
    with mock.patch.object(top_band, "TopGains", functools.partial(Recorder, calls)):
        enhancer.enhance(noisy, RATE)
    ratio = rate_ratio(RATE, 16000)
    signal = np.pad(clean, (0, 500)).astype(np.float32)[None]
    for stage in (resampler(1 / ratio), resampler(ratio, top_band.CROSSOVER)):
        (tape := Tape((1, stage.half_width))).append(signal)
        signal = stage.read(tape, 0, stage.available(tape.end))
    lost = clean.astype(np.float32)[None] - signal[:, :SAMPLES]
    _, (wanted,) = Analysis(top_band.top_front_end(enhancer.config.front_end, ratio), 1).push(lost)
    heard, *inputs = (np.concatenate(parts, 1)[0, : len(wanted)] for parts in zip(*calls, strict=True))
    wanted = wanted[:, -heard.shape[1] :]
    along = (wanted * heard.conj()).real / (np.abs(heard) + 1e-20)
    across = np.sqrt(np.maximum(power_of(wanted) - along**2, 0))
    return [torch.from_numpy(part).bfloat16() for part in (*inputs, np.abs(heard), along, across)]


class Network(nn.Module):
    """``TopGains`` in PyTorch."""

    def __init__(self, features: int) -> None:
        super().__init__()
        self.first, self.last = nn.Linear(features, WIDTH), nn.Linear(WIDTH, 3 * len(top_gains.BAND_HZ))
        self.memory0, self.memory1 = (nn.Linear(WIDTH, 2 * WIDTH) for _ in range(2))
        self.merge0, self.merge1 = (nn.Linear(2 * WIDTH, WIDTH) for _ in range(2))
        with torch.no_grad():
            self.last.bias.fill_(-1.5)
            for memory in (self.memory0, self.memory1):  # time constants from one frame to about a hundred
                memory.bias[:WIDTH] = torch.linspace(-2.3, 0.5, WIDTH)

    def forward(self, features: Tensor, steady_peaks: Tensor, peaks: Tensor, bands: Tensor) -> Tensor:
        hidden = self.first(features).relu()
        for memory, merge in ((self.memory0, self.merge0), (self.memory1, self.merge1)):
            gate, candidate = memory(hidden).tanh().chunk(2, 2)
            update, states = 0.5 + 0.5 * gate, [torch.zeros_like(hidden[:, 0])]
            for share, value in zip(update.unbind(1), candidate.unbind(1), strict=True):
                states.append(torch.lerp(states[-1], value, share))
            hidden = merge(torch.cat([hidden, torch.stack(states[1:], 1)], 2)).relu()
        flat, steady, present = (part @ bands for part in self.last(hidden).clamp(-20, 20).exp().chunk(3, 2))
        return 1 / (1 + flat + steady * steady_peaks + present * peaks)


def loss_of(gains: Tensor, heard: Tensor, along: Tensor, across: Tensor, bands: Tensor) -> Tensor:
    """The log of each example's error, plus the error of compressed band levels, which counts pauses too."""
    out = gains * heard
    parts = (
        out.square(),
        heard.square(),
        along.square() + across.square(),
        (out - along).square() + across.square(),
    )
    powers, total = torch.stack([part @ bands.T for part in parts]), torch.zeros(())
    for first_band, share in (
        (0, 0.3),
        (5, 0.7),
    ):  # the lowest bands hold most power, and would drown the rest
        kept, noisy, wanted, errors = powers[..., first_band:]
        scale = (wanted + 3e-2 * noisy).sum(2, keepdim=True).mean(1, keepdim=True) + 1e-7
        levels = [(power / scale + 1e-7) ** 0.15 for power in (kept, wanted)]
        log_error = ((errors / scale).sum(2).mean(1) + 1e-3).log10().mean()
        total = total + share * (log_error + 3 * (levels[0] - levels[1]).square().mean())
    return total


def train(examples: list[list[Tensor]], steps: int) -> Network:
    network, bands = Network(examples[0][0].shape[1]), torch.from_numpy(Recorder.bands)
    optimiser = torch.optim.AdamW(network.parameters(), weight_decay=0.1)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, 4e-3, total_steps=steps, pct_start=0.1)
    for _ in trange(steps, desc="Training", disable=None):
        chosen = [examples[index] for index in random.integers(len(examples), size=BATCH_SIZE)]
        batch = [torch.stack(parts).float() for parts in zip(*chosen, strict=True)]
        optimiser.zero_grad()
        loss_of(network(*batch[:3], bands), *batch[3:], bands).backward()
        nn.utils.clip_grad_norm_(network.parameters(), 1)
        optimiser.step()
        schedule.step()
    return network


def make_examples(speech: list[np.ndarray], noise: list[np.ndarray], count: int) -> list[list[Tensor]]:
    enhancers = [Enhancer(name, "cpu", threads=1, offline=True) for name in ("base", "small", "base", "live")]
    indices = trange(count, desc="Mixing", disable=None)
    return [example(enhancers[index % len(enhancers)], *mixture(speech, noise)) for index in indices]


@click.command()
@click.argument("speech", type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.argument("noise", type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.argument("output", type=click.Path(dir_okay=False, path_type=Path))
@click.option("--examples", default=3000, show_default=True, help="Each is 3 s, and takes 1 MB.")
@click.option("--steps", default=6000, show_default=True)
def main(speech: Path, noise: Path, output: Path, examples: int, steps: int) -> None:
    """Train on the full-band recordings in SPEECH and NOISE, and write the weights to OUTPUT."""
    torch.manual_seed(0)
    voices, noises = (
        [read_mono(path, RATE) for path in find_recordings(f).values()] for f in (speech, noise)
    )
    network = train(make_examples(voices, noises, examples), steps)
    np.savez(output, **{name: value.half().numpy() for name, value in network.state_dict().items()})


if __name__ == "__main__":
    main()
