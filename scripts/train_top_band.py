"""Trains the small network that sets the gains above the models' band.

    python scripts/train_top_band.py fullband/speech fullband/noise runtime/dsp/top_band.npz

Mixtures at 48 kHz are streamed through the bundled models once, and what the runtime shows the network is
kept. The models do not hear the top band, so it can be changed anew each time that an example is used.
"""

from fractions import Fraction
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import click
import numpy as np
import torch
from scipy import ndimage, signal
from torch import Tensor, nn
from tqdm import trange

from diffbuf.files.pairing import find_recordings, read_mono
from diffbuf.runtime import Enhancer
from diffbuf.runtime.dsp import top_band, top_gains
from diffbuf.runtime.dsp.front_end import FrontEnd
from diffbuf.runtime.dsp.resample import resampler
from diffbuf.runtime.dsp.stft import Analysis, power_of
from diffbuf.runtime.dsp.tape import Tape

RATE, RATIO, SAMPLES = 48000, Fraction(3), 3 * 48000
WIDTH = 96
BATCH_SIZE = 16
SECONDS = np.arange(SAMPLES) / RATE
STFT = top_band.top_front_end(FrontEnd(), RATIO)
HZ = np.array([hz for hz in np.fft.rfftfreq(STFT.n_fft, 1 / RATE) if hz >= top_gains.LOWEST_HZ])

random = np.random.default_rng(0)


class Example(NamedTuple):
    """The top band's spectra of speech and noise, (frames, bins), and what the model did below it."""

    speech: np.ndarray
    noise: np.ndarray
    scales: np.ndarray
    guide: np.ndarray


def chance(probability: float) -> bool:
    return bool(random.random() < probability)


def from_db(low: float, high: float) -> float:
    return float(10 ** (random.uniform(low, high) / 20))


def without_hiss(audio: np.ndarray) -> np.ndarray:
    """A recording without the steady noise in its treble, which the network would learn to keep."""
    hz, _, spectra = signal.stft(audio, RATE, nperseg=768, noverlap=576)
    power = ndimage.uniform_filter(np.abs(spectra) ** 2, (3, 5)) + 1e-20
    gains = (1 - 3 * np.quantile(power, 0.25, 1, keepdims=True) / power).clip(0, 1)
    return signal.istft(spectra * np.where(hz[:, None] > 5000, gains, 1), nperseg=768, noverlap=576)[1]


