"""The settings of the STFT, the level and the compression."""

from dataclasses import dataclass
from typing import Literal

Window = Literal["hann", "sqrthann"]
Compression = Literal["exponent", "log", "none"]
LevelMode = Literal["tracker", "peak", "none"]


@dataclass(frozen=True)
class FrontEnd:
    """The settings that turn samples into the compressed spectra that the network sees."""

    sample_rate: int = 16000
    n_fft: int = 510
    hop: int = 256
    window: Window = "hann"
    compression: Compression = "exponent"
    exponent: float = 0.5
    factor: float = 0.15
    level: LevelMode = "tracker"

    @property
    def bins(self) -> int:
        return self.n_fft // 2 + 1

    def latency_samples(self, frames_per_step: int, lookahead_frames: int) -> int:
        """The algorithmic latency, at the model's rate."""
        return self.n_fft + (lookahead_frames + frames_per_step - 1) * self.hop
