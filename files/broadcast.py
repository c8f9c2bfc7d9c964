"""Tags, chapters and timecode from other formats, as the chunks of a broadcast WAV."""

import re
import struct

from diffbuf.files.metadata import id3_tag, read_chapters, read_covers, read_tags
from diffbuf.files.reading import Recording

_INFO = {
    **{"title": b"INAM", "artist": b"IART", "album": b"IPRD", "date": b"ICRD"},
    **{"copyright": b"ICOP", "genre": b"IGNR", "track": b"ITRK", "comment": b"ICMT"},
}
_BEXT_TEXTS = ("comment", "encoded_by", "originator_reference", "date", "origination_time")


def chunk(name: bytes, body: bytes) -> bytes:
    return name + struct.pack("<I", len(body)) + body + bytes(len(body) % 2)


def describing_chunks(recording: Recording) -> list[bytes]:
    tags, chunks = read_tags(recording), []
    if (start := _start_sample(recording, tags)) is not None:
        texts = (tags.get(key, "").encode() for key in _BEXT_TEXTS)
        history = tags.get("coding_history", "").encode()
        chunks.append(chunk(b"bext", struct.pack("<256s32s32s10s8sQH254x", *texts, start, 1) + history))
    if info := [chunk(name, tags[key].encode() + b"\0") for key, name in _INFO.items() if tags.get(key)]:
        chunks.append(chunk(b"LIST", b"INFO" + b"".join(info)))

    cues, labels = [], []
    for number, chapter in enumerate(read_chapters(recording), 1):
        if (at := round(chapter.start_s * recording.sample_rate)) < 2**32:
            cues.append(struct.pack("<II4s8xI", number, at, b"data", at))
            title = chapter.tags.get("title", "").encode()
            labels.append(chunk(b"labl", struct.pack("<I", number) + title + b"\0"))
    if cues:
        chunks.append(chunk(b"cue ", struct.pack("<I", len(cues)) + b"".join(cues)))
        chunks.append(chunk(b"LIST", b"adtl" + b"".join(labels)))
    if read_covers(recording):
        chunks.append(chunk(b"id3 ", id3_tag(recording, with_chapters=False)))
    return chunks


def _start_sample(recording: Recording, tags: dict[str, str]) -> int | None:
    """The samples since midnight at which the recording began, by which editors place it."""
    if re.fullmatch(r"[0-9]{1,18}", tags.get("time_reference", "")):
        return int(tags["time_reference"])
    found = re.fullmatch(r"(\d\d):(\d\d):(\d\d)([:;])(\d{2,3})", tags.get("timecode", ""))
    rates = [float(rate) for picture in recording.container.streams.video if (rate := picture.guessed_rate)]
    if not found or not rates:
        return None
    minutes, counted_rate = 60 * int(found[1]) + int(found[2]), round(rates[0])
    frames = (60 * minutes + int(found[3])) * counted_rate + int(found[5])
    if found[4] == ";":  # drop-frame timecode skips numbers in nine minutes of ten
        frames -= counted_rate // 15 * (minutes - minutes // 10)
    return round(frames / rates[0] * recording.sample_rate)
