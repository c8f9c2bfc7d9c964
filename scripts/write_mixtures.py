"""Writes short mixtures as training makes them, on which ``diffbuf export --calibrate`` can measure.

    python scripts/write_mixtures.py corpus mixtures

The corpus holds speech/, voices/, vocoded/, noise/ and ambience/.
"""

from pathlib import Path

import click
import soundfile
import torch

from diffbuf.training.data import Corpus, DataSettings, Folder
from diffbuf.training.mixing import Mixer
from diffbuf.training.pool import Pool

RATE = 16000


@click.command()
@click.argument("corpus", type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.argument("output", type=click.Path(file_okay=False, path_type=Path))
@click.option("--count", default=90, show_default=True, help="Each is 2 s.")
def main(corpus: Path, output: Path, count: int) -> None:
    """Mix the voices and noises of CORPUS into the new folder OUTPUT."""
    torch.manual_seed(0)
    voices = [Folder(corpus / "speech"), Folder(corpus / "voices", 0.25), Folder(corpus / "vocoded", 0.15)]
    clips = Corpus.scan(DataSettings(voices, [Folder(corpus / "noise"), Folder(corpus / "ambience", 0.27)]))
    output.mkdir(parents=True)
    mixer = Mixer(count, 2 * RATE, RATE // 4, RATE, torch.device("cpu"))
    for index, audio in enumerate(mixer(*(Pool(part, RATE) for part in clips.training)).noisy):
        soundfile.write(output / f"{index:03}.wav", audio, RATE, "FLOAT")


if __name__ == "__main__":
    main()
