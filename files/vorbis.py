"""Encodes Vorbis with libsndfile, since PyAV's FFmpeg has no fit encoder."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from pathlib import Path
from tempfile import TemporaryFile

import av
import soundfile
from av.container import OutputContainer

from diffbuf.files.formats import unsupported
from diffbuf.files.padding import Packet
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


def add_vorbis(
    path: Path,
    folder: Path,
    output: OutputContainer,
    track: Recording,
    blocks: Iterable[Floats],
    stack: ExitStack,
) -> Iterator[Packet]:
    """Add ``blocks`` to ``output`` as a stream, and return its packets. They wait in a file in ``folder``."""
    rate, channels, frames = track.sample_rate, track.channels, 0
    # Of six channels, libvorbis keeps only the bass of one.
    if rate > _HIGHEST_RATE or (channels == 6 and not track.layout.name.startswith("5.1")):
        raise unsupported(path, track)
    file = stack.enter_context(TemporaryFile(dir=folder, buffering=0))  # noqa: SIM115
    failed = OSError(f"Cannot write {path}: not all of it reached the disk.")
    try:
        with soundfile.SoundFile(
            file.fileno(), "w", rate, channels, format="OGG", closefd=False, compression_level=_QUALITY_7
        ) as sound:
            for block in blocks:
                frames += block.shape[1]
                samples = block[_SPEAKER_ORDER.get(channels, slice(None))].T
                for start in range(0, len(samples), _FRAMES_PER_CALL):
                    sound.write(samples[start : start + _FRAMES_PER_CALL])
    except soundfile.LibsndfileError as error:
        file.write(b"\0")
        raise failed from error
    file.write(b"\0")  # libsndfile hides why a write fails, and mostly that it does
    file.truncate(file.tell() - 1)
    file.seek(0)
    encoded = stack.enter_context(av.open(file, "r", "ogg"))
    source = encoded.streams.audio[0]
    source.codec_context.options = {"flags2": "+skip_manual"}
    twin = output.add_stream_from_template(source)

    def packets() -> Iterator[Packet]:
        """Stamped by what they decode to, as FFmpeg's own stamps would change the length."""
        position = 0
        for number, packet in enumerate(encoded.demux(source)):
            if position < frames and packet.size:
                bare = av.Packet(bytes(packet))
                bare.duration = size = min(sum(frame.samples for frame in packet.decode()), frames - position)
                bare.pts = bare.dts = position if number else -size  # the first only primes the decoder
                bare.stream, bare.time_base = twin, packet.time_base
                position += size if number else 0
                yield bare
        if position < frames:
            raise failed

    return packets()
