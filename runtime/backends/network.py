"""What the buffer needs from a loaded network, and what the devices share in loading one."""

from collections.abc import Sequence
from typing import Any, Protocol

import onnxruntime as ort

from diffbuf.runtime.dsp.arrays import Floats

Past = Any
"""One row's carried state, opaque and never changed in place, so it may be shared. None is empty."""


class Network(Protocol):
    device: str
    max_batch: int
    """The most blocks, over all rows, that one call should hold."""

    def plan(self, waiting: int, done: int) -> tuple[int, int]:
        """The calls to ask for at once, and the blocks of each, if no estimate is fed back between blocks.

        ``waiting`` blocks of a signal are ready, and ``done`` have been computed.
        """

    def run(self, x: Floats, y: Floats, pasts: Sequence[Past], calls: int = 1) -> tuple[Floats, list[Past]]:
        """Compute (batch, 2, frames, bins), with one past for each row. Safe on any thread."""

    def warm_up(self, batch: int) -> None:
        """Do now whatever would make the first call of this many rows slow."""


def session_options(threads: int = 1) -> ort.SessionOptions:
    options = ort.SessionOptions()
    options.intra_op_num_threads = threads
    # Workers spin between the many short operators of a call, and sleep between calls.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    # The default order saves the state last, which keeps every layer's input in the cache until then.
    options.execution_order = ort.ExecutionOrder.PRIORITY_BASED
    options.log_severity_level = 4  # errors are raised, and need not be printed too
    return options
