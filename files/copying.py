"""Copies the streams that are not cleaned, such as pictures and subtitles, without decoding them."""

import warnings
from collections.abc import Iterator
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
        picture = twin.codec_context
        picture.framerate = stream.average_rate or stream.guessed_rate or picture.framerate
        if stream.sample_aspect_ratio:
            picture.sample_aspect_ratio = stream.sample_aspect_ratio
        if from_quicktime and (target.muxer == "mov" or (to_quicktime and picture.name == "hevc")):
            picture.codec_tag = stream.codec_context.codec_tag  # Apple's players go by it
    return twin


def copied_packets(source: InputContainer, twins: dict[int, Stream], origin_s: float) -> Iterator[Packet]:
    """The packets of the streams that have twins, addressed to those, with ``origin_s`` as time zero."""
    for stream in source.streams:
        stream.discard = Discard.default if stream.index in twins else Discard.all
    for packet in source.demux([source.streams[index] for index in twins]) if twins else ():
        stream = source.streams[packet.stream_index]
        # An edit list hides the rest of its last group of pictures, and the copy has no such list.
        hidden = packet.is_discard and (packet.dts or 0) >= (stream.start_time or 0) + (stream.duration or 0)
        if packet.size and not hidden:
            shift = round(origin_s / float(packet.time_base))
            packet.pts, packet.dts = (None if at is None else at - shift for at in (packet.pts, packet.dts))
            packet.stream = twins[stream.index]
            yield packet
