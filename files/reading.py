"""Recordings in: any supported file or pipe as blocks of float32 samples.

libsndfile reads the files whose header states their length. FFmpeg (PyAV) reads what libsndfile
cannot or would cut short: M4A, MP3, pipes, and files that were joined or saved from a pipe.
"""

import os
import sys
import warnings
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from io import BufferedReader
from pathlib import Path
from typing import Any, cast

import av
import numpy as np
import soundfile
from numpy.typing import NDArray

from diffbuf.files.lengths import CountedPipe, is_open_ended_wav, logs_truncation, ogg_ending
from diffbuf.runtime.dsp.arrays import Floats

STANDARD_STREAM = Path("-")
BLOCK_SECONDS = 4.096  # 256 hops, so that a block is a whole number of the network's long calls
TAGS = ("title", "artist", "album", "date", "comment", "copyright", "genre", "tracknumber")
FFMPEG_TAGS = {tag: tag.removesuffix("number") for tag in TAGS}
FFMPEG_CODECS = {
    "PCM_U8": "pcm_u8",
    "PCM_16": "pcm_s16le",
    "PCM_24": "pcm_s24le",
    "PCM_32": "pcm_s32le",
    "FLOAT": "pcm_f32le",
    "DOUBLE": "pcm_f64le",
    "ULAW": "pcm_mulaw",
    "ALAW": "pcm_alaw",
}

_SNDFILE_SIGNATURES = (b"RIFF", b"RIFX", b"RF64", b"riff", b"FORM", b"fLaC", b"OggS", b"caff", b".snd")
# Without a list, FFmpeg would also follow playlists, and take text and pictures for video.
_FFMPEG_FORMATS = "wav,w64,aiff,au,caf,flac,ogg,mp3,aac,mov,matroska,asf,amr,nistsphere"
_PADDING = 4096  # frames by which a codec's last packet or a header's rounding can miss the length


@dataclass(frozen=True)
class Recording:
    """An open recording. ``blocks`` can be read once, and raises ValueError if the audio is damaged."""

    sample_rate: int
    channels: int
    frames: int | None
    """The length that the header states, if it does."""
    container: str | None
    subtype: str | None
    """libsndfile's names for the file format and the sample format, where it has them."""
    tags: dict[str, str]
    blocks: Iterator[Floats]


def is_pipe(path: Path) -> bool:
    """Whether ``path`` is a standard stream, a named pipe or a device: something to pass through once."""
    return path == STANDARD_STREAM or (path.exists() and not path.is_file() and not path.is_dir())


def native_path(path: Path) -> str | bytes:
    """``path`` for soundfile, which cannot itself encode a name that is not valid Unicode."""
    return str(path) if sys.platform == "win32" else os.fsencode(path)


@contextmanager
def open_recording(path: Path, block_seconds: float = BLOCK_SECONDS) -> Iterator[Recording]:
    """Open a file, or standard input for ``-``. The content decides the format, whatever the extension."""
    with ExitStack() as stack:
        if path == STANDARD_STREAM:
            name, file = "Standard input", cast(BufferedReader, sys.stdin.buffer)
        else:
            name, file = str(path), stack.enter_context(path.open("rb"))
        if not (head := file.peek(28)[:28]):
            raise ValueError(f"{name} is empty.")
        open_ended = is_open_ended_wav(head, os.fstat(file.fileno()).st_size)
        pipe = CountedPipe(file, head) if is_pipe(path) else None

        for_sndfile = head[:4] in _SNDFILE_SIGNATURES and not open_ended and not pipe
        if for_sndfile and head[:4] == b"OggS":
            whole, for_sndfile = ogg_ending(file)
            if not whole:
                raise _truncated(name)
        sound = None
        if for_sndfile:
            with suppress(soundfile.LibsndfileError):
                sound = stack.enter_context(soundfile.SoundFile(native_path(path)))
        if sound is not None and 0 < sound.frames < sys.maxsize:
            yield _from_sndfile(sound, name, block_seconds)
            return
        try:
            container = av.open(
                pipe or f"file:{path}",
                "r",
                options={"format_whitelist": _FFMPEG_FORMATS, "ignore_length": str(int(open_ended))},
                metadata_errors="replace",
            )
        except av.FFmpegError as error:
            raise ValueError(f"{name} is not audio in a known format, or is truncated.") from error
        yield _from_ffmpeg(stack.enter_context(container), name, block_seconds, open_ended, pipe)


def _block_frames(seconds: float, sample_rate: int, channels: int) -> int:
    """Beyond 48 kHz stereo, blocks get shorter rather than larger."""
    return round(seconds * min(sample_rate, 96000 / channels))


def _truncated(name: str) -> ValueError:
    return ValueError(f"{name} is truncated: it ends before its audio does.")


