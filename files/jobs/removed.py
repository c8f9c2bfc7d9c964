"""The file of what was taken out. Its samples wait on disk while the cleaned file is written."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryFile
from typing import Self

import numpy as np

from diffbuf.files.containers import is_pipe
from diffbuf.files.reading import Recording
from diffbuf.files.writing import write_tracks
from diffbuf.runtime.atomic import naming_errors
from diffbuf.runtime.dsp.arrays import Floats

_BLOCK_FRAMES = 2**16


class Removed:
    """Gathers what was removed from ``track``, for ``scratch``, the destination of ``path``."""

    def __init__(self, path: Path, scratch: Path, track: Recording) -> None:
        self._path, self._scratch, self._track = path, scratch, track
        if not is_pipe(path):  # a format that cannot hold the track should fail now, not after the work
            self._write(iter([np.zeros((track.channels, 1), np.float32)]))

    def __enter__(self) -> Self:
        self._samples = TemporaryFile(dir=None if is_pipe(self._path) else self._scratch.parent)
        return self

    def __exit__(self, *_: object) -> None:
        self._samples.close()

    def add(self, block: Floats) -> None:
        with naming_errors(self._path):
            self._samples.write(block.T.tobytes())

    def write(self) -> None:
        self._samples.seek(0)
        channels = self._track.channels
        pieces = iter(lambda: self._samples.read(4 * channels * _BLOCK_FRAMES), b"")
        self._write(np.frombuffer(piece, np.float32).reshape(-1, channels).T for piece in pieces)

    def _write(self, blocks: Iterator[Floats]) -> None:
        write_tracks(self._path, self._scratch, [replace(self._track, blocks=blocks)], copy_others=False)
