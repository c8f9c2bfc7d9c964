"""Channels that share a voice keep it at its place, and channels that do not are left alone."""

import numpy as np
import pytest
from support import in_blocks, noise, snr_db, speech
from voices import wandering_share

from diffbuf.runtime import Enhancer


@pytest.fixture(scope="module")
def enhancers():
    return [Enhancer("small", "cpu", offline=True, threads=1, link_channels=link) for link in (True, False)]


@pytest.mark.parametrize(("rate", "pan"), [(16000, (1, 0.4)), (48000, (-0.4, 1))])
def test_a_panned_talker_stays_put(enhancers, rate, pan):
    clean = np.outer(pan, speech(rate))
    linked, apart = (e.enhance(clean + noise(clean.shape, level=0.04), rate) for e in enhancers)
    assert (
        wandering_share(linked, speech(rate), pan, rate)
        <= 0.02
        < wandering_share(apart, speech(rate), pan, rate)
    )
    assert snr_db(clean, linked) > snr_db(clean, apart)


def test_two_microphones_with_a_talker_each_are_cleaned_as_well_as_apart(enhancers):
    clean = np.stack([speech(), np.roll(speech(), 30000)])
    linked, apart = (e.enhance(clean + noise(clean.shape, level=0.03), 16000) for e in enhancers)
    for channel in range(2):
        assert snr_db(clean[channel], linked[channel]) > snr_db(clean[channel], apart[channel]) - 0.1


def test_linking_does_not_depend_on_blocks(enhancers):
    audio = np.outer([1, 1, 0.5], speech(44100)[:80000]) + noise(80000, level=0.02)
    audio[1, 50000:] *= 0.3
    assert (
        snr_db(enhancers[0].enhance(audio, 44100), in_blocks(enhancers[0].stream(44100, 3), audio, [777]))
        > 90
    )
