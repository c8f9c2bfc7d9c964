"""A long run of `diffbuf live` on a private sound server: true delay, shown delay, dropouts, CPU and memory.

    python benchmarks/live_soak.py --minutes 5
    python benchmarks/live_soak.py --minutes 5 --server pipewire --virtual-mic --busy

Noisy speech plays into the microphone throughout. The true delay, of up to a second, is the offset between
recordings of the microphone and of the speaker or the virtual microphone. Gaps are stretches of digital
silence in the latter. They include the server's own, and those of a device that is reopened in a pause.
Other options go to `diffbuf live`. Needs the packages that the live tests need.
"""

import argparse
import re
import statistics
import subprocess
import sys
import time
from pathlib import Path
from typing import NamedTuple

import psutil

sys.path.insert(0, str(Path(__file__).parent.parent / "tests"))
from rig import PROGRAMS, RATE, Listener, Rig
from support import noisy_speech

SETTLING_LINES = 2  # the command prints a status line every five seconds
LINES_PER_ROW = 6
# The command, with its output opened at another rate than it believes.
LIVE = """
import sys, sounddevice
from diffbuf.cli.main import main

stream, speed = sounddevice.OutputStream, 1 + float(sys.argv[1]) / 1e6
sounddevice.OutputStream = lambda rate, *rest, **options: stream(round(rate * speed), *rest, **options)
main(["live", *sys.argv[2:]])
"""


class Reading(NamedTuple):
    seconds: float
    true_ms: float
    shown_ms: int
    load_percent: int
    dropouts: int
    gaps: int
    cpu_seconds: float
    memory_mb: float


def take_readings(rig: Rig, live: subprocess.Popen[str], virtual_mic: bool, seconds: float) -> list[Reading]:
    """One reading for each status line, from the tenth second on. Some are printed as they come."""
    while "Ctrl-C stops" not in (line := live.stderr.readline()):
        if not line:
            sys.exit("diffbuf live did not start.")
        print(line, end="")
    began, process, readings = time.monotonic(), psutil.Process(live.pid), []
    room = Listener(rig, "room.monitor", channels=2)
    output = Listener(rig, "diffbuf", channels=1) if virtual_mic else room
    print(
        "\n| Seconds | True delay, ms | Shown delay, ms | Load | Dropouts | Memory, MB |\n" + "|---" * 6 + "|"
    )
    for line in live.stderr:
        if status := re.search(r"delay +(\d+) ms +load +(\d+)% +dropouts (\d+)", line):
            times = process.cpu_times()
            new = Reading(
                time.monotonic() - began,
                output.delay_ms(room),
                *map(int, status.groups()),
                output.gaps,
                times.user + times.system + times.children_user + times.children_system,
                process.memory_info().rss / 1e6,
            )
            readings.append(new)
            if (len(readings) - SETTLING_LINES) % LINES_PER_ROW == 0:
                print(
                    "| {:.0f} | {:.1f} | {} | {}% | {} | {memory:.0f} |".format(*new, memory=new.memory_mb),
                    flush=True,
                )
            if new.seconds >= 10 + seconds:
                return readings[SETTLING_LINES - 1 :]
    sys.exit(f"diffbuf live ended early. {line}")


def summarise(readings: list[Reading]) -> None:
    first, last, true_ms = readings[0], readings[-1], [reading.true_ms for reading in readings]
    errors_ms = [reading.shown_ms - reading.true_ms for reading in readings]
    halfway = readings[len(readings) // 2]
    print(
        f"\nFrom {first.seconds:.0f} to {last.seconds:.0f} s:\n"
        f"True delay: median {statistics.median(true_ms):.1f} ms, {min(true_ms):.1f} to {max(true_ms):.1f}\n"
        f"Shown minus true: median {statistics.median(errors_ms):+.1f} ms, "
        f"{min(errors_ms):+.1f} to {max(errors_ms):+.1f}\n"
        f"Dropouts: {last.dropouts - first.dropouts}, {last.dropouts - halfway.dropouts} of them in the "
        f"second half. Gaps in the recording: {last.gaps - first.gaps}\n"
        f"CPU: {(last.cpu_seconds - first.cpu_seconds) / (last.seconds - first.seconds):.0%} of a core"
    )


parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
parser.add_argument("--minutes", type=float, default=5)
parser.add_argument("--server", choices=PROGRAMS, default="pulseaudio")
parser.add_argument("--virtual-mic", action="store_true", help="measure it in place of the speaker")
parser.add_argument("--busy", action="store_true", help="keep one core busy with another program")
parser.add_argument(
    "--drift-ppm", type=float, default=0, help="run the speaker this much faster than the microphone"
)
arguments, options = parser.parse_known_args()
options += ["--virtual-mic"] * arguments.virtual_mic

with Rig(arguments.server) as rig:
    if arguments.busy:
        rig.spawn(sys.executable, "-c", "while True: pass")
    rig.keep_speaking(noisy_speech(RATE))
    command = [sys.executable, "-c", LIVE, str(arguments.drift_ppm), *options]
    live = rig.spawn(*command, stderr=subprocess.PIPE, text=True)
    summarise(take_readings(rig, live, arguments.virtual_mic, 60 * arguments.minutes))
