"""Opens a part of a file, or a pipe, with FFmpeg, and lets FFmpeg read nothing else."""

import mmap
import shlex
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from io import BufferedReader
from pathlib import Path
from typing import Any, cast

import av
from av.container import InputContainer

from diffbuf.files.chunks import AIFF, CAF, MP4, RIFF, Chunk, Style, set_end, style_of
from diffbuf.files.parts import Part, is_placeholder

STANDARD_STREAM = Path("-")

_LISTS = {"concat", "dash", "hls", "image2", "imf", "rtp", "rtsp", "sap", "sbg", "sdp", "tty", "vobsub"}
_OPTIONS = {"format_whitelist": ",".join(av.formats_available - _LISTS), "protocol_whitelist": "file,subfile"}
# PyAV 19 always treats tags that are not UTF-8 in this way, and has lost the argument.
_TAGS: dict[str, Any] = {"metadata_errors": "surrogateescape"} if av.__version__.startswith("18.") else {}


class NotAudioError(ValueError):
    """The file is in no format that FFmpeg knows."""


class NoSoundError(ValueError):
    """The file is a picture or a silent video."""


def is_pipe(path: Path) -> bool:
    """Whether ``path`` is a standard stream, a named pipe or a device: something to pass through once."""
    return path == STANDARD_STREAM or (path.exists() and not path.is_file() and not path.is_dir())


def name_of(path: Path) -> str:
    return "Standard input" if path == STANDARD_STREAM else str(path)


def is_cover(stream: av.stream.Stream) -> bool:
    return av.stream.Disposition.attached_pic in av.stream.Disposition(stream.disposition)


def has_picture(container: InputContainer) -> bool:
    return not all(map(is_cover, container.streams.video))


def audio_tracks(container: InputContainer) -> list[av.AudioStream]:
    """The audio streams that can be decoded."""
    return [s for s in container.streams.audio if s.codec_context and s.codec_context.sample_rate]


def broken(path: Path, container: InputContainer, reason: str = "truncated") -> ValueError:
    """The refusal of a broken file, with a command that copies what is left of it."""
    if is_pipe(path):
        return ValueError(f"{name_of(path)} is {reason}, or cannot be read from a pipe. Name the file.")
    options, suffix = "-rf64 auto", "wav"
    if has_picture(container) or len(container.streams.audio) > 1:
        options, suffix = "-map '0:V?' -map 0:a -c:v copy", "mkv"
    names = path.absolute(), path.absolute().with_name(f"{path.stem}-rescued.{suffix}")
    source, target = (shlex.quote(str(name)) for name in names)
    command = f"ffmpeg -i {source} {options} -c:a pcm_f32le {target}"
    return ValueError(f"{path} is {reason}. To rescue what it holds, run: {command}")


@contextmanager
def open_container(path: Path, part: Part | None) -> Iterator[InputContainer]:
    """Open ``part`` of a file. Without one, ``path`` is a pipe, which is checked on leaving."""
    with ExitStack() as stack:
        opened = sys.stdin.buffer if path == STANDARD_STREAM else stack.enter_context(path.open("rb"))
        file = cast(BufferedReader, opened)
        if not (head := file.peek(28)[:28]):
            raise NotAudioError(f"{name_of(path)} is empty.")
        style, options = style_of(head), dict(_OPTIONS)
        source: Any = f"file:{path}"
        if part is None:
            source = _Pipe(file, head)
        elif part.unfinished and style and head[8:12] != b"WAVE":
            source = stack.enter_context(_mended(file, style, part.unfinished))
        elif part.end - part.start < path.stat().st_size:
            source = f"subfile,,start,{part.start},end,{part.end},,:{source}"
        if style not in (None, MP4):
            options["probesize"] = "4096"  # the header says all, and probing would outlast a short job
        if head[8:12] == b"WAVE" and (part.unfinished if part else not source.stated_bytes):
            options["ignore_length"] = "1"
        try:
            container = stack.enter_context(av.open(source, "r", container_options=options, **_TAGS))
        except av.FFmpegError as error:
            raise NotAudioError(
                f"{name_of(path)} is not audio in a known format, or is truncated."
            ) from error
        if not audio_tracks(container):
            raise NoSoundError(f"{name_of(path)} holds no audio.")
        if part and part.truncated:
            raise broken(path, container)
        yield container
        if part is None and not source.matches_header():
            raise broken(path, container, "truncated, unfinished or joined")


def _mended(file: BufferedReader, style: Style, audio: Chunk) -> mmap.mmap:
    """A private view of an unfinished file, with true sizes. FFmpeg can ignore only a WAV's."""
    view = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)
    set_end(view, style, audio.body, len(view))
    if style is not CAF:  # the others also state their whole size
        set_end(view, style, style.header.size, len(view))
    view.seek(0)
    return view


class _Pipe:
    """A pipe for FFmpeg to read, which counts its bytes."""

    def __init__(self, file: BufferedReader, head: bytes) -> None:
        self._file, self._bytes, size = file, 0, 0
        if (style := style_of(head)) in (RIFF, AIFF):
            is_rf64 = head[12:16] == b"ds64"
            size = int.from_bytes(head[20:], "little") if is_rf64 else style.header.unpack_from(head)[1]
        self.stated_bytes = 0 if size <= 44 or is_placeholder(size) else size

    def read(self, size: int) -> bytes:
        data = self._file.read(size)
        self._bytes += len(data)
        return data

    def matches_header(self) -> bool:
        while self.stated_bytes and self.read(2**20):
            pass
        # sox states its estimate of the length, which can be a little high.
        return (
            not self.stated_bytes
            or 0.99 * self.stated_bytes - 2**14 < self._bytes < self.stated_bytes + 2**12
        )
