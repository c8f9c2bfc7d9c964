"""Whether a file is whole, unfinished, truncated, or several files joined end to end.

Decoders stop at the length in the first header, or at a cut, without a word. Only the bytes can tell.
"""

import re
from pathlib import Path
from typing import BinaryIO, NamedTuple

from diffbuf.files.chunks import AUDIO_CHUNKS, MP4, RIFF, Chunk, Style, read_at, style_of, walk_chunks

_FIRST_BYTES = {b"fLaC": rb"fLaC[\0\x80]\0\0\x22", b"OggS": b"OggS\0\2"}
_MP3_FRAME = rb"\xff[\xe2\xe3\xf2\xf3\xfa\xfb]"
_ID3_TAG = rb"ID3[\x02-\x04]\0[\0\x80][\0-\x7f]{4}[A-Z]{2}"
_BEFORE_NEXT_FILE = rb"(TAG.{125})?(?=ID3|%b|\x1aE\xdf\xa3)" % _MP3_FRAME  # an MP3 or a Matroska file
_SLACK_BYTES = 512  # of padding, or of a header that miscounts
_SCAN_BYTES = 2**20


class Part(NamedTuple):
    """The bytes of one file. Most files are a single part."""

    start: int
    end: int
    truncated: bool = False
    unfinished: Chunk | None = None
    """The audio chunk, if its size was never filled in and it runs to the end."""


def is_placeholder(size: int) -> bool:
    """Whether a size is what a writer that cannot seek puts: nearly 2 or 4 GiB, or far more."""
    return size >= 2**62 or any(abs(size - usual) <= 2**16 for usual in (0x7F000000, 2**31, 2**32))


def find_parts(path: Path) -> list[Part]:
    parts: list[Part] = []
    with path.open("rb") as file:
        size = path.stat().st_size
        while not parts or parts[-1].end < size:
            parts.append(_part_at(file, parts[-1].end if parts else 0, size))
    return parts


def _part_at(file: BinaryIO, start: int, size: int) -> Part:
    body = start
    while (head := read_at(file, body, 128)).startswith(b"ID3"):
        body += 10 + sum(byte << 7 * place for place, byte in enumerate(reversed(head[6:10])))
    if style := style_of(head):
        end, truncated, unfinished = _chunked(file, style, body, size)[1:]
        # Only a WAV can be read past its size if other files come before it.
        return Part(start, end, truncated or bool(unfinished and start and style is not RIFF), unfinished)
    if head[:4] in _FIRST_BYTES:
        end = _search(file, _FIRST_BYTES[head[:4]], body + _SLACK_BYTES, size)
        return Part(start, end, head[:4] == b"OggS" and _ends_in_ogg_page(file, end))
    end = body + _stated_bytes(head)
    if end == body and re.match(_MP3_FRAME, head):
        return Part(start, _search(file, _ID3_TAG, body + _SLACK_BYTES, size))
    if body < end < size and (gap := re.match(_BEFORE_NEXT_FILE, read_at(file, end, 132), re.S)):
        return Part(start, end + gap.end())
    return Part(start, size, end > size + _SLACK_BYTES)


def _chunked(file: BinaryIO, style: Style, start: int, size: int) -> Part:
    chunks = list(walk_chunks(file, style, start, size))
    last = chunks[-1] if chunks else Chunk(b"", start, start, size)
    if last.end > size:
        open_ended = style is not MP4 and is_placeholder(last.end - last.body)
        return Part(start, size, not open_ended, last if open_ended else None)
    after = read_at(file, last.end, _SLACK_BYTES)
    for padding in range(style.alignment):
        if style_of(after[padding:]):
            return Part(start, last.end + padding)
    if style is MP4 or last.name not in AUDIO_CHUNKS or re.match(rb"\0?(ID3|TAG|APET|LIST)", after):
        return Part(start, size, after[4:8] in (b"moov", b"moof"))  # an MP4's index, cut short
    finished = (
        len(after) < _SLACK_BYTES
        or style.header.unpack(read_at(file, start, style.header.size))[1] + 8 == size - start
    )
    return Part(start, size, False, None if finished and last.end > last.body else last)


def _stated_bytes(head: bytes) -> int:
    """The size that an MP3, AVI or Matroska file states, or 0."""
    if found := re.match(rb"\xff.{3,5}\0+(?:Xing|Info)\0\0\0[\x03\x07\x0b\x0f]....(....)", head, re.S):
        return int.from_bytes(found[1])
    if found := re.match(rb"RIFF(....)AVI ", head, re.S):
        return 0 if is_placeholder(size := int.from_bytes(found[1], "little")) else size
    if found := re.match(rb"\x1aE\xdf\xa3.*?\x18S\x80g\x01(\0......)", head, re.S):
        return found.end() + int.from_bytes(found[1])
    return 0


def _search(file: BinaryIO, pattern: bytes, start: int, size: int) -> int:
    for at in range(start, size, _SCAN_BYTES):
        if found := re.search(pattern, read_at(file, at, _SCAN_BYTES + 16)):
            return at + found.start()
    return size


def _ends_in_ogg_page(file: BinaryIO, end: int) -> bool:
    tail = read_at(file, max(end - 2**17, 0), min(end, 2**17))
    page = tail[tail.rfind(b"OggS\0") :]
    if len(page) < 27:
        return True
    size = 27 + page[26] + sum(page[27 : 27 + page[26]])
    # Voice messages often lack the end mark. After one, anything may follow.
    return len(page) < size if page[5] & 4 else len(page) != size
