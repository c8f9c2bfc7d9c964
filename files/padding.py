"""Mends FFmpeg's count of the samples that an encoder adds at the start and the end."""

import struct
from collections.abc import Iterator
from typing import Any, TypeAlias

import av

Packet: TypeAlias = "av.Packet[Any]"

_NOTE = struct.Struct("<II2x")


def mend_one_page(packet: Packet, first: Packet) -> None:
    """In Vorbis of one page, FFmpeg counts the first packet, which is silent, and so trims too much."""
    if packet.pos == first.pos and (end := _padding(packet)[1]):
        _set_padding(packet, 0, max(end - (first.duration or 0), 0))


def totalled(packets: Iterator[Packet]) -> Iterator[Packet]:
    """Padding can span two packets, but FFmpeg's MP3 header may count only the outer one's."""
    held, total = next(packets), 0
    _set_padding(held, -(held.pts or 0), 0)
    for packet in packets:
        if any(own := _padding(packet)):
            total += own[1]
            _set_padding(packet, 0, 0)
        yield held
        held = packet
    if total:
        _set_padding(held, 0, total)
    yield held


def _padding(packet: Packet) -> tuple[int, ...]:
    return _NOTE.unpack(bytes(packet.get_sidedata("skip_samples")) or bytes(_NOTE.size))


def _set_padding(packet: Packet, start: int, end: int) -> None:
    note = packet.get_sidedata("skip_samples")
    note.update(_NOTE.pack(start, end))
    packet.set_sidedata(note)
