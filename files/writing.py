"""Recordings out: blocks of samples to a file or pipe, with all of their source that has a place there."""

import heapq
import os
import sys
import warnings
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext
from fractions import Fraction
from itertools import chain
from pathlib import Path
from typing import cast

import av
import numpy as np
from av.container import OutputContainer

from diffbuf.files.chunks import AIFF, CAF, W64, set_end, walk_chunks
from diffbuf.files.containers import STANDARD_STREAM, is_cover, is_pipe, name_of, open_container
from diffbuf.files.copying import copied_packets, copy_stream
from diffbuf.files.formats import Format, choose_coding, encoder_settings, format_of, open_encoder
from diffbuf.files.metadata import add_metadata, id3_tag, lasting, own_chunks, read_covers, read_tags
from diffbuf.files.padding import Packet, exact_mp3
from diffbuf.files.reading import Recording
from diffbuf.files.timeline import shared_start_s
from diffbuf.files.vorbis import add_vorbis
from diffbuf.files.wav import MAX_32_BIT_BYTES, too_long, write_wav
from diffbuf.runtime.atomic import atomic_path, naming_errors
from diffbuf.runtime.dsp.arrays import Floats

_INTERLEAVED_FRAMES = 8192
_MARKERS = {
    "aiff": (AIFF, (b"MARK", b"INST", b"COMT", b"APPL")),
    "caf": (CAF, (b"mark", b"regn", b"strg", b"inst", b"umid")),
    "w64": (W64, (b"bext",)),
}


def destination(path: Path) -> AbstractContextManager[Path]:
    """Where the bytes for ``path`` go: a scratch file that takes its name on success, or the pipe itself."""
    return nullcontext(path) if is_pipe(path) else atomic_path(path)


def write_tracks(path: Path, scratch: Path, tracks: Sequence[Recording], copy_others: bool = True) -> None:
    """Write tracks of one source to ``scratch``, the ``destination`` of ``path``.

    With ``copy_others``, a format that holds several streams also gets those that are not among ``tracks``.
    """
    first, muxer = tracks[0], format_of(path).muxer
    with naming_errors(path):
        if muxer != "wav":
            size = _write_with_ffmpeg(path, scratch, tracks, copy_others and format_of(path).holds_tracks)
            if muxer in _MARKERS:
                _finish_chunks(scratch, first, muxer, size)
            return
        coding = choose_coding(path, first)
        encoder = open_encoder(*encoder_settings(path, first, coding))
        frames = _frames(_rounded(path, first.blocks, coding.bits), first.sample_rate, encoder.layout)
        to_stdout = path == STANDARD_STREAM
        with open(sys.stdout.fileno() if to_stdout else scratch, "wb", closefd=not to_stdout) as file:
            write_wav(
                path, file, first, coding.codec, (memoryview(p) for f in frames for p in encoder.encode(f))
            )


def _write_with_ffmpeg(path: Path, scratch: Path, tracks: Sequence[Recording], copy_others: bool) -> int:
    """Encode ``tracks``, interleave them with the copied streams, and return the bytes of all packets."""
    first, target, size = tracks[0], format_of(path), 0
    copy_others = copy_others and sum(not is_cover(s) for s in first.container.streams) > len(tracks)
    if copy_others and len(first.parts) != 1:
        raise ValueError(
            f"{name_of(first.path)} is {'several files joined' if first.parts else 'a pipe'}, so its other "
            f"streams cannot be copied. Give single files, or choose .wav for the sound alone."
        )
    try:
        with ExitStack() as stack:
            options = _muxer_options(target, first)
            output = stack.enter_context(
                av.open(f"file:{scratch}", "w", target.muxer, container_options=options)
            )
            source = stack.enter_context(open_container(first.path, first.parts[0])) if copy_others else None
            cleaned, twins, feeds = {track.stream.index: track for track in tracks}, {}, []
            for stream in source.streams if source else [track.stream for track in tracks]:
                if track := cleaned.get(stream.index):
                    feeds.append(_add_track(path, scratch, output, track, stack))
                elif twin := copy_stream(path, target, output, stream):
                    twins[stream.index] = twin
            if source:
                feeds.append(copied_packets(source, twins, shared_start_s(source) or 0))
            covers = add_metadata(output, first)
            output.start_encoding()
            output.mux(covers)
            for packet in heapq.merge(*feeds, key=_seconds) if len(feeds) > 1 else feeds[0]:
                if (size := size + packet.size) > MAX_32_BIT_BYTES and target.muxer == "aiff":
                    raise too_long(path)
                output.mux_one(packet)
    except av.FFmpegError as error:
        if isinstance(error, OSError):
            raise
        raise ValueError(
            f"Cannot write {path}: this format does not take the streams or time stamps of "
            f"{name_of(first.path)} ({error.strerror}). Choose another format, or .wav for the sound alone."
        ) from error
    return size


