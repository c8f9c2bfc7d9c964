"""Exports the paper's two full-size networks with random weights, and streams through them.

    python benchmarks/paper_width.py bc_ncsnpp paper.onnx
    python benchmarks/paper_width.py ncsnpp published.onnx

The files can then be given to speed.py or diffbuf bench.
"""

import argparse
import resource
import time

from diffbuf.export import export_checkpoint
from diffbuf.models import BCNCSNpp, BCSettings, Checkpoint, NCSNpp, NCSNppSettings
from diffbuf.runtime import Enhancer
from diffbuf.runtime.config import Defaults, ModelConfig
from diffbuf.runtime.dsp.front_end import FrontEnd
from diffbuf.runtime.timing import measure_speed

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
parser.add_argument("network", choices=["bc_ncsnpp", "ncsnpp"])
parser.add_argument("output")
arguments = parser.parse_args()

if arguments.network == "bc_ncsnpp":
    network = BCNCSNpp(BCSettings((128, 256, 256, 256, 256), head="direct", time_dim=512, fourier=128))
    step, frames, rest = "dp", 16, {"window_frames": 64}
else:
    network = NCSNpp(NCSNppSettings())
    step, frames, rest = "dsm", 30, {"window_frames": 128, "t_max": 0.8, "history_time": 1.0}
config = ModelConfig(
    FrontEnd(level="none"), step=step, buffer_frames=frames, defaults=Defaults.of_paper(step, frames), **rest
)

start = time.perf_counter()
report = export_checkpoint(Checkpoint(network, config), arguments.output)
seconds, peak = time.perf_counter() - start, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
print(f"{report.parameters:,} parameters: {seconds:.0f} s, {peak:.1f} GB, error {report.relative_error:.0e}")
enhancer = Enhancer(arguments.output)
print(f"{enhancer.describe()}, {enhancer.threads} threads: {measure_speed(enhancer).median_ms:.1f} ms a step")
