"""diffbuf beside the same weights in PyTorch, in one run.

    python benchmarks/speed.py streams          # hop by hop; add --device cuda on a GPU
    python benchmarks/speed.py files            # a long signal through Enhancer.enhance
    python benchmarks/speed.py streams --model paper.onnx --steps 1

Every contender's output is checked against PyTorch's, on speech followed by silence, before it is timed.
"""

import argparse
import time

import numpy as np
from pytorch_baseline import on_pytorch
from signals import noisy_speech, snr_db

from diffbuf.runtime import Enhancer
from diffbuf.runtime.timing import measure_speed

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
parser.add_argument("job", choices=["streams", "files"])
parser.add_argument("--model", nargs="+", default=["small", "base", "live"])
parser.add_argument("--device", default="cpu")
parser.add_argument(
    "--steps", nargs="+", type=int, default=[None], help="default: the model's frames_per_step"
)
parser.add_argument("--rounds", type=int, default=7)
parser.add_argument("--minutes", type=float, default=3)
arguments = parser.parse_args()
ON_CPU = arguments.device == "cpu"


def contenders(model, **settings):
    settings |= {"device": arguments.device, "noise_scale": 0, "threads": 1}
    ours = Enhancer(model, precision="fp32", **settings)
    modes = ["eager"] if ON_CPU else ["eager", "compiled", "graph"]
    field = {f"PyTorch {mode}": on_pytorch(ours, mode) for mode in modes} | {"diffbuf fp32": ours}
    if not ON_CPU or ours.config.carried:
        precision = "int8" if ON_CPU else "fp16"
        field[f"diffbuf {precision}"] = Enhancer(model, precision=precision, **settings)
    audio = np.pad(noisy_speech(0.6), (0, 2000))
    expected = field["PyTorch eager"].enhance(audio, 16000)
    for name, enhancer in field.items():
        if not (agreement := snr_db(expected, enhancer.enhance(audio, 16000))) > 20:
            raise SystemExit(f"{name} agrees with PyTorch to only {agreement:.0f} dB")
    return field


def streams(model, step):
    field = contenders(model, frames_per_step=step)
    # Taking turns spreads any disturbance over all of them.
    rounds = [[measure_speed(enhancer) for enhancer in field.values()] for _ in range(arguments.rounds)]
    table = np.median([[(each.median_ms, each.p99_ms, each.rtf) for each in speeds] for speeds in rounds], 0)
    for name, (median, p99, rtf) in zip(field, table, strict=True):
        times = f"{median:.2f} | {p99:.2f} | {rtf:.3f} | {table[0, 2] / rtf:.1f}×"
        print(f"| {model} | {field[name].frames_per_step} | {name} | {times} |")


def files(model):
    runs = [(name, enhancer, 16000) for name, enhancer in contenders(model, offline=True).items()]
    runs.append(
        ("diffbuf by default, 48 kHz", Enhancer(model, arguments.device, offline=True, threads=1), 48000)
    )
    if ON_CPU:
        runs.append(("diffbuf by default, 2 threads", Enhancer(model, "cpu", offline=True, threads=2), 16000))
    rtfs = []
    for name, enhancer, rate in runs:
        audio = noisy_speech(60 * arguments.minutes, rate)
        start = time.perf_counter()
        enhancer.enhance(audio, rate)
        rtfs.append((time.perf_counter() - start) * rate / len(audio))
        print(f"| {model} | {name} | {rtfs[-1]:.4f} | {rtfs[0] / rtfs[-1]:.1f}× |", flush=True)


if arguments.job == "streams":
    print("| Model | m | Runtime | Median ms | p99 ms | RTF | Speed |\n|---|---|---|---|---|---|---|")
    for model in arguments.model:
        for step in arguments.steps:
            streams(model, step)
else:
    print("| Model | Runtime | RTF | Speed |\n|---|---|---|---|")
    for model in arguments.model:
        files(model)
