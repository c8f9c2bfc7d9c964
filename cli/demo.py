"""``diffbuf demo``: add noise to the bundled sample, and take it out again."""

from pathlib import Path
from typing import Any

import click

from diffbuf.cli.options import enhancer_options

SAMPLE = Path(__file__).parent / "sample" / "speech.flac"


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
    from diffbuf.files.jobs.demo import run_demo

    click.echo("\n".join(run_demo(SAMPLE, folder, settings, overwrite)))
