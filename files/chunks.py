"""The chunks of WAV, Wave64, AIFF and CAF files, and the top-level boxes of MP4."""

import re
import struct
from collections.abc import Iterator
from mmap import mmap
from typing import BinaryIO, NamedTuple

AUDIO_CHUNKS = (b"data", b"SSND", b"mdat")


class Style(NamedTuple):
    first: int
    """The offset of the first chunk."""
    header: struct.Struct
    alignment: int = 2
    counts_header: bool = False


class Chunk(NamedTuple):
    name: bytes
    start: int
    body: int
    end: int


RIFF = Style(12, struct.Struct("<4sI"))
AIFF = Style(12, struct.Struct(">4sI"))
W64 = Style(40, struct.Struct("<4s12xQ"), 8, True)
CAF = Style(8, struct.Struct(">4sQ"), 1)
MP4 = Style(0, struct.Struct(">I4s"), 1, True)
_STYLES = {
    rb"(RIFF|RF64|BW64)....WAVE": RIFF,
    rb"FORM....AIF|RIFX": AIFF,
    rb"riff\x2e\x91": W64,
    b"caff\0\1": CAF,
    rb"....ftyp": MP4,
}


def read_at(file: BinaryIO, offset: int, size: int) -> bytes:
    file.seek(offset)
    return file.read(size)


def set_end(file: BinaryIO | mmap, style: Style, body: int, end: int) -> None:
    """Rewrite the size of the chunk whose body starts at ``body``, so that it reaches ``end``."""
    width = 4 if style.header.size == 8 else 8
    size = end - body + style.counts_header * style.header.size
    file.seek(body - width)
    file.write(style.header.pack(b"", min(size, 256**width - 1))[-width:])


def style_of(head: bytes) -> Style | None:
    """How the chunks are laid out in a file that begins with ``head``, if it has any."""
    return next((style for start, style in _STYLES.items() if re.match(start, head, re.DOTALL)), None)


def walk_chunks(file: BinaryIO, style: Style, start: int, end: int) -> Iterator[Chunk]:
    """The chunks of the file at ``start``, up to junk or another file. Only audio may pass ``end``."""
    at = start + style.first
    while (body := at + style.header.size) <= end:
        head = read_at(file, at, 24)
        name, size = style.header.unpack_from(head)[:: -1 if style is MP4 else 1]
        if style is MP4 and size < 8:  # 1 stands for a 64-bit size, and 0 for the rest of the file
            size = int.from_bytes(head[8:16]) if size else end - at
        elif name == b"data" and read_at(file, start + 12, 4) == b"ds64":
            size = int.from_bytes(read_at(file, start + 28, 8), "little")
        stop = max(body, size + (at if style.counts_header else body))
        is_chunk = re.fullmatch(rb"[ -~]{4}", name) and (stop <= end or name in AUDIO_CHUNKS)
        if not is_chunk or (at > start and style_of(head)):
            return
        yield Chunk(name, at, body, stop)
        at = stop + (start - stop) % style.alignment