def _seconds(packet: Packet) -> float:
    return (packet.dts or 0) * float(packet.time_base)


def _muxer_options(target: Format, recording: Recording) -> dict[str, str]:
    # The packets come in order, so the muxer need not hold seconds of them for a subtitle that may come.
    options = {"max_interleave_delta": "500000"}
    if target.muxer == "mp3":
        options["id3v2_version"] = "3"
    if target.muxer in ("mov", "mp4"):
        options["movie_timescale"] = str(recording.sample_rate)  # one tick a sample keeps the length exact
        if not target.holds_picture:
            options["brand"] = "M4A "
        # Cameras' keys, such as com.apple.quicktime.model, need a list that has no place for a cover.
        elif any("." in key for key in read_tags(recording)) and not read_covers(recording):
            options["movflags"] = "use_metadata_tags"
    return options


def _add_track(
    path: Path, scratch: Path, output: OutputContainer, track: Recording, stack: ExitStack
) -> Iterator[Packet]:
    """Add a stream for ``track``, and return its packets."""
    coding, target = choose_coding(path, track), format_of(path)
    blocks = _rounded(path, track.blocks, coding.bits)
    if coding.codec == "vorbis":
        return add_vorbis(path, scratch.parent, output, track, blocks, stack)
    name, settings = encoder_settings(path, track, coding)
    stream = cast(av.AudioStream, output.add_stream(name, settings["sample_rate"]))
    for attribute, value in settings.items():
        setattr(stream.codec_context, attribute, value)
    if target.holds_tracks:
        stream.disposition = track.stream.disposition
        stream.metadata.update(lasting(track.stream.metadata))
    if target.holds_tracks and coding.codec.startswith("pcm"):  # its packets are as long as its frames
        size = _INTERLEAVED_FRAMES
        blocks = (block[:, at : at + size] for block in blocks for at in range(0, block.shape[1], size))

    def encode(blocks: Iterable[Floats]) -> Iterator[Packet]:
        for frame in chain(_frames(blocks, track.sample_rate, stream.codec_context.layout), [None]):
            yield from stream.encode(frame)

    return exact_mp3(blocks, track.channels, encode) if target.muxer == "mp3" else encode(blocks)


def _rounded(path: Path, blocks: Iterable[Floats], bits: int | None) -> Iterator[Floats]:
    """The blocks rounded and saturated, since encoders truncate and some wrap."""
    clipped = 0
    for block in blocks:
        if bits:
            full_scale = np.float32(2 ** (bits - 1))
            block = np.rint(block * full_scale)
            clipped += int(np.count_nonzero(np.abs(block) > full_scale))
            block = block.clip(-full_scale, full_scale - 1, out=block) / full_scale
        if block.size:
            yield block
    if clipped:
        warnings.warn(
            f"{path}: {clipped} samples were clipped at full scale. Lower the input's level to avoid that.",
            stacklevel=1,
        )


def _frames(blocks: Iterable[Floats], rate: int, layout: av.AudioLayout) -> Iterator[av.AudioFrame]:
    position = 0
    for block in blocks:
        frame = av.AudioFrame.from_ndarray(np.stack(list(block), axis=1).reshape(1, -1), "flt", layout)
        frame.sample_rate, frame.time_base, frame.pts = rate, Fraction(1, rate), position
        position += frame.samples
        yield frame


def _finish_chunks(scratch: Path, source: Recording, muxer: str, audio_bytes: int) -> None:
    """Carry over the chunks that FFmpeg does not know, if the source is of the same format."""
    style, names = _MARKERS[muxer]
    chunks = [chunk for chunk in own_chunks(source, style) if chunk[:4] in names]
    if style is AIFF and (tag := id3_tag(source)):
        chunks.append(style.header.pack(b"ID3 ", len(tag)) + tag + bytes(len(tag) % 2))
    with scratch.open("rb+") as file:
        end = file.seek(0, os.SEEK_END)
        if style is W64:  # FFmpeg counts the padding as audio, and so does libsndfile at the end
            *_, audio = walk_chunks(file, style, 0, end)
            set_end(file, style, audio.body, audio.body + audio_bytes)
            end = end if chunks else file.truncate(audio.body + audio_bytes)
        file.seek(end)
        file.writelines(chunks)
        if style is not CAF:  # the others state their whole size
            set_end(file, style, style.header.size, file.tell())
