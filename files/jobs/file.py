"""The per-file job, which single files, folders and clusters share."""

import os
import stat
import sys
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from pathlib import Path

from diffbuf.files.jobs.plot import Spectrogram, draw
from diffbuf.files.reading import BLOCK_SECONDS, STANDARD_STREAM, is_pipe, open_recording
from diffbuf.files.writing import container_of, write_recording
from diffbuf.runtime import Enhancer
from diffbuf.runtime.audio import peak_of
from diffbuf.runtime.dsp.arrays import Floats

PICTURES = (".png", ".jpg", ".jpeg", ".svg", ".pdf")


def check_target(source: Path, target: Path, overwrite: bool) -> None:
    """Raise unless writing ``target`` would lose nothing that the user wants to keep."""
    if target == STANDARD_STREAM or target.exists():
        written = os.fstat(sys.stdout.fileno()) if target == STANDARD_STREAM else target.stat()
        read = os.fstat(sys.stdin.fileno()) if source == STANDARD_STREAM else source.stat()
        if os.path.samestat(read, written) and stat.S_ISREG(read.st_mode):
            raise ValueError(f"{target} is the input, which is never overwritten. Choose another output.")
    if not overwrite and not is_pipe(target) and os.path.lexists(target):
        raise FileExistsError(f"{target} exists. Pass --overwrite to replace it.")


def check_outputs(source: Path, target: Path, plot: Path | None, overwrite: bool) -> None:
    """Refuse, before any work is done, what ``enhance_file`` should not or could not write."""
    check_target(source, target, overwrite)
    container_of(target)
    if plot is not None:
        if plot.suffix.lower() not in PICTURES or is_pipe(plot) or not plot.parent.is_dir():
            raise ValueError(f"Cannot draw {plot}: name a {', '.join(PICTURES)} file in an existing folder.")
        check_target(source, plot, overwrite)


def enhance_file(
    enhancer: Enhancer,
    source: Path,
    target: Path,
    plot: Path | None = None,
    on_progress: Callable[[float, float | None], None] = lambda done, total: None,
) -> None:
    """Clean ``source`` into ``target`` in constant memory, and draw both if ``plot`` names a picture.

    ``on_progress`` gets the seconds of audio that are done, and their total where that is known.
    """
    peak = None
    if enhancer.needs_peak and not is_pipe(source):
        with open_recording(source) as recording:
            peak = max(peak_of(block) for block in recording.blocks)

    # Longer blocks keep several cores, or a GPU, busy. A pipe's reader would wait too long for them.
    with open_recording(source, BLOCK_SECONDS * (1 if is_pipe(source) else 2)) as recording:
        rate, blocks = recording.sample_rate, recording.blocks
        total = recording.frames and recording.frames / rate

        def reported(blocks: Iterable[Floats]) -> Iterator[Floats]:
            frames = 0
            for block in blocks:
                frames += block.shape[1]
                on_progress(frames / rate, total)
                yield block

        if plot:
            before, after = Spectrogram(rate), Spectrogram(rate)
            blocks = before.watch(blocks)
        blocks = enhancer.enhance_blocks(blocks, rate, recording.channels, peak)
        if plot:
            blocks = after.watch(blocks)
        write_recording(target, replace(recording, blocks=reported(blocks)))
    if plot:
        draw(before, after, plot)
