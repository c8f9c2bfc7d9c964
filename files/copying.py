"""Copies the streams that are not cleaned, such as pictures and subtitles, without decoding them."""

import warnings
from collections.abc import Iterator
from fractions import Fraction
from pathlib import Path

import av
from av.container import InputContainer, OutputContainer
from av.stream import Discard, Stream

from diffbuf.files.containers import is_cover
from diffbuf.files.formats import Format
from diffbuf.files.metadata import repaired
from diffbuf.files.padding import Packet


def copy_stream(path: Path, target: Format, output: OutputContainer, stream: Stream) -> Stream | None:
    """Add a twin of ``stream`` to ``output``. What has no place there is refused, or else named."""
    from_quicktime = "mov" in stream.container.format.name.split(",")
    to_quicktime = target.muxer in ("mov", "mp4")
    is_chapters_or_timecode = stream.discard == Discard.all or (
        stream.type == "data" and "timecode" in stream.metadata
    )
    if is_chapters_or_timecode or is_cover(stream) or (stream.type == "video" and not target.holds_picture):
        return None  # metadata is written anew
    if stream.type == "audio" and not stream.codec_context:
        return None  # the job has said so
    has_place = {
        "attachment": target.muxer == "matroska",
        "data": from_quicktime and to_quicktime and stream.name == "bin_data",
        "unknown": False,
    }
    if not has_place.get(stream.type, True):
        name = repaired(stream.metadata).get("filename") or repaired(stream.metadata).get("handler_name", "")
        what = f"{stream.type} stream {stream.index} {name.strip()}".strip()
        warnings.warn(f"{path} has no place for {what}, which is left out.", stacklevel=1)
        return None
    try:
        twin = output.add_stream_from_template(stream, opaque=True)
    except ValueError as error:
        codec = stream.codec_context.codec.canonical_name if stream.codec_context else "unknown"
        raise ValueError(
            f"Cannot write {path}: this format does not hold the input's {codec} {stream.type}. "
            "Choose the input's own format, or .wav for the sound alone."
        ) from error
    twin.disposition = stream.disposition
    twin.metadata.clear()
    twin.metadata.update(repaired(stream.metadata))
    if isinstance(stream, av.VideoStream) and isinstance(twin, av.VideoStream):
        _describe_picture(path, target, stream, twin.codec_context)
        if from_quicktime and (
            target.muxer == "mov" or (to_quicktime and stream.codec_context.name == "hevc")
        ):
            twin.codec_context.codec_tag = stream.codec_context.codec_tag  # Apple's players go by it
    return twin


def _describe_picture(path: Path, target: Format, stream: av.VideoStream, twin: av.VideoCodecContext) -> None:
    """Copy what the container knows of a picture, and its packets may not."""
    twin.framerate = stream.average_rate or stream.guessed_rate or twin.framerate
    if shape := stream.sample_aspect_ratio:
        # PyAV cannot put this in a Matroska header, so there it must be in the packets.
        if (
            target.muxer in ("matroska", "webm")
            and abs(float(shape) / float(twin.sample_aspect_ratio or 1) - 1) > 0.01
        ):
            raise ValueError(
                f"Cannot write {path}: the picture would lose its aspect ratio. Choose .mp4 or .mov."
            )
        twin.sample_aspect_ratio = shape


def copied_packets(source: InputContainer, twins: dict[int, Stream], origin_s: float) -> Iterator[Packet]:
    """The packets of the streams that have twins, addressed to those, with ``origin_s`` as time zero."""
    for stream in source.streams:
        stream.discard = Discard.default if stream.index in twins else Discard.all
        start_s = float((stream.start_time or 0) * (stream.time_base or 0)) - origin_s
        twin = twins.get(stream.index)
        if twin and twin.type == "video" and twin.container.format.name == "avi" and start_s > 0.001:
            blank = av.Packet()  # AVI counts frames, and fills a wait only once it has one
            blank.stream, blank.time_base, blank.pts, blank.dts = twin, Fraction(1), 0, 0
            yield blank
    for packet in source.demux([source.streams[index] for index in twins]) if twins else ():
        stream = source.streams[packet.stream_index]
        # An edit list hides the rest of its last group of pictures, and the copy has no such list.
        hidden = packet.is_discard and (packet.dts or 0) >= (stream.start_time or 0) + (stream.duration or 0)
        if packet.size and not hidden:
            shift = round(origin_s / float(packet.time_base))
            packet.pts, packet.dts = (None if at is None else at - shift for at in (packet.pts, packet.dts))
            packet.stream = twins[stream.index]
            yield packet
