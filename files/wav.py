"""Writes WAV, with every chunk of metadata that came in. No library carries those over unchanged."""

import struct
from collections.abc import Iterable
from pathlib import Path
from typing import BinaryIO

from diffbuf.files.broadcast import chunk, describing_chunks
from diffbuf.files.chunks import RIFF
from diffbuf.files.containers import is_pipe
from diffbuf.files.metadata import own_chunks
from diffbuf.files.reading import Recording

MAX_32_BIT_BYTES = 2**32 - 2**20  # what a WAV or AIFF header can count, less room for tags

_UNKNOWN = 2**32 - 1
_SPEAKERS = (  # in the order of the mask's bits
    *("FL", "FR", "FC", "LFE", "BL", "BR", "FLC", "FRC", "BC", "SL", "SR"),
    *("TC", "TFL", "TFC", "TFR", "TBL", "TBC", "TBR"),
)
_GUID_END = bytes.fromhex("000000001000800000aa00389b71")
# Sizes, padding, and summaries of the old samples.
_OUTDATED = (
    b"fmt ",
    b"data",
    b"fact",
    b"ds64",
    b"JUNK",
    b"junk",
    b"PAD ",
    b"FLLR",
    b"PEAK",
    b"levl",
    b"MD5 ",
)


def too_long(path: Path) -> ValueError:
    return ValueError(f"Cannot write {path}: this format ends at 4 GB. Choose .rf64 or .flac.")


def write_wav(
    path: Path, file: BinaryIO, recording: Recording, codec: str, data: Iterable[memoryview]
) -> None:
    """Write the encoded ``data`` of ``recording``. Its sizes stay open in a pipe."""
    own = list(own_chunks(recording, RIFF))
    form = _format_chunk(recording, codec, own)
    frame_bytes = int.from_bytes(form[20:22], "little")
    kept = [whole for whole in own if whole[:4] not in _OUTDATED] if own else describing_chunks(recording)

    unfinished = any(part.unfinished for part in recording.parts)
    always_64 = path.suffix.lower() == ".rf64" or (not unfinished and any(c[:4] == b"ds64" for c in own))
    # Room for RF64's sizes is left only if it may be needed: the simplest programs expect a plain header.
    estimate = (recording.stated_seconds or _UNKNOWN) * recording.sample_rate * frame_bytes
    may_grow = always_64 or unfinished or 4 * estimate > MAX_32_BIT_BYTES

    def header(size: int | None) -> bytes:
        frames = _UNKNOWN if size is None else size // frame_bytes
        fact = b"" if codec[4] in "su" else chunk(b"fact", struct.pack("<I", min(frames, _UNKNOWN)))
        body = b"".join([form, fact, *kept, b"data"])
        if size is None:
            return b"RIFF\xff\xff\xff\xffWAVE" + body + b"\xff\xff\xff\xff"
        total = 44 + len(body) + size + size % 2
        if may_grow and (always_64 or total > MAX_32_BIT_BYTES):
            sizes = chunk(b"ds64", struct.pack("<3QI", total, size, frames, 0))
            # libsndfile knows of no padding in RF64, so each chunk is made to count its own.
            body = b"".join([form, fact, *(chunk(whole[:4], whole[8:]) for whole in kept), b"data"])
            return b"RF64\xff\xff\xff\xffWAVE" + sizes + body + b"\xff\xff\xff\xff"
        if total > MAX_32_BIT_BYTES:
            raise too_long(path)
        room = chunk(b"JUNK", bytes(28)) if may_grow else b""
        return (
            b"RIFF"
            + struct.pack("<I", total - 36 + len(room))
            + b"WAVE"
            + room
            + body
            + struct.pack("<I", size)
        )

    seekable = not is_pipe(path)
    file.write(header(0 if seekable else None))
    size = 0
    for piece in data:
        size += file.write(piece)
        file.flush()
    if seekable:
        file.write(bytes(size % 2))
        file.seek(0)
        file.write(header(size))


def _format_chunk(recording: Recording, codec: str, own: list[bytes]) -> bytes:
    """The source's own, with its speaker mask, if it still fits. Otherwise a new one."""
    kind, rate, channels = codec[4:].removesuffix("le"), recording.sample_rate, recording.channels
    tag = {"mulaw": 7, "alaw": 6, "f32": 3, "f64": 3}.get(kind, 1)
    width = 1 if kind.endswith("law") else int(kind[1:]) // 8
    fields = struct.pack("<HIIHH", channels, rate, rate * channels * width, channels * width, 8 * width)
    for whole in own:
        if whole[:4] == b"fmt " and whole[10:24] == fields and codec == recording.stream.codec_context.name:
            return whole
    names = [channel.name for channel in recording.layout.channels]
    if recording.layout.name in ("mono", "stereo") or names != [name for name in _SPEAKERS if name in names]:
        return chunk(b"fmt ", struct.pack("<H", tag) + fields + (b"" if tag == 1 else bytes(2)))
    mask = sum(1 << _SPEAKERS.index(name) for name in names)
    return chunk(b"fmt ", b"\xfe\xff" + fields + struct.pack("<HHIH", 22, 8 * width, mask, tag) + _GUID_END)
