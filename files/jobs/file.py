"""The per-file job, which scripts, single files, folders and clusters share."""

import functools
import os
import stat
import sys
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from itertools import combinations
from pathlib import Path

from diffbuf.files.containers import STANDARD_STREAM, audio_tracks, is_pipe, name_of
from diffbuf.files.formats import format_of
from diffbuf.files.jobs.keeping import beside_input, check_ranges, keeping
from diffbuf.files.jobs.plot import PICTURES, Spectrogram, draw
from diffbuf.files.jobs.removed import Removed
from diffbuf.files.reading import BLOCK_SECONDS, Recording, open_recording
from diffbuf.files.writing import destination, write_tracks
from diffbuf.runtime import Enhancer
from diffbuf.runtime.audio import check_channels, check_rate, peak_of
from diffbuf.runtime.dsp.arrays import Floats

Cleaner = Callable[[Recording, Iterator[Floats]], Iterator[Floats]]
"""Takes a track and its blocks, and gives the cleaned ones."""
Progress = Callable[[float, float | None], None]


def enhance_file(
    source: str | os.PathLike[str],
    target: str | os.PathLike[str],
    enhancer: Enhancer | None = None,
    *,
    overwrite: bool = False,
    tracks: Iterable[int] = (),
    keep: Iterable[tuple[float, float]] = (),
    removed: str | os.PathLike[str] | None = None,
    plot: str | os.PathLike[str] | None = None,
    on_progress: Progress | None = None,
) -> None:
    """Clean a recording or the sound of a video, in constant memory.

    The outputs appear whole or not at all.

    Args:
        source: The file to read, in any format that FFmpeg decodes. It is never changed.
        target: The file to write. Its extension sets the format.
        enhancer: By default a new ``Enhancer(offline=True)``. For many files, make one and pass it to each.
        overwrite: Replace outputs that exist.
        tracks: The audio tracks to clean, counted from 1. By default all.
        keep: Ranges to leave untouched, as ``(start, end)`` in seconds. An end may be ``math.inf``.
        removed: A file for what was taken out.
        plot: A PNG, JPEG, SVG or PDF file for spectrograms before and after.
        on_progress: Gets the seconds of audio that are done, and an estimate of all or None.

    Raises:
        FileExistsError: An output exists, and ``overwrite`` is false.
        ValueError: The source is not whole, or the target's format cannot hold it.
        OSError: A file cannot be read or written.
    """
    extras = (None if path is None else Path(path) for path in (removed, plot))
    job = FileJob(Path(source), Path(target), overwrite, tuple(tracks), tuple(keep), *extras)
    job.check()
    job.run(cleaner(enhancer or Enhancer(offline=True)), on_progress)


def cleaner(enhancer: Enhancer) -> Cleaner:
    def clean(track: Recording, blocks: Iterator[Floats]) -> Iterator[Floats]:
        peak = None
        if enhancer.needs_peak and not is_pipe(track.path):
            number = audio_tracks(track.container).index(track.stream) + 1
            with open_recording(track.path, number) as again:
                peak = max(map(peak_of, again.blocks))
        return enhancer.enhance_blocks(blocks, track.sample_rate, track.channels, peak)

    return clean


