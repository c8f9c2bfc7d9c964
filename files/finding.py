"""Which files of a folder are recordings."""

import os
from collections.abc import Iterable
from io import BytesIO
from pathlib import Path

import av

from diffbuf.files.containers import NoSoundError, NotAudioError, audio_tracks, has_picture, open_container
from diffbuf.files.formats import FORMATS
from diffbuf.files.parts import Part


def list_folder(folder: Path, top: Path) -> list[Path]:
    """What is in ``folder``, without hidden names. Nothing, if links from ``top`` led there in a circle."""
    real = folder.resolve()
    if any((top / parent).resolve() == real for parent in folder.relative_to(top).parents):
        return []
    return [folder / name for name in sorted(os.listdir(folder)) if not name.startswith(".")]  # noqa: PTH208


def fitting_suffix(path: Path) -> str | None:
    """The extension of a format that can be written and holds this file, or None if it is no recording.

    A broken file that bears such an extension counts as a recording, so that it fails where it is read.
    """
    known = FORMATS.get(path.suffix.lower())
    own = path.suffix if known else None
    if (known and not known.holds_picture and known.muxer not in ("mp4", "ogg")) or not os.path.isfile(path):  # noqa: PTH113
        return own
    try:
        with open_container(path, Part(0, path.stat().st_size)) as container:
            if known and known.holds_picture:
                return own
            if has_picture(container):
                return ".mkv" if _fit_matroska(container.streams.video) else ".avi"
            return ".mka" if audio_tracks(container)[1:] else own or ".wav"
    except NoSoundError:
        return None if not known or known.holds_picture else own
    except (NotAudioError, OSError):
        return own


def _fit_matroska(pictures: Iterable[av.VideoStream]) -> bool:
    with av.open(BytesIO(), "w", "matroska") as trial:
        held = trial.supported_codecs
    return all(picture.codec_context and picture.codec_context.name in held for picture in pictures)
