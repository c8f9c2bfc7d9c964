"""Whether a recording's stated length can be trusted, and whether all of it is there.

Decoders take a truncated file for a shorter one, and stop early at a false length, without a word.
"""

import os
import re
from typing import BinaryIO

_LARGEST_OGG_PAGE = 65307
_SOX_PIPED_AIFF_BYTES = 0x7F000000


def is_open_ended_wav(head: bytes, file_size: int) -> bool:
    """Whether a WAV's size field is no limit: a writer that cannot seek puts 0, or nearly 2 or 4 GiB."""
    if head[:4] == b"RF64":
        return head[20:28] == bytes(8)
    size = int.from_bytes(head[4:8], "little")
    placeholder = size <= 44 or abs(size - 2**31) <= 2**16 or size >= 2**32 - 2**16
    return head[:4] == b"RIFF" and size + 8 != file_size and (placeholder or file_size > 2**32)


def logs_truncation(log: str) -> bool:
    """Whether libsndfile's log of a header says that the file is too short for it."""
    # The last size is the audio chunk's, or the whole file's if long tags have filled the log.
    chunks = "riff" if "\nriff" in log else "RIF[FX]|FORM|data|SSND|Data Size"
    sizes = re.findall(rf"^ *(?:{chunks}) *: (\d+)(?: \(should be (\d+))?", log, re.MULTILINE)
    stated, present = sizes[-1] if sizes else ("", "")
    short = (
        bool(present) and int(stated) > int(present) + 1 and abs(int(stated) - _SOX_PIPED_AIFF_BYTES) > 256
    )
    return short or "does not match value from 'ds64'" in log


def ogg_ending(file: BinaryIO) -> tuple[bool, bool]:
    """Whether an Ogg file ends with a whole page, and whether that belongs to the stream it began with."""
    first_serial = file.read(18)[14:]
    file.seek(max(file.seek(0, os.SEEK_END) - 2 * _LARGEST_OGG_PAGE, 0))
    tail = file.read()
    page = tail[tail.rfind(b"OggS\0") :]
    if len(page) < 27:
        return False, False
    size = 27 + page[26] + sum(page[27 : 27 + page[26]])
    # Voice messages often lack the end mark. After one, anything may follow.
    marked = page[5] & 4
    return len(page) >= size if marked else len(page) == size, page[14:18] == first_serial


class CountedPipe:
    """A pipe for a decoder to read, which notices if it ends well before its WAV header said."""

    def __init__(self, file: BinaryIO, head: bytes) -> None:
        stated = head[:4] == b"RIFF" and not is_open_ended_wav(head, 0)
        # sox states its estimate of the length, which can be a little high.
        self._due = 0.99 * int.from_bytes(head[4:8], "little") - 2**14 if stated else 0
        self._file = file
        self.ended_early = False

    def read(self, size: int) -> bytes:
        data = self._file.read(size)
        self._due -= len(data)
        self.ended_early = not data and self._due > 0
        return data