def coloured(audio: np.ndarray, spread_db: float) -> np.ndarray:
    """At unit power, through a random equaliser."""
    places = np.linspace(0, 1, SAMPLES // 2 + 1) ** 0.6
    curve = np.interp(places, np.linspace(0, 1, 9), random.normal(0, spread_db, 9))
    audio = np.fft.irfft(np.fft.rfft(audio) * 10 ** (curve / 20))
    return audio / (audio.std() + 1e-9)


def excerpt(recordings: list[np.ndarray], speeds: tuple[int, int]) -> np.ndarray:
    """A random stretch, played at ``speeds`` fortieths of its own speed."""
    weights, speed = np.array([len(audio) for audio in recordings]) ** 0.8, random.integers(*speeds)
    audio = recordings[random.choice(len(weights), p=weights / weights.sum())]
    positions = random.integers(len(audio)) + np.arange(SAMPLES * speed // 40 + 1)
    return np.asarray(signal.resample_poly(audio.take(positions, mode="wrap"), 40, speed)[:SAMPLES])


def mixture(speech: list[np.ndarray], noise: list[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    """A clean and a noisy signal."""
    clean = coloured(excerpt(speech, (34, 52)), 4) * np.heaviside(
        SECONDS - random.uniform(0, 0.8) * chance(0.5), 1
    )
    hiss = [coloured(random.standard_normal(SAMPLES), random.uniform(0, 9)) for _ in range(2)]
    added = coloured(excerpt(noise, (30, 56)), 6) if chance(0.7) else hiss[0]
    if chance(0.3):
        added = added + coloured(excerpt(noise, (30, 56)), 6) * from_db(-20, 0)
    added = added + chance(0.4) * hiss[1] * from_db(-50, -10)
    added = added * (from_db(-80, -25) if chance(0.2) else from_db(-25, 0))
    return 0.04 * clean, 0.04 * (clean + added)


def top_spectra(audio: np.ndarray) -> np.ndarray:
    return Analysis(STFT, 1).push(audio[None].astype(np.float32))[1][0, :, -len(HZ) :]


def make_example(enhancer: Enhancer, clean: np.ndarray, noisy: np.ndarray) -> Example:
    calls = []

    def record(spectra: np.ndarray, *context: np.ndarray) -> np.ndarray:
        calls.append((spectra, *context))
        return np.ones(spectra.shape, np.float32)

    with mock.patch.object(top_band, "TopGains", lambda hz: record):
        enhancer.enhance(noisy, RATE)
    low_band = np.pad(clean, (0, 500))[None]
    for stage in (resampler(1 / RATIO), resampler(RATIO, top_band.CROSSOVER)):
        (tape := Tape((1, stage.half_width))).append(low_band)
        low_band = stage.read(tape, 0, stage.available(tape.end))
    speech = top_spectra(clean - low_band[0, :SAMPLES]).copy()
    heard, scales, guide = (np.concatenate(parts, 1)[0, : len(speech)] for parts in zip(*calls, strict=True))
    return Example(speech, heard - speech, scales, guide)


def make_examples(speech: list[np.ndarray], noise: list[np.ndarray], count: int) -> list[Example]:
    speech = list(map(without_hiss, speech))
    enhancers = [Enhancer(name, "cpu", threads=1, offline=True) for name in ("base", "small", "base", "live")]
    indices = trange(count, desc="Mixing", disable=None)
    return [make_example(enhancers[index % len(enhancers)], *mixture(speech, noise)) for index in indices]


def low_pass(*edges_hz: float) -> np.ndarray:
    return (0.5 - 0.5 * np.tanh((HZ - random.choice(edges_hz)) / random.uniform(30, 200))).astype(np.float32)


def varied(spectra: np.ndarray, step_db: float) -> np.ndarray:
    """With another treble: often stretched upwards, as many recordings end at 16 kHz, and tilted."""
    if chance(0.6):
        sources = np.minimum(HZ, 9000 + (HZ - 9000) / random.uniform(1, 1.8))
        spectra = spectra[:, np.searchsorted(HZ, sources)]
    curve = np.interp(
        HZ, [7500, 9000, 11500, 15000, 19000, 24000], [0, *random.normal(0, step_db, 5).cumsum()]
    )
    return spectra * (10 ** (curve / 20)).astype(np.float32)


def draw(example: Example) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """New clean and noisy spectra for an example, and which bins hold an audible whine."""
    clean, noise, whines = varied(example.speech, 3), varied(example.noise, 4), np.zeros(len(HZ), np.float32)
    if chance(0.2):
        clean = clean * low_pass(7700, 7900, 8100, 11000)
    if chance(0.15):
        hiss = top_spectra(random.standard_normal(SAMPLES)) * (1 - low_pass(7400, 8000, 9000))
        noise = noise + varied(hiss, 3) * 0.04 * from_db(-50, -10)
    for _ in range(chance(0.15) * random.integers(1, 3)):
        whine = (
            top_spectra(np.sin(2 * np.pi * random.uniform(8000, 20000) * SECONDS)) * 0.04 * from_db(-45, 0)
        )
        power = power_of(whine[10])
        whines += power > np.maximum(0.2 * power.max(), 10 * np.median(power_of(clean + noise), 0))
        noise = noise + whine
    band = low_pass(10700, 11700, 15500, 15900, 20000) if chance(0.2) else np.float32(1)
    return clean * band, (clean + noise) * band, whines * (band > 0.5)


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


def train(examples: list[Example], steps: int) -> Network:
    network, bands = Network(top_gains.FEATURES), torch.from_numpy(top_gains.TopFeatures(HZ).bands)
    optimiser = torch.optim.AdamW(network.parameters(), weight_decay=0.1)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, 4e-3, total_steps=steps, pct_start=0.1)
    for step in trange(steps, desc="Training", disable=None):
        chosen = [examples[index] for index in random.integers(len(examples), size=BATCH_SIZE)]
        clean, noisy, whines = map(np.array, zip(*map(draw, chosen), strict=True))
        scales, guide = np.array([e.scales for e in chosen]), np.array([e.guide for e in chosen])
        for array in (clean, noisy, guide):  # one example starts with digital silence
            array[0, : step % 150] = 0
        features, *peaks = top_gains.TopFeatures(HZ)(noisy, scales, guide)
        # The loss is taken on every third bin, which is enough and three times as fast.
        some = np.s_[..., step % 3 :: 3]
        clean, noisy, whines, *peaks = (
            torch.from_numpy(a[some].copy()) for a in (clean, noisy, whines, *peaks)
        )
        heard = noisy.abs()
        turned = clean * noisy.conj() / (heard + 1e-20)
        gains = network(torch.from_numpy(features), *peaks, bands[some])
        # A whine is heard through speech that is louder, so it must go even where that costs some speech.
        whining = ((gains[:, 30:].mean(1) - 0.04).relu() * whines).sum(1).mean()
        optimiser.zero_grad()
        (loss_of(gains, heard, turned.real, turned.imag, bands[some]) + 4 * whining).backward()
        nn.utils.clip_grad_norm_(network.parameters(), 1)
        optimiser.step()
        schedule.step()
    return network


@click.command()
@click.argument("speech", type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.argument("noise", type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.argument("output", type=click.Path(dir_okay=False, path_type=Path))
@click.option("--examples", default=2400, show_default=True, help="Each is 3 s, and takes 2 MB.")
@click.option("--steps", default=8000, show_default=True)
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
