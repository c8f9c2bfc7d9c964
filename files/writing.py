"""Recordings out: blocks of samples to a file or pipe, in the input's sample format where that fits.

libsndfile writes the files. FFmpeg (PyAV) writes M4A, MP3 (where libsndfile garbles tags), and
WAV that goes into a pipe or may pass 4 GB.
"""

import struct
import sys
import warnings
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, cast

import av
import numpy as np
import soundfile
from numpy.typing import NDArray

from diffbuf.files.reading import (
    FFMPEG_CODECS,
    FFMPEG_TAGS,
    STANDARD_STREAM,
    Recording,
    is_pipe,
    native_path,
    open_recording,
)
from diffbuf.runtime.atomic import atomic_path

CONTAINERS = {
    ".wav": "WAV",
    ".wave": "WAV",
    ".bwf": "WAV",
    ".rf64": "RF64",
    ".w64": "W64",
    ".flac": "FLAC",
    ".aif": "AIFF",
    ".aiff": "AIFF",
    ".aifc": "AIFF",
    ".caf": "CAF",
    ".au": "AU",
    ".ogg": "OGG",
    ".oga": "OGG",
    ".opus": "OPUS",
    ".mp3": "MP3",
    ".m4a": "M4A",
    ".m4b": "M4A",
}
MAX_32_BIT_BYTES = 2**32 - 2**20  # what a WAV or AIFF header can count, less room for tags

_BITS = {
    **{"PCM_U8": 8, "PCM_S8": 8, "PCM_16": 16, "PCM_24": 24, "PCM_32": 32},
    **{"ULAW": 16, "ALAW": 16, "FLOAT": 32, "DOUBLE": 64},
}
_LONGEST_TAG = 8000  # bytes; a much longer one makes libsndfile write a broken header
_NEAREST = {"PCM_U8": "PCM_S8", "PCM_S8": "PCM_U8", "PCM_32": "PCM_24", "FLOAT": "PCM_24", "DOUBLE": "PCM_24"}


def container_of(path: Path) -> str:
    """The file format that the name asks for."""
    if is_pipe(path):
        return "WAV"
    if path.suffix.lower() not in CONTAINERS:
        raise ValueError(f"Cannot write {path}: give it one of the extensions {' '.join(CONTAINERS)}.")
    return CONTAINERS[path.suffix.lower()]


def write_recording(path: Path, recording: Recording) -> None:
    """Write all of ``recording``. A file appears whole or not at all; ``-`` is standard output."""
    container, subtype = _choose_format(container_of(path), recording)
    recording = replace(recording, container=container, subtype=subtype)
    if is_pipe(path):
        _write_ffmpeg(
            f"pipe:{sys.stdout.fileno()}" if path == STANDARD_STREAM else f"file:{path}", path, recording
        )
        return
    frame_bytes = recording.channels * _BITS.get(subtype, 0) // 8
    may_be_huge = recording.frames is None or recording.frames * frame_bytes > MAX_32_BIT_BYTES
    with atomic_path(path) as scratch:
        if container in ("M4A", "MP3") or (container in ("WAV", "WAVEX") and may_be_huge):
            _write_ffmpeg(f"file:{scratch}", path, recording)
        else:
            most_frames = (
                MAX_32_BIT_BYTES // frame_bytes if container in ("AIFF", "WAV", "WAVEX") else sys.maxsize
            )
            _write_sndfile(scratch, path, recording, most_frames)


def _choose_format(container: str, source: Recording) -> tuple[str, str]:
    if container == "M4A":
        lossless = source.container == "M4A" and source.subtype in ("PCM_16", "PCM_24")
        return container, str(source.subtype) if lossless else "AAC"
    if container == "MP3":
        return container, "MPEG_LAYER_III"
    if container in ("OGG", "OPUS"):
        return "OGG", "OPUS" if "OPUS" in (container, source.subtype) else "VORBIS"
    if container == "WAV" and source.container in ("WAVEX", "RF64"):
        container = source.container
    # Lossy and ADPCM input becomes 16-bit PCM: their blocks would change the length.
    for subtype in (source.subtype, _NEAREST.get(source.subtype or "")):
        if subtype in _BITS and soundfile.check_format(container, subtype):
            return container, subtype
    return container, "PCM_16"


def _samples(recording: Recording, path: Path) -> Iterator[NDArray[np.floating]]:
    """The blocks as (frames, channels), rounded and saturated, since encoders truncate and some wrap."""
    blocks = (block.T for block in recording.blocks if block.size)
    if recording.subtype in ("FLOAT", "DOUBLE"):
        yield from blocks
        return
    full_scale = 2.0 ** (_BITS.get(recording.subtype or "", 24) - 1)
    clipped = 0
    for block in blocks:
        steps = np.rint(block.astype(np.float64) * full_scale)
        clipped += int(np.count_nonzero(np.abs(steps) > full_scale))
        yield steps.clip(-full_scale, full_scale - 1) / full_scale
    if clipped:
        warnings.warn(
            f"{path}: {clipped} samples were clipped at full scale. Lower the input's level to avoid that.",
            stacklevel=1,
        )


