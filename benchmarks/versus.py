"""CPU time beside DeepFilterNet3's, at 48 kHz on one thread, taking turns in one run.

    python benchmarks/versus.py NOISY_FOLDER

It uses the first 20 s of the folder's recordings. Streams get blocks of 10 ms.
"""

import sys
import time
from pathlib import Path

import deepfilternet
import numpy as np

from diffbuf.files.pairing import find_recordings, read_mono
from diffbuf.runtime import Enhancer

RATE, SECONDS, ROUNDS = 48000, 20, 5
audio = np.concatenate([read_mono(path, RATE) for path in find_recordings(Path(sys.argv[1])).values()])
audio = np.resize(audio, RATE * SECONDS)


def in_blocks(process):
    return lambda: [process(block) for block in audio.reshape(-1, RATE // 100)]


def job(**settings):
    enhancer = Enhancer(device="cpu", threads=1, **settings)
    whole = settings.get("offline")
    return enhancer.describe(), (lambda: enhancer.enhance(audio, RATE)) if whole else in_blocks(
        enhancer.stream(RATE).process
    )


jobs = {"DeepFilterNet3": in_blocks(deepfilternet.stream())} | dict(
    [
        *(job(model=m, offline=offline) for offline in (True, False) for m in ("base", "small")),
        job(latency_ms=48),
    ]
)
seconds = np.zeros((ROUNDS, len(jobs)))
for row in seconds:
    for index, run in enumerate(jobs.values()):
        start = time.process_time()
        run()
        row[index] = time.process_time() - start
print("| System | RTF | Times DeepFilterNet3 |\n|---|---|---|")
for name, own in zip(jobs, seconds.T, strict=True):
    print(f"| {name} | {np.median(own) / SECONDS:.3f} | {np.median(own / seconds[:, 0]):.2f} |")
