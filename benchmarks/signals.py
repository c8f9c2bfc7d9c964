"""Audio of any length for the benchmarks, made from the tests' speech."""

import sys
from pathlib import Path

import numpy as np

sys.path.insert(0, str(Path(__file__).parent.parent / "tests"))
from support import noise, snr_db, speech

__all__ = ["noisy_speech", "snr_db", "speech"]


def noisy_speech(seconds, rate=16000):
    clean = np.resize(speech(rate), int(seconds * rate))
    return clean + noise(len(clean), level=0.02)
