"""Encodes Vorbis with libsndfile, since PyAV's FFmpeg has no fit encoder."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryFile

import av
import soundfile
from av.container import InputContainer

from diffbuf.files.formats import unsupported
from diffbuf.files.reading import Recording
from diffbuf.runtime.dsp.arrays import Floats

# libvorbis crashes on a higher rate, and keeps all that one call gives it on the stack.
_HIGHEST_RATE = 200_000
_FRAMES_PER_CALL = 4096
_QUALITY_7 = 0.3
_SPEAKER_ORDER = {
    3: [0, 2, 1],
    5: [0, 2, 1, 3, 4],
    6: [0, 2, 1, 4, 5, 3],
    7: [0, 2, 1, 5, 6, 4, 3],
    8: [0, 2, 1, 6, 7, 4, 5, 3],
}


@contextmanager
def encoded_vorbis(
    path: Path, folder: Path, recording: Recording, blocks: Iterable[Floats]
) -> Iterator[InputContainer]:
    """``blocks`` as a bare Ogg file in ``folder``, open for its packets to be copied to ``path``."""
    rate, channels, frames = recording.sample_rate, recording.channels, 0
    if rate > _HIGHEST_RATE:
        raise unsupported(path, recording)
    with TemporaryFile(dir=folder, buffering=0) as file:
        with (
            suppress(soundfile.LibsndfileError),
            soundfile.SoundFile(
                file.fileno(), "w", rate, channels, format="OGG", closefd=False, compression_level=_QUALITY_7
            ) as sound,
        ):
            for block in blocks:
                frames += block.shape[1]
                samples = block[_SPEAKER_ORDER.get(channels, slice(None))].T
                for start in range(0, len(samples), _FRAMES_PER_CALL):
                    sound.write(samples[start : start + _FRAMES_PER_CALL])
        # libsndfile hides a write that fails. One of our own gives the system's reason.
        file.write(b"\0")
        file.truncate(file.tell() - 1)
        file.seek(0)
        with av.open(file, "r", "ogg") as container:
            if next(iter(blocks), None) is not None or container.streams.audio[0].duration != frames:
                raise OSError(f"Cannot write {path}: not all of it reached the disk.")
            yield container
