"""Hear the microphone through a pedalboard chain. Wear headphones; Ctrl-C stops.

    python examples/live_chain.py

On macOS and Windows, use diffbuf.plugin_bridge.Chain in place of Pedalboard.
"""

import argparse
import contextlib

from pedalboard import Compressor, HighpassFilter, Pedalboard

from diffbuf.plugin_bridge import DiffusionBuffer, Live

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
parser.add_argument("--model", help="default: live, at 48 ms")
parser.add_argument("--virtual-mic", metavar="NAME", help="play into a new microphone instead")
arguments = parser.parse_args()

board = Pedalboard(
    [HighpassFilter(80), DiffusionBuffer(arguments.model), Compressor(threshold_db=-18, ratio=3)]
)

with contextlib.suppress(KeyboardInterrupt), Live(board, virtual_mic=arguments.virtual_mic) as live:
    print(live.describe(), flush=True)
    while True:
        # The audio runs in the background, so settings such as board[1].mix can be changed from here.
        print(live.wait(1), flush=True)
