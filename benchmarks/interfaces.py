"""Each interface on a second and on an hour of 48 kHz audio, each in a new process, start-up included.

    python benchmarks/interfaces.py --model small

The video is H.264 at 320 × 180 with AAC, and is made with the ffmpeg command.
"""

import argparse
import subprocess
import sys
import tempfile
import time

import soundfile
from signals import noisy_speech

READ = """
import sys, soundfile
model, (audio, rate) = sys.argv[1], soundfile.read("in.wav", dtype="float32")
blocks = (audio[at : at + 512] for at in range(0, len(audio), 512))
"""
API = READ + "from diffbuf.runtime import Enhancer\n"
EFFECT = READ + "from pedalboard import Pedalboard; from diffbuf.plugin_bridge import DiffusionBuffer\n"
OFFLINE_BOARD = EFFECT + "board = Pedalboard([DiffusionBuffer(model, offline=True)])\n"
BOARD = EFFECT + "board = Pedalboard([DiffusionBuffer(model)])\n"
STREAM = API + "stream = Enhancer(model).stream(rate)\n"
COMMAND = ["-mdiffbuf.cli", "enhance", "--overwrite"]
INTERFACES = {
    "`diffbuf enhance`, WAV": [*COMMAND, "in.wav", "-qo", "out.wav", "--model"],
    "`diffbuf enhance`, MP4 video": [*COMMAND, "in.mp4", "-qo", "out.mp4", "--model"],
    "`Enhancer.enhance`, offline": ["-c", API + "Enhancer(model, offline=True).enhance(audio, rate)"],
    "Pedalboard, one call, offline": ["-c", OFFLINE_BOARD + "board(audio, rate, buffer_size=2**20)"],
    "`Stream.process`, 512 samples": ["-c", STREAM + "for block in blocks: stream.process(block)"],
    "Pedalboard, 512 samples": ["-c", BOARD + "for block in blocks: board(block, rate, reset=False)"],
}

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
parser.add_argument("--model", default="small", choices=["small", "base"])
parser.add_argument("--seconds", type=float, nargs="+", default=[1, 3600])
parser.add_argument("--only", default="", help="a part of the interfaces' names")
arguments = parser.parse_args()

print("| Input (s) | Interface | Time (s) |\n|---|---|---|")
with tempfile.TemporaryDirectory() as folder:
    for seconds in arguments.seconds:
        soundfile.write(f"{folder}/in.wav", noisy_speech(seconds, 48000), 48000)
        chosen = {name: command for name, command in INTERFACES.items() if arguments.only in name}
        if any("in.mp4" in command for command in chosen.values()):
            for ffmpeg in (
                "-y -f lavfi -i testsrc2=size=320x180:duration=1 -preset ultrafast second.mp4",
                f"-y -stream_loop -1 -i second.mp4 -i in.wav -t {seconds} -c:v copy -aac_coder fast in.mp4",
            ):
                subprocess.run(["ffmpeg", "-v", "error", *ffmpeg.split()], cwd=folder, check=True)
        for name, command in chosen.items():
            start = time.perf_counter()
            subprocess.run([sys.executable, *command, arguments.model], cwd=folder, check=True)
            print(f"| {seconds:g} | {name} | {time.perf_counter() - start:.2f} |", flush=True)
