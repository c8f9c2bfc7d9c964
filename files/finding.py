"""Which files of a folder are recordings."""

import os
from pathlib import Path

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
    if known and not known.holds_picture:
        return path.suffix
    try:
        if not path.is_file():
            return path.suffix if known else None
        with open_container(path, Part(0, path.stat().st_size)) as container:
            other = ".mkv" if has_picture(container) else ".mka" if audio_tracks(container)[1:] else ".wav"
        return path.suffix if known else other
    except NoSoundError:
        return None
    except (NotAudioError, OSError):
        return path.suffix if known else None
