"""The protocol through which the buffer calls a loaded network, whatever the device."""

from collections.abc import Sequence
from typing import Protocol

import onnxruntime as ort

from diffbuf.runtime.dsp.arrays import Floats


class State:
    """What a network carries from one block of a signal to the next: past frames and running sums.

    Each backend has its own subclass. A state is never changed, so signals may share one.
    """


class Network(Protocol):
    """A network that is loaded for one schedule. Any thread may use it."""

    device: str
    precision: str

    def start(self, channels: int) -> State:
        """The state before a stream's first block. All that would make a later call slow happens here."""

    def plan(self, waiting: int, done: int) -> tuple[int, int]:
        """The calls to ask for at once, and the blocks of each, if no estimate is fed back between blocks.

        ``waiting`` blocks of a signal are ready, and ``done`` have been computed.
        """

    def run(
        self, x: Sequence[Floats], y: Sequence[Floats], states: Sequence[State], calls: int = 1
    ) -> list[tuple[Floats, State]]:
        """The output and the next state of each signal. Inputs and outputs are (2, frames, bins)."""


def session_options(threads: int = 1) -> ort.SessionOptions:
    options = ort.SessionOptions()
    options.intra_op_num_threads = threads
    # Workers spin between the many short operators of a call, and sleep between calls.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    # The default order saves the state last, which keeps every layer's input in the cache until then.
    options.execution_order = ort.ExecutionOrder.PRIORITY_BASED
    options.log_severity_level = 4  # errors are raised, and need not be printed too
    return options