def _unsupported(path: Path, recording: Recording) -> ValueError:
    return ValueError(
        f"Cannot write {path}: this format does not hold {recording.channels}-channel audio "
        f"at {recording.sample_rate} Hz. Choose .wav."
    )


def _write_sndfile(scratch: Path, path: Path, recording: Recording, most_frames: int) -> None:
    too_long = ValueError(f"Cannot write {path}: this format ends at 4 GB. Choose .rf64 or .flac.")
    if (recording.frames or 0) > most_frames:
        raise too_long
    try:
        sound = soundfile.SoundFile(
            native_path(scratch),
            "w",
            recording.sample_rate,
            recording.channels,
            recording.subtype,
            format=recording.container,
            compression_level=0.3 if recording.subtype == "VORBIS" else None,  # quality 7
        )
    except soundfile.LibsndfileError as error:
        _check_room(scratch, path)
        raise _unsupported(path, recording) from error

    frames = 0
    try:
        with sound:
            if recording.container not in ("W64", "AU"):  # these have no tags
                for tag, text in recording.tags.items():
                    if len(text.encode()) <= _LONGEST_TAG:
                        setattr(sound, tag, text)
            for samples in _samples(recording, path):
                if (frames := frames + len(samples)) > most_frames:
                    raise too_long
                sound.write(samples)
    except soundfile.LibsndfileError as error:
        _check_room(scratch, path)
        raise OSError(f"Cannot write {path}: {error.error_string}") from error

    # libsndfile does not report a write that fails inside an encoder or while closing.
    _check_room(scratch, path)
    with suppress(ValueError), open_recording(scratch) as written:
        if sum(block.shape[1] for block in written.blocks) >= frames:
            return
    raise OSError(f"Cannot write {path}: not all of it reached the disk.")


def _check_room(scratch: Path, path: Path) -> None:
    """Raise the system's reason, which libsndfile hides, if the file cannot grow."""
    try:
        with scratch.open("ab", buffering=0) as file:
            file.write(b"\0")
            file.truncate(file.tell() - 1)
    except OSError as error:
        raise OSError(f"Cannot write {path}: {error.strerror}.") from error


def _write_ffmpeg(url: str, path: Path, recording: Recording) -> None:
    rate, channels = recording.sample_rate, recording.channels
    if recording.container == "M4A":
        # A time scale of one tick a sample keeps the length exact.
        muxer, options = "ipod", {"movie_timescale": str(rate)}
        codec = "aac" if recording.subtype == "AAC" else "alac"
    elif recording.container == "MP3":
        muxer, codec, options = "mp3", "libmp3lame", {"id3v2_version": "3"}
    else:
        muxer, codec = "wav", FFMPEG_CODECS[recording.subtype or ""]
        options = {"rf64": "never" if is_pipe(path) else "auto"}
    layout = av.AudioLayout(f"{channels}c" if channels <= 8 else f"{channels} channels")
    try:
        with av.open(url, "w", muxer, container_options=options) as container:
            container.metadata.update({FFMPEG_TAGS[tag]: text for tag, text in recording.tags.items()})
            stream = cast(av.AudioStream, container.add_stream(codec, rate, layout=layout))
            if codec in ("aac", "libmp3lame"):
                stream.bit_rate = min(96_000, 4 * rate) * channels
            elif codec == "alac":
                stream.format = av.AudioFormat("s16p" if recording.subtype == "PCM_16" else "s32p")
            container.start_encoding()
            frames = 0
            for samples in _samples(recording, path):
                interleaved: Any = samples.astype(np.float64, copy=False).reshape(1, -1)
                frame = av.AudioFrame.from_ndarray(interleaved, "dbl", layout)
                frame.sample_rate, frame.pts = rate, frames
                frames += len(samples)
                container.mux(stream.encode(frame))
            packets = stream.encode(None)
            if muxer == "mp3":
                _total_the_padding(packets)
            container.mux(packets)
    except av.FFmpegError as error:
        if isinstance(error, OSError):
            raise OSError(f"Cannot write {path}: {error.strerror}.") from error
        raise _unsupported(path, recording) from error


def _total_the_padding(packets: Sequence["av.Packet[Any]"]) -> None:
    """The end's padding can span two packets, but FFmpeg's MP3 header counts only the last one's."""
    notes = [packet.get_sidedata("skip_samples") for packet in packets if packet.has_sidedata("skip_samples")]
    if len(notes) > 1:
        notes[-1].update(
            struct.pack("<4xI2x", sum(struct.unpack("<4xI2x", bytes(note))[0] for note in notes))
        )
        packets[-1].set_sidedata(notes[-1])
