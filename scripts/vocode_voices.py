"""Turns read speech into singing, high voices and whispers, for ``diffbuf train``.

    pip install pyworld 'setuptools<81'
    python scripts/vocode_voices.py corpus/speech corpus/vocoded

The WORLD vocoder (M. Morise) splits speech into pitch, spectral envelope and aperiodicity, which are
changed and put together again.
"""

from dataclasses import dataclass
from pathlib import Path

import click
import numpy as np
import pyworld
import soundfile
from scipy.interpolate import make_interp_spline
from scipy.ndimage import gaussian_filter1d
from scipy.signal import find_peaks

from diffbuf.files.pairing import duration, find_recordings, read_mono

RATE = 16000
FRAME_MS = 8.0
FRAMES_PER_SECOND = 1000 / FRAME_MS
EXCERPT_SECONDS = 5
LONGEST_SONG_SECONDS = 9

random = np.random.default_rng(0)


@dataclass(frozen=True)
class Voice:
    pitch_hz: np.ndarray
    """(frames,), 0 where the frame is not voiced."""
    envelope: np.ndarray
    aperiodicity: np.ndarray
    """Both are (frames, bins)."""

    @classmethod
    def analyse(cls, audio: np.ndarray) -> "Voice":
        rough, times = pyworld.dio(audio, RATE, frame_period=FRAME_MS)
        pitch = pyworld.stonemask(audio, rough, times, RATE)
        return cls(pitch, *(part(audio, pitch, times, RATE) for part in (pyworld.cheaptrick, pyworld.d4c)))

    def synthesise(self) -> np.ndarray:
        parts = map(np.ascontiguousarray, (self.pitch_hz, self.envelope, self.aperiodicity))
        return np.asarray(pyworld.synthesize(*parts, RATE, FRAME_MS))

    def with_formants_raised(self, factor: float) -> "Voice":
        bins = np.arange(self.envelope.shape[1]) / factor
        return Voice(self.pitch_hz, read_at(self.envelope, bins, 1), read_at(self.aperiodicity, bins, 1))


def read_at(table: np.ndarray, positions: np.ndarray, axis: int) -> np.ndarray:
    """Linear interpolation along one axis."""
    return np.asarray(make_interp_spline(np.arange(table.shape[axis]), table, k=1, axis=axis)(positions))


def log_uniform(low: float, high: float) -> float:
    return float(np.exp(random.uniform(np.log(low), np.log(high))))


def drift(frames: int, smoothness: float) -> np.ndarray:
    return np.asarray(gaussian_filter1d(random.standard_normal(frames), smoothness))


def sing(voice: Voice) -> Voice:
    """Hold each vowel on a note of its own, often with vibrato."""
    frames, voiced = np.arange(len(voice.pitch_hz)), voice.pitch_hz > 0
    power = gaussian_filter1d(voice.envelope[:, 10:200].sum(1), 2) * voiced
    vowels = find_peaks(np.pad(power, 1), height=power.max() / 30, distance=14)[0] - 1
    durations = np.ones(len(frames))
    for vowel in vowels:
        core = np.exp(-(((frames - vowel) / 1.5) ** 2) / 2) * voiced
        durations += core / core.sum() * log_uniform(0.08, 2.5) * FRAMES_PER_SECOND
    count = int(min(durations.sum(), LONGEST_SONG_SECONDS * FRAMES_PER_SECOND))
    source = np.interp(np.arange(count), durations.cumsum(), frames)

    key_hz = log_uniform(120, 650)
    notes = key_hz * 2 ** (random.integers(-5, 8, len(vowels)) / 12)
    melody = np.log(notes[np.abs(source[:, None] - vowels).argmin(1)])
    vibrato = np.sin(
        2 * np.pi * (random.uniform(4.5, 6.8) + 3 * drift(count, 30)).cumsum() / FRAMES_PER_SECOND
    )
    vibrato *= 0.6 + 0.4 * np.sin(np.arange(count) / FRAMES_PER_SECOND * random.uniform(1, 3))
    log_pitch = (
        gaussian_filter1d(melody, random.uniform(2, 6))
        + vibrato * random.uniform(0, 0.04) * (random.random() < 0.7)
        + drift(count, 8) * random.uniform(0.01, 0.04)
        + random.normal(0, random.uniform(0.0005, 0.003), count)
    )
    swell = drift(count, 20)[:, None] * random.uniform(1, 5)
    song = Voice(
        np.exp(log_pitch) * voiced[source.round().astype(int)],
        np.exp(read_at(np.log(voice.envelope), source, 0) + swell),
        read_at(voice.aperiodicity, source, 0) ** random.uniform(1, 1.8),
    )
    return song.with_formants_raised(random.uniform(1, 1.3 if key_hz > 300 else 1.1))


def high(voice: Voice) -> Voice:
    """A child's pitch and vocal tract."""
    factor = random.uniform(280, 560) / np.median(voice.pitch_hz[voice.pitch_hz > 0])
    raised = Voice(factor * voice.pitch_hz, voice.envelope, voice.aperiodicity)
    return raised.with_formants_raised(random.uniform(1.05, 1.45))


def whisper(voice: Voice) -> Voice:
    """Breath in place of the vocal folds, with little bass and soft consonants."""
    hz = np.linspace(1, RATE / 2, voice.envelope.shape[1])
    bass = 1 / (1 + (random.uniform(350, 900) / hz) ** random.uniform(3, 6))
    treble = (1 + hz / 1500) ** random.uniform(0, 1.5)
    consonants = np.where(voice.pitch_hz > 0, 1, random.uniform(0.15, 0.8))[:, None]
    envelope = voice.with_formants_raised(random.uniform(1, 1.1)).envelope * bass * treble * consonants
    return Voice(0 * voice.pitch_hz, envelope + 1e-12, np.ones_like(envelope))


@click.command()
@click.argument("speech", type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.argument("output", type=click.Path(file_okay=False, path_type=Path))
@click.option("--excerpts", default=400, show_default=True, help="Each voiced one gives three files.")
def main(speech: Path, output: Path, excerpts: int) -> None:
    """Write vocoded versions of random excerpts of the recordings in SPEECH to the new folder OUTPUT."""
    paths = list(find_recordings(speech).values())
    output.mkdir(parents=True)
    for index in range(excerpts):
        path = paths[random.integers(len(paths))]
        start = random.uniform(0, max(duration(path) - EXCERPT_SECONDS, 0))
        voice = Voice.analyse(read_mono(path, RATE, start, EXCERPT_SECONDS).astype(np.float64))
        if np.mean(voice.pitch_hz > 0) < 0.25:
            continue
        for change in (sing, high, whisper):
            audio = change(voice).synthesise()
            soundfile.write(
                output / f"{change.__name__}_{index}.flac", 0.7 * audio / np.abs(audio).max(), RATE
            )


if __name__ == "__main__":
    main()
