"""The demo: adds noise to a clean sample, and takes it out again."""

from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import soundfile
from numpy.typing import NDArray

from diffbuf.files.excerpts import own_sample_rate, read_mono
from diffbuf.files.jobs.file import enhance_file
from diffbuf.files.metadata import read_tags
from diffbuf.files.reading import open_recording
from diffbuf.runtime import Enhancer
from diffbuf.runtime.atomic import atomic_path

SNR_DB = 5
TITLE = "diffbuf demo"


def run_demo(sample: Path, folder: Path, settings: dict[str, Any], overwrite: bool) -> list[str]:
    """Write ``sample`` with noise, the same cleaned, and a picture of both. Returns the lines of a report."""
    before, after, picture = folder / "before.wav", folder / "after.wav", folder / "spectrogram.png"
    for path, witness in ((before, before), (after, after), (picture, before)):
        if path.exists() and not overwrite and not _is_from_demo(witness):
            raise FileExistsError(f"{path} is not from a demo. Choose another folder, or pass --overwrite.")
    enhancer = Enhancer(offline=True, **settings)
    rate = own_sample_rate(sample)
    speech = read_mono(sample, rate)

    folder.mkdir(parents=True, exist_ok=True)
    with (
        atomic_path(before) as scratch,
        scratch.open("wb") as file,
        soundfile.SoundFile(file, "w", rate, 1, format="WAV") as noisy,
    ):
        noisy.title = TITLE
        noisy.write(speech + _room_noise(len(speech), rate) * speech.std() * 10 ** (-SNR_DB / 20))
    enhance_file(before, after, enhancer, overwrite=True, plot=picture)

    report = [enhancer.describe()]
    for path in (before, after):
        error = read_mono(path, rate) - speech
        report.append(f"{path}: signal-to-noise ratio {20 * np.log10(speech.std() / error.std()):.1f} dB")
    return [*report, f"{picture}: both as spectrograms"]


def _is_from_demo(path: Path) -> bool:
    with suppress(OSError, ValueError), open_recording(path) as recording:
        return read_tags(recording).get("title") == TITLE
    return False


def _room_noise(frames: int, rate: int) -> NDArray[np.float64]:
    """A fan's swelling rush, mains hum and a few knocks, at unit power and the same on every run."""
    random = np.random.default_rng(0)
    time = np.arange(frames) / rate
    pink = np.fft.rfft(random.standard_normal(frames)) / np.sqrt(np.fft.rfftfreq(frames, 1 / rate) + 100)
    fan = np.fft.irfft(pink, frames) * (1 + 0.25 * np.sin(2 * np.pi * 0.4 * time))
    noise = fan / fan.std()
    for harmonic in range(1, 6):
        noise += 0.4 / harmonic * np.sin(2 * np.pi * 100 * harmonic * time)
    for start in (1.4, 3.1, 4.8):
        noise += 4 * random.standard_normal(frames) * np.exp(-np.abs(time - start) / 0.012) * (time >= start)
    return np.asarray(noise / noise.std())
