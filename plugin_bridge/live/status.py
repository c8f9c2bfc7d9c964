"""The figures of a live run."""

from dataclasses import dataclass


@dataclass(frozen=True)
class LiveStatus:
    """A live run at one moment. ``str`` gives it as one line."""

    seconds: float
    """The audio captured so far."""
    input_db: float
    """The recent peak, in dB below full scale."""
    output_db: float
    delay_ms: float
    """From the microphone to the speaker: the chain, the buffer, and what the two devices report."""
    load: float
    """Processing time over the audio's duration, lately. It must stay below 1."""
    dropouts: int
    """Gaps and jumps in the output so far."""
    buffer_ms: float
    """The buffer's present share of the delay."""

    def __str__(self) -> str:
        return (
            f"in {self.input_db:3.0f} dB   out {self.output_db:3.0f} dB   delay {self.delay_ms:3.0f} ms   "
            f"load {self.load:4.0%}   dropouts {self.dropouts}"
        )
