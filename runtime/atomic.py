"""Files that appear whole or not at all."""

import os
import secrets
import socket
import sys
import time
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

PARTIAL_SUFFIX = ".diffbuf-partial"

_THIS_MACHINE = f".{zlib.crc32(socket.gethostname().encode()):08x}-"
_ABANDONED_SECONDS = 24 * 3600


@contextmanager
def atomic_path(path: str | os.PathLike[str]) -> Iterator[Path]:
    """Yield an empty scratch file that replaces ``path`` if the block succeeds and vanishes if it fails.

    A symbolic link is written through, and a file that is replaced hands on its mode and owner.
    """
    target = Path(os.path.realpath(path))
    if not target.parent.is_dir():
        raise FileNotFoundError(f"Cannot write {path}: the folder {Path(path).parent} does not exist.")
    if target.is_dir():
        raise IsADirectoryError(f"Cannot write {path}: it is a folder. Choose another name.")
    old = target.stat() if target.exists() else None
    with scratch_file(target.parent, path, 0o600 if old else 0o666) as scratch:
        yield scratch
        with naming_errors(path):
            with scratch.open("rb+") as written:
                os.fsync(written.fileno())
            if old and sys.platform != "win32":
                # Some disks have no owners or modes, and only root may give a file away.
                for owner in (-1, old.st_uid):
                    with suppress(OSError):
                        os.chown(scratch, owner, old.st_gid)
                with suppress(OSError):
                    scratch.chmod(old.st_mode & 0o777)
            scratch.replace(target)


@contextmanager
def scratch_file(folder: Path, purpose: str | os.PathLike[str], mode: int = 0o666) -> Iterator[Path]:
    """Yield a new hidden file in ``folder``, safe from ``remove_partials``. Errors name ``purpose``."""
    scratch = folder / f"{_THIS_MACHINE}{secrets.token_hex(8)}{PARTIAL_SUFFIX}"
    with ExitStack() as stack:
        with suppress(OSError):  # some disks have no locks
            stack.enter_context(_locked(folder, shared=True))
        try:
            with naming_errors(purpose):
                scratch.touch(mode, exist_ok=False)
            yield scratch
        finally:
            with suppress(OSError):
                scratch.unlink()


@contextmanager
def naming_errors(path: str | os.PathLike[str]) -> Iterator[None]:
    """Make the system's errors name ``path``, and not its scratch file."""
    try:
        yield
    except OSError as error:
        if not error.strerror:  # it is one of ours
            raise
        kind = PermissionError if isinstance(error, PermissionError) else OSError
        advice = " Choose a folder that you may write to." if kind is PermissionError else ""
        raise kind(f"Cannot write {path}: {error.strerror}.{advice}") from error


def remove_partials(folder: Path) -> None:
    """Delete the scratch files that killed processes left under ``folder``, and none that is in use."""
    for parent, _, names in os.walk(folder):
        partials = [Path(parent, name) for name in names if name.endswith(PARTIAL_SUFFIX)]
        for partial in partials:
            with suppress(OSError), _locked(partial.parent, shared=False):
                # Another machine's locks do not show here.
                abandoned = time.time() - partial.stat().st_mtime > _ABANDONED_SECONDS
                if abandoned or (partial.name.startswith(_THIS_MACHINE) and sys.platform != "win32"):
                    partial.unlink()


@contextmanager
def _locked(folder: Path, shared: bool) -> Iterator[None]:
    """Writers share a lock on their folder. A lock on the file itself would block them on SMB disks."""
    with ExitStack() as stack:
        if sys.platform != "win32":
            import fcntl

            stack.callback(os.close, descriptor := os.open(folder, os.O_RDONLY))
            fcntl.flock(descriptor, (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | fcntl.LOCK_NB)
        yield
