"""``diffbuf demo``: add noise to the bundled sample, and take it out again."""

from contextlib import suppress
from importlib.resources import files
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from diffbuf.cli.options import enhancer_options

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

SNR_DB = 5
TITLE = "diffbuf demo"


@click.command()
@click.option(
    "-o",
    "--output",
    "folder",
    default="demo",
    show_default=True,
    type=click.Path(file_okay=False, path_type=Path),
    help="The folder for before.wav, after.wav and spectrogram.png.",
)
@click.option("--overwrite", is_flag=True, help="Replace files of those names that are not a demo's.")
@enhancer_options
def demo(folder: Path, overwrite: bool, settings: dict[str, Any]) -> None:
    """Clean a bundled sample, and write it before and after, with a picture."""
    import numpy as np
    import soundfile

    from diffbuf.files.jobs.file import enhance_file
    from diffbuf.files.reading import Recording, native_path
    from diffbuf.files.writing import write_recording
    from diffbuf.runtime import Enhancer

    before, after, picture = folder / "before.wav", folder / "after.wav", folder / "spectrogram.png"
    if not overwrite:
        _refuse_other_files(before, after, picture)
    enhancer = Enhancer(offline=True, **settings)
    with (files("diffbuf.cli") / "sample" / "speech.flac").open("rb") as sample:
        speech, rate = soundfile.read(sample)
    noisy = speech + _room_noise(len(speech), rate) * speech.std() * 10 ** (-SNR_DB / 20)

    folder.mkdir(parents=True, exist_ok=True)
    blocks = iter([noisy[None].astype(np.float32)])
    write_recording(before, Recording(rate, 1, len(noisy), "WAV", "PCM_16", {"title": TITLE}, blocks))
    enhance_file(enhancer, before, after, picture)

    click.echo(enhancer.describe())
    for path in (before, after):
        error = soundfile.read(native_path(path))[0] - speech
        click.echo(f"{path}: signal-to-noise ratio {20 * np.log10(speech.std() / error.std()):.1f} dB")
    click.echo(f"{picture}: both as spectrograms")


def _refuse_other_files(before: Path, after: Path, picture: Path) -> None:
    """An earlier demo, known by the title of its recordings, may be replaced. Nothing else may."""
    from diffbuf.files.reading import open_recording

    for path, witness in ((before, before), (after, after), (picture, before)):
        if path.exists():
            with suppress(OSError, ValueError), open_recording(witness) as recording:
                if recording.tags.get("title") == TITLE:
                    continue
            raise FileExistsError(f"{path} is not from a demo. Choose another folder, or pass --overwrite.")


def _room_noise(frames: int, rate: int) -> "NDArray[np.float64]":
    """A fan's swelling rush, mains hum and a few knocks, at unit power and the same on every run."""
    import numpy as np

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
