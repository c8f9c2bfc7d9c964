"""What a native pedalboard chain adds to the cost of a bare stream, at 512-sample blocks.

    python benchmarks/effect_overhead.py --model small

The contenders take turns on the same noise, a second at a time, and the figures are medians of the rounds.
"""

import argparse
import time

import numpy as np
from pedalboard import Gain, Mix, Pedalboard

from diffbuf.plugin_bridge import Chain, DiffusionBuffer
from diffbuf.runtime import Enhancer

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
parser.add_argument("--model", default="small")
parser.add_argument("--device", default="cpu")
parser.add_argument("--rounds", type=int, default=40)
arguments = parser.parse_args()

BLOCK_FRAMES, BLOCKS = 512, 96  # a whole number of the bundled models' steps at both rates
enhancer = Enhancer(arguments.model, arguments.device, threads=1)


def microseconds_per_block(process, blocks, *extra, **options):
    start = time.perf_counter()
    for block in blocks:
        process(block, *extra, **options)
    return 1e6 * (time.perf_counter() - start) / len(blocks)


print(enhancer.describe())
print("| Rate | Path | µs per block | Over the stream |\n|---|---|---|---|")
for rate in (16000, 48000):
    blocks = list(0.05 * np.random.default_rng(0).standard_normal((BLOCKS, 1, BLOCK_FRAMES), np.float32))
    stream = enhancer.stream(rate)
    hosts = {
        "the effect alone": DiffusionBuffer(enhancer),
        "diffbuf's Chain": Chain([DiffusionBuffer(enhancer)]),
        "native Pedalboard": Pedalboard([DiffusionBuffer(enhancer)]),
        "wet and dry in a Mix": Pedalboard([Mix([DiffusionBuffer(enhancer), Gain(0)])]),
    }
    rounds = np.array(
        [
            [microseconds_per_block(stream.process, blocks)]
            + [microseconds_per_block(host, blocks, rate, reset=False) for host in hosts.values()]
            for _ in range(arguments.rounds + 1)
        ]
    )[1:]
    for name, times in zip(["Stream.process", *hosts], rounds.T, strict=True):
        print(f"| {rate} | {name} | {np.median(times):.0f} | {np.median(times / rounds[:, 0]) - 1:+.1%} |")
