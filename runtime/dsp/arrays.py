"""The array types of the whole package."""

import numpy as np
from numpy.typing import NDArray

Audio = NDArray[np.floating]
"""Samples as callers pass them: float32 or float64, with full scale at ±1."""
Floats = NDArray[np.float32]
"""Samples, gains or features in the working precision. Several channels are (channels, frames)."""
Spectra = NDArray[np.complex64]
"""Short-time spectra, (frames, bins) or (channels, frames, bins)."""
Times = NDArray[np.float64]
"""Diffusion times, or a value for each."""
