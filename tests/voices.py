"""Unusual voices, and measures of what cleaning does to them, for tests and benchmarks."""

import numpy as np
from scipy import linalg, signal
from support import level_db

RATE = 16000


def at_level(audio, decibels):
    return audio * 10 ** ((decibels - level_db(audio)) / 20)


def pink_noise(samples, decibels, seed=0):
    white = np.fft.rfft(np.random.default_rng(seed).standard_normal(samples))
    return at_level(
        np.fft.irfft(white / np.fft.rfftfreq(samples, 1 / RATE).clip(50) ** 0.5, samples), decibels
    )


def band(audio, low_hz, high_hz, rate=RATE, order=10):
    return signal.sosfiltfilt(
        signal.butter(order, [low_hz, high_hz], "bandpass", fs=rate, output="sos"), audio
    )


def held_note(pitch_hz, seconds=2):
    """An open vowel with vibrato."""
    time = np.arange(seconds * RATE) / RATE
    turns = np.cumsum(pitch_hz * (1 + 0.01 * np.sin(2 * np.pi * 5.5 * time))) / RATE
    note = sum(np.sin(2 * np.pi * k * turns) / k for k in range(1, 7500 // pitch_hz))
    for hz, width_hz in ((750, 90), (1200, 110), (2800, 170), (3600, 250)):
        pole = np.exp((2j * hz - width_hz) * np.pi / RATE)
        note = signal.lfilter([1], np.poly([pole, pole.conjugate()]), note)
    return note * signal.windows.tukey(len(note), 0.1 / seconds)


def whispered(speech, size=400, order=18):
    """Noise through each frame's vocal tract, as linear prediction finds it."""
    speech, rng, window = (
        np.append(0, speech[1:] - 0.95 * speech[:-1]),
        np.random.default_rng(0),
        np.hanning(size),
    )
    whisper = np.zeros(len(speech))
    for start in range(0, len(speech) - size, size // 2):
        frame = speech[start : start + size] * window
        lags = signal.correlate(frame, frame)[size - 1 : size + order] + 1e-12 * (np.arange(order + 1) == 0)
        lags[0] *= 1.0001
        tract = np.append(1, -linalg.solve_toeplitz(lags[:-1], lags[1:]))
        breath = signal.lfilter([1], tract, rng.standard_normal(2 * size))[size:]
        whisper[start : start + size] += breath * np.sqrt(window) * frame.std() / breath.std()
    return band(whisper, 300, 7900, order=2)


def _frames(audio, rate):
    size = rate // 20
    return audio[..., : audio.shape[-1] // size * size].reshape(*audio.shape[:-1], -1, size)


def _sounding(voice, rate):
    power = np.mean(_frames(voice, rate) ** 2, 1)
    return power > power.max() / 100


def lost_share(enhance, voice, snr_db=25):
    """Of the sounding 50 ms frames of a voice in pink noise, those that lose over 6 dB."""
    voice = at_level(voice, -26)
    out = enhance(voice + pink_noise(len(voice), -26 - snr_db), RATE)
    before, after = (np.mean(_frames(audio, RATE) ** 2, 1)[_sounding(voice, RATE)] for audio in (voice, out))
    return np.mean(after < before / 4)


def wandering_share(out, voice, pan, rate=RATE):
    """Of the sounding 50 ms frames of a panned voice, those in which it has moved by over 3 dB."""
    left, right = np.sum(_frames(out, rate) * _frames(voice, rate), 2)[:, _sounding(voice, rate)]
    return np.mean(np.abs(20 * np.log10(np.abs(left / pan[0] / (right / pan[1])))) > 3)
