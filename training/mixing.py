"""Clean and noisy waveforms for training, made on the device without a word to the host."""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from scipy.fft import next_fast_len
from torch import Tensor
from torch.fft import irfft, rfft

from diffbuf.training.pool import Pool

# Playback lengths, as multiples of the original's
SPEECH_STRETCHES = tuple(n / 32 for n in (26, 28, 30, 31, 32, 32, 33, 35))
NOISE_STRETCHES = tuple(n / 32 for n in (22, 27, 32, 32, 38))


class Examples(NamedTuple):
    clean: Tensor
    noisy: Tensor
    speech_level: Tensor
    """(count, 1): the RMS of the speech recording as a whole, whether or not the crop holds speech."""


def crop_pairs(pool: Pool, count: int, samples: int, lead: int) -> Examples:
    """Random crops of paired recordings that have ``lead`` zeros put before them."""
    clips = pool.choose(count)
    slack = (pool.lengths[clips] + lead - samples).clamp_min(0) + 1
    starts = (torch.rand(count, device=clips.device) * slack).long() - lead
    level = pool.levels[clips, None]
    clean, noisy = level * pool.read(clips, starts[:, None] + torch.arange(samples, device=clips.device))
    return Examples(clean, noisy, level)


def from_db(decibels: Tensor) -> Tensor:
    return torch.pow(10.0, decibels / 20)


def unit_power(audio: Tensor, floor: float = 1e-4) -> Tensor:
    """``floor`` keeps a crop that fell on a pause from being blown up."""
    return audio * (audio.square().mean(1, keepdim=True) + floor).rsqrt()


