"""What a file says about its audio: tags, chapters and cover art, in the form that each format wants."""

import base64
import re
import struct
from collections.abc import Iterator, Mapping
from fractions import Fraction
from io import BytesIO
from itertools import islice
from typing import NamedTuple

import av
from av.container import OutputContainer

from diffbuf.files.chunks import AUDIO_CHUNKS, Style, read_at, style_of, walk_chunks
from diffbuf.files.containers import is_cover, open_container
from diffbuf.files.reading import Recording
from diffbuf.files.timeline import shared_start_s

# These describe the old encoding, and would be false of the new.
_CODING_TAGS = re.compile(
    r"encoder$|major_brand|minor_version|compatible_brands|vendor_id|itunsmpb|waveformatextensible|"
    r"(duration|bps)(-|$)|number_of_|_statistics_",
    re.IGNORECASE,
)
_MIME_TYPES = {"mjpeg": "image/jpeg", "png": "image/png"}
_FRONT_COVER = 3


class Chapter(NamedTuple):
    start_s: float
    end_s: float
    tags: dict[str, str]


class Cover(NamedTuple):
    codec: str
    width: int
    height: int
    tags: dict[str, str]
    picture: bytes


def repaired(tags: Mapping[str, str]) -> dict[str, str]:
    """Tags in valid Unicode. Those that are not UTF-8 are taken for the Windows text that they mostly are."""

    def repair(text: str) -> str:
        data = text.encode(errors="surrogateescape")
        return text if data.decode(errors="replace") == text else data.decode("cp1252", "replace")

    return {repair(key): repair(text) for key, text in tags.items()}


def lasting(tags: Mapping[str, str]) -> dict[str, str]:
    """The tags that still hold once the audio is encoded anew."""
    return {key: text for key, text in repaired(tags).items() if not _CODING_TAGS.match(key)}


def read_tags(recording: Recording) -> dict[str, str]:
    container = recording.container
    tags = container.metadata | (recording.stream.metadata if container.format.name == "ogg" else {})
    if container.format.name == "wav" and "creation_time" in tags:  # a time of day, without its date
        tags["origination_time"] = tags.pop("creation_time")
    for stream in container.streams:
        tags |= {key: stream.metadata[key] for key in ("timecode", "reel_name") if key in stream.metadata}
    return {key if "." in key else key.lower(): text for key, text in lasting(tags).items()}


def read_chapters(recording: Recording) -> list[Chapter]:
    """Chapters and cue points, in seconds from the recording's start."""
    origin, chapters = shared_start_s(recording.container) or 0, []
    for chapter in recording.container.chapters():
        start, end = (
            max(at * float(chapter["time_base"] or 0) - origin, 0)
            for at in (chapter["start"], chapter["end"])
        )
        chapters.append(Chapter(start, max(start, end), repaired(chapter["metadata"])))
    return sorted(chapters, key=lambda chapter: chapter.start_s)


def read_covers(recording: Recording) -> list[Cover]:
    if not recording.parts or not any(map(is_cover, recording.container.streams.video)):
        return []
    with open_container(recording.path, recording.parts[0]) as container:
        streams = list(filter(is_cover, container.streams.video))
        pictures = {
            packet.stream_index: bytes(packet) for packet in islice(container.demux(*streams), len(streams))
        }
        return [
            Cover(codec.name, codec.width, codec.height, repaired(stream.metadata), pictures[stream.index])
            for stream in streams
            if (codec := stream.codec_context) and codec.width and codec.name in _MIME_TYPES
        ]


def own_chunks(recording: Recording, style: Style) -> Iterator[bytes]:
    """Each chunk but the audio, with its header and padding, if the source is a file of that style."""
    for part in recording.parts[:1]:
        with recording.path.open("rb") as file:
            if style_of(read_at(file, part.start, 12)) is style:
                for name, start, _, end in walk_chunks(file, style, part.start, part.end):
                    if name not in AUDIO_CHUNKS:
                        yield read_at(file, start, end - start) + bytes((start - end) % style.alignment)


def add_metadata(output: OutputContainer, recording: Recording) -> list["av.Packet[av.stream.Stream]"]:
    """Give ``output`` what it has a place for. Returns the packets of cover art, to be written first."""
    muxer, chapters = output.format.name, read_chapters(recording)
    output.metadata.update(read_tags(recording))
    if muxer == "aiff":  # all are in its ID3 tag, and libsndfile cannot open a file with a long comment
        output.metadata.pop("comment", None)
    if muxer in ("mov", "mp4") and chapters and chapters[0].start_s:  # their first chapter begins at zero
        chapters.insert(0, Chapter(0, chapters[0].start_s, {"title": ""}))
    if muxer in ("flac", "ogg"):
        for number, chapter in enumerate(chapters):
            minutes, ms = divmod(round(1000 * chapter.start_s), 60_000)
            output.metadata[f"CHAPTER{number:03}"] = f"{minutes // 60:02}:{minutes % 60:02}:{ms / 1000:06.3f}"
            output.metadata[f"CHAPTER{number:03}NAME"] = chapter.tags.get("title", "")
    else:
        tick = Fraction(1, recording.sample_rate)
        output.set_chapters(
            [
                {
                    "id": n,
                    "start": round(start / tick),
                    "end": round(end / tick),
                    "time_base": tick,
                    "metadata": tags,
                }
                for n, (start, end, tags) in enumerate(chapters, 1)
            ]
        )

    packets = []
    for cover in read_covers(recording):
        mime = _MIME_TYPES[cover.codec]
        if muxer == "ogg":
            block = struct.pack(">II", _FRONT_COVER, len(mime)) + mime.encode()
            block += (
                struct.pack(">6I", 0, cover.width, cover.height, 24, 0, len(cover.picture)) + cover.picture
            )
            output.metadata.setdefault("METADATA_BLOCK_PICTURE", base64.b64encode(block).decode())
        elif muxer == "matroska":
            output.add_attachment(cover.tags.get("filename", f"cover.{mime[6:]}"), mime, cover.picture)
        elif muxer in ("flac", "mp3", "mp4"):
            stream = output.add_mux_stream(cover.codec, width=cover.width, height=cover.height)
            stream.disposition = av.stream.Disposition.attached_pic
            stream.metadata.update(cover.tags)
            packet = av.Packet(cover.picture)
            packet.stream, packet.pts, packet.dts = stream, 0, 0
            packets.append(packet)
    return packets


def id3_tag(recording: Recording, with_chapters: bool = True) -> bytes:
    """The metadata as ID3, which AIFF and WAV can hold too: an MP3 file without audio. Empty for none."""
    if not (read_tags(recording) or read_chapters(recording) or read_covers(recording)):
        return b""
    tag = BytesIO()
    with av.open(tag, "w", "mp3", container_options={"id3v2_version": "3", "write_xing": "0"}) as mp3:
        mp3.add_mux_stream("mp3", 48000)
        covers = add_metadata(mp3, recording)
        if not with_chapters:
            mp3.set_chapters([])
        mp3.start_encoding()
        mp3.mux(covers)
    return tag.getvalue()
