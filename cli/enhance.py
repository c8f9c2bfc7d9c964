"""``diffbuf enhance``: files, a pipe or folders."""

import functools
import signal
import sys
from pathlib import Path
from typing import Any, NoReturn

import click

from diffbuf.cli.options import enhancer_options


@click.command()
@click.argument(
    "sources",
    metavar="IN...",
    nargs=-1,
    required=True,
    type=click.Path(exists=True, allow_dash=True, path_type=Path),
)
@click.option(
    "-o",
    "--output",
    metavar="OUT",
    required=True,
    type=click.Path(allow_dash=True, readable=False),
    help="The file, whose extension sets its format, or the folder to write. - is standard output.",
)
@click.option(
    "--format", "extension", metavar="EXTENSION", help="The format of the outputs in a folder, such as flac."
)
@click.option("--overwrite", is_flag=True, help="Replace outputs that exist. The input is never replaced.")
@click.option(
    "--track",
    "tracks",
    metavar="N",
    multiple=True,
    type=click.IntRange(min=1),
    help="Clean only this audio track, counted from 1. Repeatable. Default: all.",
)
@click.option(
    "--keep",
    metavar="START-END",
    multiple=True,
    help="Leave a range such as 0:00-0:12 untouched. Repeatable.",
)
@click.option(
    "--removed",
    metavar="FILE",
    type=click.Path(allow_dash=True, readable=False, path_type=Path),
    help="Also write what was taken out.",
)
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
    sources: tuple[Path, ...],
    output: str,
    extension: str | None,
    overwrite: bool,
    tracks: tuple[int, ...],
    keep: tuple[str, ...],
    removed: Path | None,
    plot: str | None,
    jobs: int | None,
    ray_address: str | None,
    quiet: bool,
    settings: dict[str, Any],
) -> None:
    """Clean recordings, the sound of videos, or all of those in folders.

    IN is a file in any format that FFmpeg decodes, a folder, or - for standard input. The output keeps the
    rate, channels, length, alignment, sample format and metadata, and a video keeps its picture.
    """
    for number in (signal.SIGINT, signal.SIGTERM):
        previous = signal.signal(number, _interrupt)
        click.get_current_context().call_on_close(functools.partial(signal.signal, number, previous))

    from diffbuf.files.containers import STANDARD_STREAM
    from diffbuf.files.formats import suffix_of
    from diffbuf.files.jobs.console import outlive_standard_error, run_with_progress
    from diffbuf.files.jobs.file import FileJob
    from diffbuf.files.jobs.keeping import parse_range
    from diffbuf.files.jobs.tree import target_of

    outlive_standard_error()
    source, target, suffix = sources[0], Path(output), extension and suffix_of(extension)
    piped_in, piped_out = STANDARD_STREAM in sources, STANDARD_STREAM in (target, removed)
    if (piped_in and sys.stdin.isatty()) or (piped_out and sys.stdout.isatty()):
        raise click.UsageError("- stands for a pipe, but there is a terminal at its other end.")
    make_job = functools.partial(
        FileJob, overwrite=overwrite, tracks=tracks, keep=tuple(map(parse_range, keep))
    )

    if sources[1:] or (source.is_dir() and not piped_in):
        if plot is not None or removed or piped_in or piped_out:
            raise click.UsageError("--plot, --removed and - are for one file, not for many.")
        from diffbuf.files.jobs.folder import enhance_folder

        if not enhance_folder(sources, target, suffix, make_job, settings, jobs, ray_address, quiet):
            sys.exit(1)
        return

    if ray_address is not None:
        raise click.UsageError("--ray shares out the files of a folder, but IN is one file.")
    target = target_of(source, output, suffix)
    if plot == "" and target == STANDARD_STREAM:
        raise click.UsageError("With -o -, --plot needs the name of a picture.")
    picture = None if plot is None else Path(plot or target.with_suffix(".png"))
    run_with_progress(make_job(source, target, removed=removed, plot=picture), settings, quiet)


class _Interrupt(KeyboardInterrupt, Exception):
    """Ctrl-C. While it reads a pipe, PyAV takes anything but an Exception for the end of the input."""


def _interrupt(*_: object) -> NoReturn:
    raise _Interrupt
