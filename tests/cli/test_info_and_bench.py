"""``diffbuf info`` and ``diffbuf bench``. Nothing here depends on how fast the machine is."""

import importlib.metadata
import re

import pytest
from click.testing import CliRunner

from diffbuf.cli.main import COMMANDS, main
from diffbuf.runtime import Enhancer, timing


def run(*arguments):
    result = CliRunner().invoke(main, list(map(str, arguments)))
    assert result.exit_code == 0, result.output
    return result.output


def test_help_lists_every_command():
    assert re.findall(r"^  ([a-z]+) ", run("--help"), re.MULTILINE) == list(COMMANDS)


def test_info_shows_the_model_its_latencies_and_the_providers():
    output = run("info", "--model", "small")
    assert "1,901,157 parameters" in output
    assert re.findall(r"^ +(\d+) ", output, re.MULTILINE) == ["32", "48", "64", "80", "112", "144", "208"]
    assert re.search(r"112 +4 +2 +\(default\)", output)
    assert "CPUExecutionProvider" in output
    assert f"auto picks: {Enhancer('small').device}" in output


def test_info_finds_a_double_install(monkeypatch):
    monkeypatch.setattr(importlib.metadata, "distributions", lambda name: [name])
    assert "both installed" in run("info")


@pytest.mark.parametrize(
    ("rtf_of", "streams"), [(lambda n: n / 20.5, 20), (lambda n: 0.3 + n / 15, 10), (lambda n: 2, 0)]
)
def test_bench_counts_only_streams_that_kept_up(identity_model, monkeypatch, rtf_of, streams):
    monkeypatch.setattr(
        timing, "measure_speed", lambda *_, streams=1, **__: timing.Speed(rtf_of(streams), 1, 2, 3)
    )
    output = run("bench", "--model", identity_model, "--sample-rate", 48000)
    assert "113.9 ms (5466 samples at 48000 Hz)" in output
    assert streams - 1 <= int(re.search(r"Real-time streams: (\d+)", output)[1]) <= streams
    assert ("Too slow for a live stream" in output) == (streams == 0)


def test_speed_is_time_over_audio(identity_model, monkeypatch):
    ticks = iter(range(10**6))
    monkeypatch.setattr(timing.time, "perf_counter", lambda: 0.016 * next(ticks))
    speed = timing.measure_speed(Enhancer(identity_model, "cpu"), 44100, channels=2, seconds=0.1)
    assert (speed.rtf, speed.median_ms, speed.worst_ms) == pytest.approx((0.25, 16, 16))
