"""The formats that can be written, and how each stores a given recording."""

import re
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple, cast

import av

from diffbuf.files.containers import is_pipe
from diffbuf.files.reading import Recording


class Format(NamedTuple):
    muxer: str
    """FFmpeg's name for it."""
    codecs: tuple[str, ...]
    """Those that a recording keeps if it has them. Others get the nearest, or else the first."""
    holds_tracks: bool = False
    holds_picture: bool = False


def _pcm(order: str, *eight_bits: str) -> tuple[str, ...]:
    wide = (f"pcm_{kind}{order}" for kind in ("s16", "s24", "s32", "f32", "f64"))
    return (*wide, *(f"pcm_{kind}" for kind in eight_bits))


_LITTLE, _BIG = _pcm("le", "u8", "mulaw", "alaw"), _pcm("be", "s8", "mulaw", "alaw")
_MATROSKA = ("aac", "opus", "flac", "alac", *_pcm("le"))
FORMATS = {
    **dict.fromkeys((".wav", ".wave", ".bwf", ".rf64"), Format("wav", _LITTLE)),
    ".w64": Format("w64", _LITTLE),
    ".flac": Format("flac", ("flac",)),
    **dict.fromkeys((".aif", ".aiff", ".aifc"), Format("aiff", _BIG)),
    ".caf": Format("caf", _BIG),
    ".au": Format("au", _BIG),
    **dict.fromkeys((".ogg", ".oga"), Format("ogg", ("vorbis", "opus"))),
    ".opus": Format("ogg", ("opus",)),
    ".mp3": Format("mp3", ("mp3",)),
    **dict.fromkeys((".m4a", ".m4b"), Format("mp4", ("aac", "alac"))),
    ".mka": Format("matroska", _MATROSKA, True),
    **dict.fromkeys((".mp4", ".m4v"), Format("mp4", ("aac", "opus", "flac", "alac"), True, True)),
    ".mov": Format("mov", ("aac", "alac", *_pcm("le")), True, True),
    ".mkv": Format("matroska", _MATROSKA, True, True),
    ".avi": Format("avi", _pcm("le"), True, True),
    ".webm": Format("webm", ("opus",), True, True),
}

_ENCODERS = {"mp3": "libmp3lame", "opus": "libopus"}
_BITS = {"u8": 8, "s8": 8, "s24": 24, "s32": 32, "f32": None, "f64": None}
_NEAREST = {"u8": "s8", "s8": "u8"}
_OPUS_RATES = (8000, 12000, 16000, 24000, 48000)
# Those without an LFE channel come first, since encoders keep only its bass.
_LAYOUTS = (
    "3.0",
    "4.0",
    "quad",
    "5.0",
    "hexagonal",
    "5.1",
    "7.0",
    "6.1",
    "6.1(back)",
    "octagonal",
    "7.1",
    "7.1(wide)",
)


class Coding(NamedTuple):
    """How one track is stored."""

    codec: str
    bits: int | None
    """What the samples are rounded to. None for float."""


def format_of(path: Path) -> Format:
    """The format that the name asks for."""
    if is_pipe(path):
        return FORMATS[".wav"]
    if path.suffix.lower() not in FORMATS:
        raise ValueError(f"Cannot write {path}: give it one of the extensions {' '.join(FORMATS)}.")
    return FORMATS[path.suffix.lower()]


def suffix_of(extension: str) -> str:
    """``.flac`` for a format given as ``flac``."""
    if (suffix := f".{extension.lower().removeprefix('.')}") not in FORMATS:
        raise ValueError(
            f"Cannot write the format {extension}. Choose one of {' '.join(FORMATS).replace('.', '')}."
        )
    return suffix


def choose_coding(path: Path, source: Recording) -> Coding:
    """The source's own codec and sample format, as far as the format of ``path`` has them."""
    target, decoder = format_of(path), source.stream.codec_context
    codec, codecs, kind = decoder.codec.canonical_name, target.codecs, _sample_kind(decoder)
    if target.muxer == "mp4" and target.holds_picture and source.path.suffix.lower() == ".mp4":
        codecs += _pcm("le")  # few players take PCM in MP4, so it is only for cameras' files that came so
    if codec not in codecs:
        wanted = [f"pcm_{k}" for k in (kind, _NEAREST.get(kind or ""), "s16") if kind]
        codec = next((c for prefix in wanted for c in codecs if c.startswith(prefix)), codecs[0])
    if codec.startswith("pcm_"):
        return Coding(codec, _BITS.get(codec[4:7], 16))
    if codec in ("flac", "alac"):
        return Coding(codec, 24 if kind in ("s24", "s32", "f32", "f64") else 16)
    return Coding(codec, 24)


def _sample_kind(decoder: av.AudioCodecContext) -> str | None:
    """FFmpeg's short name for what a lossless codec stores, such as ``s24``."""
    if found := re.match(r"pcm_([suf]\d+|mulaw|alaw)", decoder.name):
        return found[1]
    if decoder.codec.lossless and decoder.format and (decoder.name == "wavpack" or not decoder.codec.lossy):
        return {"s32": "s24", "flt": "f32"}.get(decoder.format.packed.name, "s16")
    return None


def unsupported(path: Path, recording: Recording) -> ValueError:
    return ValueError(
        f"Cannot write {path}: this format does not hold {recording.channels}-channel audio "
        f"at {recording.sample_rate} Hz. Choose {'.mov' if format_of(path).holds_picture else '.wav'}."
    )


def encoder_settings(path: Path, recording: Recording, coding: Coding) -> tuple[str, dict[str, Any]]:
    """The name of FFmpeg's encoder, and the attributes with which it takes ``recording``."""
    name, rate, channels = (
        _ENCODERS.get(coding.codec, coding.codec),
        recording.sample_rate,
        recording.channels,
    )
    own = recording.layout.name
    settings: dict[str, Any] = {"sample_rate": rate}
    if coding.codec in ("aac", "mp3", "opus"):
        settings["bit_rate"] = min(96_000, 4 * rate) * channels
        own = own.removesuffix("(side)")  # these have one pair of surround channels, by another name
    if coding.codec == "opus" and format_of(path).holds_tracks and rate not in _OPUS_RATES:
        settings["sample_rate"] = 48000  # WebM has no other codec
    if coding.codec == "opus" and channels > 2 and own == f"{channels} channels":
        settings["options"] = {"mapping_family": "255"}  # separate microphones, not speakers
    # The narrowest of the encoder's sample formats that holds the bits.
    formats = sorted(av.Codec(name, "w").audio_formats or [], key=lambda f: (f.bits, f.name))
    settings["format"] = next((f for f in formats if f.bits >= (coding.bits or 0)), formats[-1])
    if channels <= 2 and (not coding.codec.startswith("pcm") or "(" not in own):
        own = f"{channels}c"
    for layout in (own, *(other for other in _LAYOUTS if av.AudioLayout(other).nb_channels == channels)):
        with suppress(av.FFmpegError):
            open_encoder(name, settings | {"layout": layout})
            return name, settings | {"layout": layout}
    raise unsupported(path, recording)


def open_encoder(name: str, settings: dict[str, Any]) -> av.AudioCodecContext:
    encoder = cast(av.AudioCodecContext, av.CodecContext.create(name, "w"))
    for attribute, value in settings.items():
        setattr(encoder, attribute, value)
    encoder.open()
    return encoder