def _checked(blocks: Iterable[Floats], name: str, least_frames: int) -> Iterator[Floats]:
    frames = 0
    try:
        for block in blocks:
            frames += block.shape[1]
            yield block
    except (soundfile.LibsndfileError, av.FFmpegError) as error:
        raise ValueError(f"{name} is truncated or damaged: part of it cannot be decoded.") from error
    if frames < least_frames:
        raise _truncated(name)
    if frames == 0:
        raise ValueError(f"{name} holds no audio.")


def _from_sndfile(sound: soundfile.SoundFile, name: str, block_seconds: float) -> Recording:
    if logs_truncation(sound.extra_info):
        raise _truncated(name)

    def decode() -> Iterator[Floats]:
        size = _block_frames(block_seconds, sound.samplerate, sound.channels)
        while len(block := sound.read(size, "float32", always_2d=True)):
            yield block.T

    tags = {tag: text for tag in TAGS if (text := getattr(sound, tag))}
    blocks = _checked(decode(), name, sound.frames)
    return Recording(
        sound.samplerate, sound.channels, sound.frames, sound.format, sound.subtype, tags, blocks
    )


def _from_ffmpeg(
    container: av.container.InputContainer,
    name: str,
    block_seconds: float,
    open_ended: bool,
    pipe: CountedPipe | None,
) -> Recording:
    stream = container.streams.best("audio")
    if not isinstance(stream, av.AudioStream) or not (stream.codec_context and stream.rate and stream.format):
        raise ValueError(f"{name} holds no audio.")
    kind, codec = container.format.name.split(",")[0], stream.codec_context.name
    metadata = {key.lower(): text for key, text in (container.metadata | stream.metadata).items()}
    tags = {tag: metadata[key] for tag, key in FFMPEG_TAGS.items() if metadata.get(key)}

    subtype = {known: subtype for subtype, known in FFMPEG_CODECS.items()}.get(codec.replace("be", "le"))
    if codec in ("flac", "alac"):
        subtype = "PCM_16" if stream.format.bits <= 16 else "PCM_24"

    # Other durations are guesses from the bit rate. An MP3 starts late if it has a header with its length.
    stated = kind in ("mov", "wav", "flac") or (kind == "mp3" and stream.start_time)
    frames = None
    if stated and not open_ended and stream.duration and stream.time_base:
        frames = round(stream.duration * stream.time_base * stream.rate)

    pieces = _decode_mp3(stream, name, frames) if kind == "mp3" else _decode(stream, name, pipe)
    blocks = _gather(pieces, stream, block_seconds, frames if kind == "mov" else None)
    blocks = _checked(blocks, name, frames - _PADDING if frames and kind != "mp3" else 0)
    return Recording(
        stream.rate, stream.channels, frames, "M4A" if kind == "mov" else None, subtype, tags, blocks
    )


def _decode(stream: av.AudioStream, name: str, pipe: CountedPipe | None) -> Iterator[av.AudioFrame]:
    container = cast(av.container.InputContainer, stream.container)
    try:
        for packet in container.demux(stream):
            if packet.is_corrupt and container.format.name == "caf":
                raise _truncated(name)
            yield from packet.decode()
    except av.InvalidDataError as error:
        if pipe and "m4a" in container.format.name:
            raise ValueError(f"{name} is an M4A that cannot be read from a pipe. Name the file.") from error
        raise
    if pipe and pipe.ended_early:
        raise _truncated(name)


def _decode_mp3(stream: av.AudioStream, name: str, frames: int | None) -> Iterator[av.AudioFrame]:
    """MP3 files get joined end to end, which leaves tags between the frames and a false length."""
    size = decoded = 0
    for packet in cast(av.container.InputContainer, stream.container).demux(stream):
        size += packet.size
        try:
            for frame in packet.decode():
                decoded += frame.samples
                yield frame
        except av.InvalidDataError:
            warnings.warn(f"{name} has data that is not audio between its frames.", stacklevel=1)
    # FFmpeg derives a joined file's length from its bytes, so a cut must show in those too.
    by_size = 8 * size * stream.rate / stream.bit_rate if stream.bit_rate else 0
    if frames and max(decoded, 1.001 * by_size) < frames - _PADDING:
        raise _truncated(name)


def _gather(
    pieces: Iterable[av.AudioFrame], stream: av.AudioStream, block_seconds: float, frames: int | None
) -> Iterator[Floats]:
    """Join a decoder's small frames, and drop what pads the last one beyond ``frames``."""
    interleave = av.AudioResampler("flt", stream.layout, stream.rate)
    channels, size = stream.channels, _block_frames(block_seconds, stream.rate, stream.channels)
    held: list[NDArray[Any]] = []
    start = end = 0
    for piece in pieces:
        for frame in interleave.resample(piece):
            if end - start >= size:
                yield np.concatenate(held).T
                held, start = [], end
            held.append(frame.to_ndarray().reshape(-1, channels))
            end += frame.samples
    if frames and end - _PADDING < frames < end:
        end = max(frames, start)
    if held:
        yield np.concatenate(held)[: end - start].T
