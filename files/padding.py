"""Mends FFmpeg's count of the samples that an encoder adds at the start and the end."""

import struct
from collections.abc import Callable, Iterable, Iterator
from itertools import chain, repeat
from typing import Any, TypeAlias

import av
import numpy as np
from av.packet import PacketSideData

from diffbuf.runtime.dsp.arrays import Floats

Packet: TypeAlias = "av.Packet[Any]"

_NOTE = struct.Struct("<II2x")


def mend_one_page(packet: Packet, first: Packet) -> None:
    """In Vorbis of one page, FFmpeg counts the first packet, which is silent, and so trims too much."""
    if packet.pos == first.pos and (note := packet.get_sidedata("skip_samples")):
        _, end = _NOTE.unpack(bytes(note))
        if end:
            _set_padding(packet, note, 0, max(end - (first.duration or 0), 0))


def exact_mp3(
    blocks: Iterable[Floats], channels: int, encode: Callable[[Iterable[Floats]], Iterator[Packet]]
) -> Iterator[Packet]:
    """The packets of ``blocks``, with all padding noted on the outer two, where FFmpeg's header looks.

    Silence pushes the last packets out, since LAME 4.1 holds more of them than FFmpeg's flush has room for.
    """
    length = 0

    def counted(block: Floats) -> Floats:
        nonlocal length
        length += block.shape[1]
        return block

    silence = repeat(np.zeros((channels, 1152), np.float32))
    packets = encode(chain(map(counted, blocks), silence))
    first = next(packets)
    note = first.get_sidedata("skip_samples")  # later packets have none to change
    _set_padding(first, note, -(first.pts or 0), 0)
    yield first
    for packet in packets:
        excess = (packet.pts or 0) + (packet.duration or 0) - length
        _set_padding(packet, note, 0, max(excess, 0))
        yield packet
        if excess >= 0:
            return


def _set_padding(packet: Packet, note: PacketSideData, start: int, end: int) -> None:
    note.update(_NOTE.pack(start, end))
    packet.set_sidedata(note)
