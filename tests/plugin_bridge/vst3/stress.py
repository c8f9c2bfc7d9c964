"""Uses containers from several threads at random. Run by test_threads.py, with a seed as its argument.

It prints all stacks and exits with status 1 if a thread fails or nothing moves.
"""

import contextlib
import faulthandler
import gc
import os
import random
import sys
import threading
import time
import traceback
import warnings

import pedalboard
from numpy.testing import assert_array_equal
from pedalboard import Gain, Mix, Pedalboard, Reverb
from plugins import Halver, noise

from diffbuf.plugin_bridge import Chain

THREADS, OPERATIONS_PER_THREAD, WATCHDOG_SECONDS = 4, 1500, 20

seed, block = int(sys.argv[1]), noise(600)
warnings.filterwarnings("ignore", "Many short blocks")
sys.setswitchinterval(1e-5)
threading.excepthook = lambda failure: (traceback.print_exception(failure.exc_value), os._exit(1))
faulthandler.dump_traceback_later(WATCHDOG_SECONDS, exit=True)

# These are older than the wrappers, and are being processed when the first plug-in is made.
old_inner = pedalboard.Chain([Gain(0)])
old_board = Pedalboard([Reverb(), old_inner])
early_call = threading.Thread(target=old_board, args=(noise(2_000_000), 16000))
early_call.start()

effects = [Halver(latency_ms) for latency_ms in (0, 5, 20, 20)]
inner, mix = pedalboard.Chain([effects[0]]), Mix([effects[1], Gain(0)])
our_inner = Chain([effects[2], inner])
changing = [old_inner, old_board, inner, our_inner, Pedalboard([inner, mix]), Chain([our_inner, old_board])]
# Whatever else happens to their effects meanwhile, these must halve a recording twice.
steady = [Pedalboard([effects[0], effects[3]]), Chain([effects[3], Pedalboard([effects[1]])])]


def newcomer(rng):
    return rng.choice([*effects, Gain(0), pedalboard.Chain([rng.choice(effects)])])


def process(rng, board):
    try:
        board(block, 16000, rng.choice([64, 8192]), reset=rng.random() < 0.3)
    except RuntimeError as error:
        assert "twice" in str(error) or "multiple times" in str(error)


def grow(rng, board):
    if len(board) < 4:
        board.insert(0, newcomer(rng)) if rng.random() < 0.5 else board.append(newcomer(rng))


def shrink(rng, board):
    with contextlib.suppress(IndexError, ValueError):  # another thread may remove it first
        if board in (inner, old_inner):
            del board[0]
        elif (member := board[rng.randrange(4)]) not in [*changing, mix]:  # the nesting stays
            board.remove(member)


def use_slices(rng, board):
    our_inner[:1] = [newcomer(rng)]
    del our_inner[3:]
    our_inner.reverse()


def leave_garbage(rng, board):
    cycle = [Pedalboard([newcomer(rng)])]
    cycle.append(cycle)
    gc.collect(0)


def replace_first(rng, board):
    with contextlib.suppress(IndexError):
        rng.choice([inner, old_inner, mix])[0] = newcomer(rng)


OPERATIONS = [
    *[process] * 4,
    grow,
    shrink,
    replace_first,
    use_slices,
    leave_garbage,
    lambda rng, board: board.reset(),
    lambda rng, board: (repr(board), [*board], [*reversed(board)], rng.choice(effects) in board),
    lambda rng, board: process(rng, rng.choice(effects)),
    lambda rng, board: rng.choice(effects).reset(),
    lambda rng, board: assert_array_equal(rng.choice(steady)(block, 16000, 64), block / 4),
]


def work(rng):
    for _ in range(OPERATIONS_PER_THREAD):
        rng.choice(OPERATIONS)(rng, rng.choice(changing))
        progress.set()


progress = threading.Event()
threads = [threading.Thread(target=work, args=(random.Random(100 * seed + i),)) for i in range(THREADS)]
for thread in threads:
    thread.start()
rng = random.Random(seed)
while any(thread.is_alive() for thread in threads):
    effects[rng.randrange(len(effects))] = Halver(rng.randrange(20))  # only the main thread can create them
    if progress.is_set():
        progress.clear()
        faulthandler.dump_traceback_later(WATCHDOG_SECONDS, exit=True)
    time.sleep(0.02)
print("done")
