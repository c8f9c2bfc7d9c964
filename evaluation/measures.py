"""The measures of an enhanced signal. Higher is better for all of them."""

import contextlib
import functools
import io
import math
import sys
import types
import warnings
from typing import Any

import numpy as np
from scipy.signal import butter, resample_poly, sosfiltfilt

from diffbuf.runtime.dsp.arrays import Floats

SAMPLE_RATE = 16000
LABELS = {
    "pesq": "PESQ",
    "estoi": "ESTOI",
    "si_sdr": "SI-SDR (dB)",
    "si_sir": "SI-SIR (dB)",
    "si_sar": "SI-SAR (dB)",
    "distillmos": "DistillMOS",
    "top_snr": "Top SNR (dB)",
}
TOP_BAND_HZ = 8500
RATIO_LIMIT_DB = 100.0
"""Where the energy ratios stop. An untouched input has no artefacts, and so an unbounded SI-SAR."""
PIECE_SECONDS = 30
"""Longer files are scored in pieces: PESQ's C code overruns its table at 50 utterances."""


def score(
    clean: Floats | None, noisy: Floats, estimate: Floats, mos: bool = True, sample_rate: int = SAMPLE_RATE
) -> dict[str, float]:
    """All measures of aligned signals, or DistillMOS alone if there is no ``clean`` one.

    All but the top band's are taken at 16 kHz. One that ``clean`` leaves undefined is NaN.
    """
    signals = [noisy if clean is None else clean, noisy, estimate]
    narrow = [resample_poly(x, SAMPLE_RATE, sample_rate, window=("kaiser", 8.0)) for x in signals]
    count = math.ceil(len(narrow[0]) / (PIECE_SECONDS * SAMPLE_RATE))
    rows = [
        (
            {}
            if clean is None
            else {"pesq": wideband_pesq(c, e), "estoi": estoi(c, e), **energy_ratios(c, n, e)}
        )
        | ({"distillmos": distillmos(e)} if mos else {})
        for c, n, e in zip(*(np.array_split(signal, count) for signal in narrow), strict=True)
    ]
    defined = {key: [row[key] for row in rows if not math.isnan(row[key])] for key in rows[0]}
    scores = {key: float(np.mean(values)) if values else math.nan for key, values in defined.items()}
    if clean is not None and sample_rate > 2.5 * TOP_BAND_HZ:
        scores["top_snr"] = top_band_snr(clean, estimate, sample_rate)
    return scores


def top_band_snr(clean: Floats, estimate: Floats, sample_rate: int) -> float:
    """The signal-to-noise ratio above 8.5 kHz."""
    high_pass = butter(10, TOP_BAND_HZ, "highpass", fs=sample_rate, output="sos")
    wanted, error = np.square(sosfiltfilt(high_pass, [clean, estimate - clean], padlen=0)).sum(1)
    return _decibels(wanted, error) if wanted else math.nan


def _decibels(power: float, error: float) -> float:
    tiny = np.finfo(np.float32).tiny
    return float(np.clip(10 * np.log10(power / (error + tiny) + tiny), -RATIO_LIMIT_DB, RATIO_LIMIT_DB))


def wideband_pesq(clean: Floats, estimate: Floats) -> float:
    import pesq

    if not clean.any():
        return math.nan
    value = float(pesq.pesq(SAMPLE_RATE, clean, estimate, "wb", on_error=pesq.PesqError.RETURN_VALUES))
    if value < 0:  # an error code: the reference is too short or holds no utterance
        return math.nan
    # A silent estimate has no score. Leaving it out of the mean would reward muting hard files.
    return 1.0 if math.isnan(value) else value


def estoi(clean: Floats, estimate: Floats) -> float:
    from pystoi import stoi

    if not clean.any() or len(clean) < SAMPLE_RATE // 4:
        return math.nan
    with warnings.catch_warnings():
        # With under 0.4 s of speech, pystoi warns and returns a placeholder.
        warnings.filterwarnings("error", "Not enough STFT frames")
        try:
            return float(stoi(clean, estimate, SAMPLE_RATE, extended=True))
        except RuntimeWarning:
            return math.nan


def energy_ratios(clean: Floats, noisy: Floats, estimate: Floats) -> dict[str, float]:
    """SI-SDR, SI-SIR and SI-SAR of zero-mean signals (Le Roux et al., "SDR - half-baked or well done?")."""
    speech, mixture, output = (x - x.mean() for x in np.array([clean, noisy, estimate], np.float64))
    if not speech.any():
        return dict.fromkeys(("si_sdr", "si_sir", "si_sar"), math.nan)
    target = speech * (speech @ output) / (speech @ speech)
    sources = np.stack([speech, mixture - speech], 1)
    explained = sources @ np.linalg.lstsq(sources, output)[0]
    errors = {"si_sdr": output - target, "si_sir": explained - target, "si_sar": output - explained}
    return {key: _decibels(target @ target, error @ error) for key, error in errors.items()}


def distillmos(estimate: Floats) -> float:
    """The mean opinion score, from 1 to 5, that Distill-MOS (Stahl and Gamper) predicts."""
    model = load_distillmos()
    import torch

    with torch.inference_mode():
        return float(model(torch.from_numpy(estimate)[None]))


@functools.cache
def load_distillmos() -> Any:
    # distillmos imports torchaudio for its own command line alone, and PyPI's torchaudio fails to
    # load beside a CPU build of torch. An empty module stands in during the import.
    stand_in = types.ModuleType("torchaudio")
    sys.modules.setdefault("torchaudio", stand_in)
    try:
        from distillmos import ConvTransformerSQAModel
    except ModuleNotFoundError as error:
        raise RuntimeError(
            f"DistillMOS needs {error.name}. Install diffbuf's eval extra, or go without it: --no-mos."
        ) from error
    finally:
        if sys.modules["torchaudio"] is stand_in:
            del sys.modules["torchaudio"]
    with contextlib.redirect_stdout(io.StringIO()):  # it prints the path of its weights
        return ConvTransformerSQAModel().eval()