class Mixer:
    """Mixes ``count`` examples of ``samples`` at each call. Every random choice is made per example.

    Signals are made half a second too long and filtered as spectra; cutting their start then drops
    most of what the filters wrapped around. Some examples start with up to ``lead`` zeros.
    """

    def __init__(self, count: int, samples: int, lead: int, sample_rate: int, device: torch.device) -> None:
        self.count, self.samples, self.lead, self.rate, self.device = (
            count,
            samples,
            lead,
            sample_rate,
            device,
        )
        self.size: int = 2 * next_fast_len((samples + sample_rate // 2) // 2, real=True)
        self.hz = torch.linspace(0, sample_rate / 2, self.size // 2 + 1, device=device).clamp_min(1)
        self.seconds = torch.arange(self.size, device=device) / sample_rate

    def __call__(self, speech: Pool, noise: Pool) -> Examples:
        heard, target = self._speech(speech)
        snr_db = torch.where(self._chance(0.15), self._uniform(22, 60), self._uniform(-5, 22))
        added = unit_power(self._noise(speech, noise)) * from_db(-snr_db)
        band = self._band()
        # Noise comes down the same line, or else joins a narrow voice in a wider recording.
        added = rfft(F.pad(added, (self.size - self.samples, 0))) * self._sometimes(0.6, band)
        level = from_db(self._uniform(-36, -20))
        start_s = self._uniform(0, self.lead / self.rate) * self._chance(0.2)
        gain = level * (self.seconds[: self.samples] >= start_s)
        return Examples(gain * self._cut(target * band), gain * self._cut(heard * band + added), level)

    def _band(self) -> Tensor:
        """Mostly flat. At times the response of a low sample rate, or of a telephone or a radio."""
        low_rate = torch.sigmoid((self._uniform(3400, 7800) - self.hz) / 40)
        bass = (self._uniform(200, 450) / self.hz) ** self._uniform(6, 20)
        treble = (self.hz / self._uniform(2600, 3900)) ** self._uniform(16, 60)
        radio = 1.4 * (1 + bass + treble).rsqrt()
        return self._sometimes(0.12, low_rate) * self._sometimes(0.06, radio)

    def _speech(self, pool: Pool) -> tuple[Tensor, Tensor]:
        """Spectra of speech as heard and as wanted: in a room, the target keeps the early reflections."""
        edge_s = self._uniform(0.16, 0.94) * self.size / self.rate
        pause = torch.sigmoid((self.seconds - edge_s) * torch.where(self._chance(0.5), 60, -60))
        audio = irfft(self._draw(pool, SPEECH_STRETCHES), self.size)
        audio = audio * self._sometimes(0.25, pause) * ~self._chance(0.03)
        high_pass = self._sometimes(0.2, (1 + (self._uniform(40, 300) / self.hz) ** 4).rsqrt())
        dry = rfft(audio) * self._colour(4, 8) * high_pass
        tail = self._room_tail((0.1, 0.7), (0, 20)) * self._chance(0.2)
        early = tail * from_db(-60 * (self.seconds - 0.02).clamp_min(0) / 0.3)
        return dry * (1 + rfft(tail)), dry * (1 + rfft(early))

    def _noise(self, speech: Pool, noise: Pool) -> Tensor:
        """One kind of noise at full strength, and at times others up to 20 dB below it."""
        near = self._draw(noise, NOISE_STRETCHES) * self._colour(7, 8)
        far = self._draw(noise, NOISE_STRETCHES).conj() * self._colour(7, 8)  # conj plays it backwards
        far = far * (1 + rfft(self._room_tail((0.1, 1.0), (-5, 25))))
        kinds = [  # the signal, how often it leads, and how often it joins another
            (unit_power(self._cut(near), 1e-2), 0.65, 0.5),
            (unit_power(self._cut(far), 1e-2), 0.09, 0.15),
            (self._coloured_noise(), 0.13, 0.4),
            (self._babble(speech), 0.12, 0.05),
            (self._hum(), 0.01, 0.04),
        ]
        total, pick = torch.zeros_like(kinds[0][0]), self._uniform(0, 1)
        for signal, leads, joins in kinds:
            joining = self._chance(joins) * from_db(self._uniform(-20, 0))
            total += signal * torch.where((pick >= 0) & (pick < leads), 1, joining)
            pick = pick - leads
        return total

    def _coloured_noise(self) -> Tensor:
        slope = (self.hz / self._uniform(15, 200) + 1) ** -self._uniform(-0.1, 1.8)
        steady = unit_power(self._cut(rfft(self._normal(self.size)) * self._colour(7, 14) * slope), 1e-12)
        swell = F.interpolate(self._normal(10)[:, None], self.samples, mode="linear")[:, 0]
        return steady * from_db(swell * self._uniform(0, 5) * self._chance(0.5))

    def _babble(self, speech: Pool) -> Tensor:
        crowd = sum(
            self._draw(speech, SPEECH_STRETCHES, babble=True)
            * (from_db(self._uniform(-6, 0)) * self._chance(presence))
            for presence in [1.0] * 5 + [0.6] * 4
        )
        room = 1 + rfft(self._room_tail((0.3, 1.2), (-12, 6)))
        return unit_power(self._cut(crowd * self._colour(5, 8) * room))

    def _hum(self) -> Tensor:
        pitch_hz = torch.where(self._chance(0.6), 50 + 10 * self._chance(0.5), self._uniform(70, 1500))
        total = torch.zeros(self.count, self.samples, device=self.device)
        for harmonic in range(1, 9):
            hz = harmonic * pitch_hz
            phase = 2 * math.pi * (hz * self.seconds[: self.samples] + self._uniform(0, 1))
            total += phase.sin() * (from_db(self._uniform(-30, 0)) * (hz < self.rate / 2 - 100))
        return unit_power(total)

    def _draw(self, pool: Pool, stretches: tuple[float, ...], babble: bool = False) -> Tensor:
        """Spectra of random crops. Taking a crop's spectrum for that of ``size`` samples resamples it."""
        rows, bins, spectra = math.ceil(self.count / len(stretches)), len(self.hz), []
        for stretch in stretches:
            size = next_fast_len(round(self.size / stretch))
            clips = pool.choose(rows, babble)
            lengths = pool.lengths[clips, None]
            starts = (torch.rand(rows, 1, device=self.device) * lengths).long()
            # A clip repeats, and a short one, such as a door's slam, does so after a gap.
            gaps = torch.randint(self.rate, (rows, 1), device=self.device) * (lengths < 2 * self.rate)
            positions = (starts + torch.arange(size, device=self.device)) % (lengths + gaps)
            spectrum = rfft(pool.read(clips, positions)[0])[:, :bins] * (self.size / size)
            spectra.append(F.pad(spectrum, (0, bins - spectrum.shape[1])))
        order = torch.rand(rows * len(stretches), device=self.device).argsort()
        return torch.cat(spectra)[order[: self.count]]

    def _colour(self, most_db: float, knots: int) -> Tensor:
        """A random equaliser curve through knots that are spread over octaves."""
        place = (self.hz / 60 + 1).log() / math.log(self.rate / 2 / 60 + 1) * (knots - 1.001)
        gains_db = self._normal(knots) * self._uniform(0, most_db)
        return from_db(torch.lerp(gains_db[:, place.long()], gains_db[:, place.long() + 1], place.frac()))

    def _room_tail(self, t60_s: tuple[float, float], direct_db: tuple[float, float]) -> Tensor:
        """A room's impulse response without the direct sound, which is ``direct_db`` stronger."""
        decay = from_db(-60 * self.seconds / self._uniform(*t60_s)) * (self.seconds > 0.003)
        return F.normalize(self._normal(self.size) * decay) * from_db(-self._uniform(*direct_db))

    def _cut(self, spectrum: Tensor) -> Tensor:
        audio: Tensor = irfft(spectrum, self.size)
        return audio[:, -self.samples :]

    def _sometimes(self, probability: float, gain: Tensor) -> Tensor:
        return torch.where(self._chance(probability), gain, 1)

    def _chance(self, probability: float) -> Tensor:
        return self._uniform(0, 1) < probability

    def _uniform(self, low: float, high: float) -> Tensor:
        return torch.empty(self.count, 1, device=self.device).uniform_(low, high)

    def _normal(self, length: int) -> Tensor:
        return torch.randn(self.count, length, device=self.device)
