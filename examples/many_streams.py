"""Run many concurrent streams on one loaded model, as a server does with its calls.

    python examples/many_streams.py first.wav second.flac third.wav -o cleaned

Each recording plays a caller, who joins a little after the one before and hangs up at its end. On
every tick, one `process_many` steps all current callers together, which on a GPU is one network call.
"""

import argparse
from dataclasses import dataclass
from pathlib import Path

import soundfile

from diffbuf.runtime import Enhancer, Stream

TICK_S = 0.064  # one step of base or small


@dataclass
class Call:
    """One caller's line in, stream and line out."""

    source: soundfile.SoundFile
    stream: Stream
    sink: soundfile.SoundFile


parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
parser.add_argument("recordings", nargs="+", type=Path)
parser.add_argument("-o", "--output", type=Path, required=True, help="a folder for call-0.wav and so on")
parser.add_argument("--model", default="small")
arguments = parser.parse_args()
arguments.output.mkdir(parents=True, exist_ok=True)

enhancer = Enhancer(arguments.model)
waiting = list(enumerate(arguments.recordings))
calls: list[Call] = []
while waiting or calls:
    if waiting:
        number, path = waiting.pop(0)
        source = soundfile.SoundFile(path)
        rate, channels = source.samplerate, source.channels
        sink = soundfile.SoundFile(arguments.output / f"call-{number}.wav", "x", rate, channels, "FLOAT")
        calls.append(Call(source, enhancer.stream(rate, channels, channels_last=True), sink))

    blocks = [c.source.read(round(TICK_S * c.source.samplerate), "float32", always_2d=True) for c in calls]
    cleaned = enhancer.process_many([call.stream for call in calls], blocks)

    for call, block in zip(calls, cleaned, strict=True):
        call.sink.write(block)
        if block.size == 0:
            call.sink.write(call.stream.flush())
            print(f"{call.sink.name}: {call.stream.latency_samples} samples behind {call.source.name}")
            call.source.close()
            call.sink.close()
    calls = [call for call in calls if not call.source.closed]
