"""PulseAudio and PipeWire through ``pactl``, for what PortAudio cannot see behind its one device."""

import contextlib
import os
import re
import subprocess
from collections.abc import Callable, Iterator
from typing import IO, Literal

Kind = Literal["source", "sink"]

PORTAUDIO_DEVICES = ("pulse", "pipewire")
"""The names under which PortAudio offers the server."""
_UNTRANSLATED = {"LC_ALL": "C"}


def pactl(*arguments: str) -> str:
    """The output of a ``pactl`` command. Any failure raises RuntimeError."""
    try:
        result = subprocess.run(
            ["pactl", *arguments],
            env=os.environ | _UNTRANSLATED,
            capture_output=True,
            errors="replace",
            timeout=10,
            start_new_session=True,  # or Ctrl-C would look like a failure of the server
        )
    except FileNotFoundError:
        raise RuntimeError(
            "pactl is missing. On Debian and Ubuntu: sudo apt install pulseaudio-utils"
        ) from None
    except subprocess.TimeoutExpired:
        raise RuntimeError("The sound server does not answer.") from None
    if result.returncode:
        raise RuntimeError(f"The sound server failed: {' '.join(result.stderr.split())}")
    return result.stdout.strip()


def server_devices(kind: Kind) -> dict[str, str]:
    """The names of the server's sources or sinks, by index."""
    rows = [line.split("\t") for line in pactl("list", "short", f"{kind}s").splitlines()]
    return {index: name for index, name, *_ in rows}


def leads_to_server(portaudio_device: str) -> bool:
    """Whether a server that ``pactl`` can ask may be behind the device. Plain ALSA has none."""
    try:
        return portaudio_device in (*PORTAUDIO_DEVICES, "default") and bool(pactl("info"))
    except RuntimeError:
        return False


def is_pipewire() -> bool:
    return re.search(r"^Server Name:.*PipeWire", pactl("info"), re.MULTILINE) is not None


@contextlib.contextmanager
def companion(script: str, *arguments: str, output: int = subprocess.DEVNULL) -> Iterator[IO[bytes] | None]:
    """Run a shell script beside this block, and yield its output if that is a pipe.

    The script's ``read`` returns when the block ends, or when this process is killed.
    """
    process = subprocess.Popen(
        ["sh", "-c", script, "sh", *arguments],
        env=os.environ | _UNTRANSLATED,
        stdin=subprocess.PIPE,
        stdout=output,
        stderr=subprocess.DEVNULL,
        start_new_session=True,
    )
    try:
        yield process.stdout
    finally:
        process.communicate(b"\n")


@contextlib.contextmanager
def watch_server() -> Iterator[Callable[[], bool]]:
    """Yield a function that tells whether devices or streams may have changed since its last call.

    It listens to the server's events. Asking the server each time would cost a few percent of a core.
    """
    script = 'pactl subscribe & exec >&-; trap "" HUP INT TERM; read -r _; kill $!; wait'
    with companion(script, output=subprocess.PIPE) as events:
        assert events is not None
        os.set_blocking(events.fileno(), False)
        is_listening = False  # until the first event proves it

        def may_have_changed() -> bool:
            nonlocal is_listening
            text, was_listening = events.read(), is_listening
            if text is None:
                return not was_listening
            is_listening = bool(text)  # no bytes mean that the listener has ended
            return not (was_listening and is_listening) or b"sink" in text or b"source" in text

        yield may_have_changed
