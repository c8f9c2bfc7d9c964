"""The Pipecat example in a real pipeline.

Pipecat installs another build of ONNX Runtime, so it has an environment of its own, which
.ci/check-install makes. DIFFBUF_PIPECAT_PYTHON names its interpreter.
"""

import json
import os
import subprocess
from pathlib import Path

import numpy as np
import pytest
from support import level_db, noise, noisy_speech

from diffbuf.runtime import Enhancer


@pytest.fixture
def call():
    if not (python := os.environ.get("DIFFBUF_PIPECAT_PYTHON")):
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)("DIFFBUF_PIPECAT_PYTHON is not set")

    def run(pcm, rate, controls):
        """The (frames, channels) that leave the transport, and its log."""
        arguments = map(json.dumps, (rate, pcm.shape[1], controls))
        command = [python, Path(__file__).with_name("pipecat_call.py"), *arguments]
        result = subprocess.run(command, input=pcm.tobytes(), capture_output=True, timeout=120)
        log = result.stderr.decode()
        assert result.returncode == 0 and "network use" not in log, log
        return np.frombuffer(result.stdout, "<i2").reshape(pcm.shape), log

    return run


def to_pcm(*channels):
    return (32768 * np.stack(channels, axis=1)).astype("<i2")


@pytest.mark.parametrize(("rate", "channels"), [(8000, 1), (48000, 2)])
def test_the_transport_passes_on_what_a_stream_gives(call, rate, channels):
    speech = noisy_speech(rate)[: 2 * rate]
    pcm = to_pcm(*[speech, speech[::-1]][:channels])
    heard, _ = call(pcm, rate, {})
    expected = Enhancer(latency_ms=48).stream(rate, channels).process_pcm16(pcm.tobytes())
    assert np.frombuffer(expected, "<i2") / 32768 == pytest.approx(heard.ravel() / 32768, abs=0.002)


def test_control_frames_switch_and_limit_it_at_a_constant_delay(call):
    pcm, latency = to_pcm(noise(4 * 16000, level=0.03)), Enhancer(latency_ms=48).stream(16000).latency_samples
    controls = {
        50: ["FilterEnableFrame", False],
        60: ["FilterUpdateSettingsFrame", {"mix": 0.5}],
        100: ["FilterEnableFrame", True],
        150: ["FilterUpdateSettingsFrame", {"mix": 1, "max_attenuation_db": 12}],
        160: ["FilterUpdateSettingsFrame", {"mix": 7}],
        170: ["FilterUpdateSettingsFrame", {"mics": 0}],
    }
    heard, log = call(pcm, 16000, controls)
    halves = heard.reshape(8, -1)[1::2]  # the second half of each second
    gains_db = [level_db(half) - level_db(pcm) for half in halves]
    assert gains_db[0] < -20
    assert np.array_equal(halves[1], np.roll(pcm, latency).reshape(8, -1)[3])
    assert gains_db[2:] == pytest.approx([-6, -12], abs=1)
    assert "mix must be from 0" in log and "not ['mics']" in log