@dataclass(frozen=True)
class FileJob:
    """What to make of one file. The fields are ``enhance_file``'s arguments; a path may also be a pipe."""

    source: Path
    target: Path
    overwrite: bool = False
    tracks: tuple[int, ...] = ()
    keep: tuple[tuple[float, float], ...] = ()
    removed: Path | None = None
    plot: Path | None = None

    @property
    def outputs(self) -> list[Path]:
        return [path for path in (self.target, self.removed, self.plot) if path]

    def check(self) -> None:
        """Refuse, before any work is done, what should not or could not be written."""
        check_ranges(self.keep)
        if self.plot and (
            self.plot.suffix.lower() not in PICTURES or is_pipe(self.plot) or not self.plot.parent.is_dir()
        ):
            raise ValueError(
                f"Cannot draw {self.plot}: name a {', '.join(PICTURES)} file in an existing folder."
            )
        for path in self.outputs:
            _check_target(self.source, path, self.overwrite)
            if path is not self.plot:
                format_of(path)
        for one, other in combinations(self.outputs, 2):
            if os.path.realpath(one).casefold() == os.path.realpath(other).casefold():
                raise ValueError(f"{one} and {other} would share a file. Name them apart.")

    def run(
        self,
        clean: Cleaner,
        on_progress: Progress | None = None,
        on_written: Callable[[Path], None] | None = None,
    ) -> None:
        """Write the outputs. ``on_written`` gets the target's scratch file, just before it takes its name."""
        with ExitStack() as outputs:
            scratch = {path: outputs.enter_context(destination(path)) for path in self.outputs}
            with ExitStack() as inputs:
                self._write(self._open_tracks(inputs), clean, scratch, inputs, on_progress)
            self.check()  # an output may have appeared meanwhile
            if on_written:
                on_written(scratch[self.target])

    def _open_tracks(self, stack: ExitStack) -> list[Recording]:
        # Longer blocks keep several cores, or a GPU, busy. A pipe's reader would wait too long for them.
        block_seconds = BLOCK_SECONDS * (1 if is_pipe(self.source) else 2)
        numbers, name = sorted(set(self.tracks)), name_of(self.source)
        first = stack.enter_context(open_recording(self.source, min(numbers, default=1), block_seconds))
        count = len(audio_tracks(first.container))
        if count < len(first.container.streams.audio):
            warnings.warn(
                f"{name} has an audio track that cannot be decoded, which is left out.", stacklevel=1
            )
        numbers = numbers or list(range(1, count + 1))
        if numbers[1:] and (
            self.removed or self.plot or not first.parts or not format_of(self.target).holds_tracks
        ):
            limit = "a pipe gives" if not first.parts else f"{self.removed or self.plot or self.target} takes"
            raise ValueError(f"{name} has {count} audio tracks, and {limit} one. Choose it with --track.")
        others = [stack.enter_context(open_recording(self.source, n, block_seconds)) for n in numbers[1:]]
        for track in (first, *others):
            check_rate(track.sample_rate)
            check_channels(track.channels)
        return [first, *others]

    def _write(
        self,
        tracks: Sequence[Recording],
        clean: Cleaner,
        scratch: dict[Path, Path],
        stack: ExitStack,
        on_progress: Progress | None,
    ) -> None:
        first = tracks[0]
        removed = self.removed and stack.enter_context(Removed(self.removed, scratch[self.removed], first))
        spectrograms = [Spectrogram(first.sample_rate) for _ in range(2 * bool(self.plot))]

        def cleaned(track: Recording) -> Iterator[Floats]:
            if not (self.keep or removed or spectrograms):
                yield from clean(track, track.blocks)
                return
            pairs = beside_input(track.blocks, functools.partial(clean, track))
            for pair in keeping(pairs, self.keep, track.sample_rate):
                if removed:
                    removed.add(pair[0] - pair[1])
                for spectrogram, block in zip(spectrograms, pair, strict=False):
                    spectrogram.add(block)
                yield pair[1]

        def reported(blocks: Iterator[Floats]) -> Iterator[Floats]:
            frames = 0
            for block in blocks:
                frames += block.shape[1]
                if on_progress:
                    on_progress(frames / first.sample_rate, first.stated_seconds)
                yield block

        results = [replace(t, blocks=reported(cleaned(t)) if t is first else cleaned(t)) for t in tracks]
        write_tracks(self.target, scratch[self.target], results)
        if removed:
            removed.write()
        if self.plot:
            draw(spectrograms[0], spectrograms[1], self.plot, scratch[self.plot])


def _check_target(source: Path, target: Path, overwrite: bool) -> None:
    """Raise unless writing ``target`` would lose nothing that the user wants to keep."""
    if target == STANDARD_STREAM or target.exists():
        written = os.fstat(sys.stdout.fileno()) if target == STANDARD_STREAM else target.stat()
        read = os.fstat(sys.stdin.fileno()) if source == STANDARD_STREAM else source.stat()
        if os.path.samestat(read, written) and stat.S_ISREG(read.st_mode):
            raise ValueError(f"{target} is the input, which is never overwritten. Choose another output.")
    if not overwrite and not is_pipe(target) and os.path.lexists(target):
        raise FileExistsError(f"{target} exists. Pass --overwrite to replace it.")
