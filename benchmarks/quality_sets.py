"""Test sets that benchmarks/quality.py mixes from VoiceBank's clean speech. All are seeded."""

from pathlib import Path

import numpy as np
import soundfile
from scipy.signal import butter, fftconvolve, sosfilt

from diffbuf.evaluation.measures import SAMPLE_RATE
from diffbuf.files.pairing import Pair, read_mono

RECORDED = {
    "distant wind": "noise/*__wind*",
    "rain": "noise/*__rain*",
    "helicopter": "noise/esc10__helicopter*",
    "crying baby": "noise/esc10__baby_cry*",
    "music": "noise/music-*",
    "one talker": "speech/librispeech*",
}
KINDS = (*RECORDED, "babble", "microphone wind", "white")
SNRS_DB = (-5, 5, 15)


def unit(audio):
    return audio / np.sqrt(np.mean(audio**2))


def recording(corpus, pattern, length, rng):
    audio = read_mono(rng.choice(sorted(corpus.glob(pattern))), SAMPLE_RATE)
    while True:  # a stretch that is not one of the recording's pauses
        stretch = np.resize(np.roll(audio, -rng.integers(len(audio))), length)
        if stretch.std() > 0.3 * audio.std():
            return unit(stretch)


def noise(kind, corpus, length, rng):
    if kind == "white":
        return rng.standard_normal(length)
    if kind == "babble":
        return sum(recording(corpus, RECORDED["one talker"], length, rng) for _ in range(6))
    if kind == "microphone wind":  # gusts that swell by some 10 dB and get brighter as they do
        gusts = 10 ** (np.interp(np.arange(length) / 3000, np.arange(100), rng.normal(0, 6, 100)) / 20)
        rumble, hiss = (
            unit(sosfilt(butter(2, cutoff_hz, fs=SAMPLE_RATE, output="sos"), rng.standard_normal(length)))
            for cutoff_hz in (150, 700)
        )
        return gusts * rumble + 0.15 * gusts**2 * hiss
    return recording(corpus, RECORDED.get(kind, "noise/*"), length, rng)


def reverberate(clean, rng, t60_s=0.6):
    """A room whose reverberation is as strong as the direct sound."""
    seconds = np.arange(SAMPLE_RATE) / SAMPLE_RATE
    tail = rng.standard_normal(SAMPLE_RATE) * 10 ** (-3 * seconds / t60_s) * (seconds > 0.003)
    return clean + fftconvolve(clean, tail / np.linalg.norm(tail))[: len(clean)]


def build(name, voicebank, corpus, folder: Path):
    """The pairs of "clean", "reverberant", "matched" or "KIND@SNR", written to ``folder``."""
    if name == "clean":
        return [Pair(pair.name, pair.clean, pair.clean) for pair in voicebank]
    rng, pairs = np.random.default_rng(0), []
    kind, _, snr_db = name.partition("@")
    for pair in voicebank[:: 2 if name == "matched" else 8]:
        clean = read_mono(pair.clean, SAMPLE_RATE)
        if name == "reverberant":
            noisy = reverberate(clean, rng)
        else:
            added = unit(noise(kind, corpus, len(clean), rng))
            noisy = clean + added * clean.std() * 10 ** (-float(snr_db or rng.uniform(-5, 15)) / 20)
        pairs.append(Pair(pair.name, pair.clean, folder / f"{pair.name}.wav"))
        soundfile.write(pairs[-1].noisy, noisy, SAMPLE_RATE, "FLOAT")
    return pairs
