"""``diffbuf enhance``: a file, a pipe or a folder."""

import functools
import signal
import sys
import time
from pathlib import Path
from typing import Any, NoReturn

import click

from diffbuf.cli.options import enhancer_options


@click.command()
@click.argument("source", metavar="IN", type=click.Path(exists=True, allow_dash=True, path_type=Path))
@click.option(
    "-o",
    "--output",
    "target",
    metavar="OUT",
    required=True,
    type=click.Path(allow_dash=True, readable=False, path_type=Path),
    help="The file, whose extension sets its format, or the folder to write. - is standard output.",
)
@click.option("--overwrite", is_flag=True, help="Replace outputs that exist. The input is never replaced.")
@click.option(
    "--plot",
    metavar="[PICTURE]",
    is_flag=False,
    flag_value="",
    help="Draw spectrograms before and after. Default picture: OUT with the extension .png.",
)
@click.option(
    "-j",
    "--jobs",
    type=click.IntRange(min=1),
    help="Workers for a folder. Default: one per core up to 8, one on CUDA, or all that Ray has.",
)
@click.option("--ray", "ray_address", metavar="ADDRESS|local", help="Run a folder on this Ray cluster.")
@click.option("-q", "--quiet", is_flag=True, help="Print only warnings and errors.")
@enhancer_options
def enhance(
    source: Path,
    target: Path,
    overwrite: bool,
    plot: str | None,
    jobs: int | None,
    ray_address: str | None,
    quiet: bool,
    settings: dict[str, Any],
) -> None:
    """Clean a recording, or every recording in a folder.

    IN is a WAV, FLAC, AIFF, Ogg, Opus, MP3 or M4A file, a folder, or - for standard input. The output
    keeps the rate, channels, length, alignment and sample format.
    """
    if (str(source) == "-" and sys.stdin.isatty()) or (str(target) == "-" and sys.stdout.isatty()):
        raise click.UsageError("- stands for a pipe, but there is a terminal at its other end.")
    for number in (signal.SIGINT, signal.SIGTERM):
        previous = signal.signal(number, _interrupt)
        click.get_current_context().call_on_close(functools.partial(signal.signal, number, previous))

    if str(source) != "-" and source.is_dir():
        if plot is not None or str(target) == "-":
            raise click.UsageError("--plot and -o - are for one file, not for a folder.")
        from diffbuf.files.jobs.folder import enhance_folder

        if not enhance_folder(source, target, settings, overwrite, jobs, ray_address, quiet):
            sys.exit(1)
        return

    if ray_address is not None:
        raise click.UsageError("--ray shares out the files of a folder, but IN is one file.")
    if target.is_dir() and "-" not in (str(source), str(target)):
        target /= source.name
    if plot == "" and str(target) == "-":
        raise click.UsageError("With -o -, --plot needs the name of a picture.")
    picture = None if plot is None else Path(plot or target.with_suffix(".png"))
    _enhance_one(source, target, picture, overwrite, quiet, settings)


class _Interrupt(KeyboardInterrupt, Exception):
    """Ctrl-C. While it reads a pipe, PyAV takes anything but an Exception for the end of the input."""


def _interrupt(*_: object) -> NoReturn:
    raise _Interrupt


def _enhance_one(
    source: Path, target: Path, plot: Path | None, overwrite: bool, quiet: bool, settings: dict[str, Any]
) -> None:
    from tqdm import tqdm

    from diffbuf.files.jobs.file import check_outputs, enhance_file
    from diffbuf.runtime import Enhancer

    started = time.perf_counter()
    check_outputs(source, target, plot, overwrite)
    enhancer = Enhancer(offline=True, **settings)
    with tqdm(
        desc=f"{enhancer.model_name} on {enhancer.device}",
        unit="s",
        unit_scale=True,
        leave=False,
        disable=quiet or None,
    ) as bar:
        seconds = 0.0

        def show(done: float, total: float | None) -> None:
            nonlocal seconds
            bar.total = total and max(total, done)
            bar.update(done - seconds)
            seconds = done

        enhance_file(enhancer, source, target, plot, show)
    if not quiet:
        elapsed = time.perf_counter() - started
        click.echo(f"Cleaned {seconds:,.1f} s of audio in {elapsed:,.1f} s: {enhancer.describe()}", err=True)
