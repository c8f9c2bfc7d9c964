"""Timing, shapes and controls of streams, mostly through models of known gain."""

import subprocess
import sys
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import in_blocks, noise, noisy_speech, snr_db, write_gain_model

from diffbuf.runtime import Enhancer
from diffbuf.runtime.backends import cpu
from diffbuf.runtime.backends.cpu import CpuNetwork
from diffbuf.runtime.config import ModelConfig
from diffbuf.runtime.dsp.front_end import FrontEnd

RATES = [4000, 8000, 11025, 16000, 22050, 44100, 44101, 48000, 96000]
STEPS = [(m, d) for m in (1, 2, 4, 8, 16) for d in range(17 - m)]


@pytest.fixture(scope="module")
def small():
    return Enhancer("small", "cpu")


@pytest.fixture(scope="module")
def halving_model(tmp_path_factory):
    return write_gain_model(tmp_path_factory.mktemp("models") / "half.onnx", 0.5**0.5)


@pytest.fixture
def batches(monkeypatch):
    """The signals of each network call."""
    seen, run = [], CpuNetwork.run
    monkeypatch.setattr(CpuNetwork, "run", lambda self, x, *rest: seen.append(len(x)) or run(self, x, *rest))
    return seen


def tone(rate, hz=440, seconds=1.0):
    return (0.5 * np.sin(2 * np.pi * hz * np.arange(int(rate * seconds)) / rate)).astype(np.float32)


@pytest.mark.parametrize("rate", [*RATES, 384000])
@pytest.mark.parametrize(("m", "d"), [(1, 0), (1, 15), (4, 2), (16, 0)])
def test_latency_is_what_a_measurement_gives(identity_model, rate, m, d):
    stream, click = Enhancer(identity_model, "cpu", m, d).stream(rate), np.zeros(rate, np.float32)
    click[rate // 7] = 1
    out = stream.process(click)
    assert np.argmax(out) - rate // 7 == stream.latency_samples
    assert snr_db(click, np.roll(out, -stream.latency_samples)) > 100
    resampling_ms = 1000 * stream.latency_samples / rate - (510 + (d + m - 1) * 256) / 16
    assert resampling_ms == pytest.approx(0 if rate == 16000 else 32000 / min(rate, 16000), abs=0.15)


@pytest.mark.parametrize("rate", RATES)
def test_the_path_through_the_model_is_aligned_and_undistorted(halving_model, rate):
    audio = tone(rate, 1000) * np.hanning(rate).astype(np.float32)
    assert snr_db(audio / 2, Enhancer(halving_model, "cpu").enhance(audio, rate)) > 60


@given(
    rate=st.sampled_from(RATES),
    steps=st.sampled_from(STEPS),
    sizes=st.lists(st.integers(0, 5000), min_size=1, max_size=4).filter(any),
)
def test_any_cutting_gives_the_same_output(halving_model, rate, steps, sizes):
    enhancer, audio = Enhancer(halving_model, "cpu", *steps), noise((2, rate // 2))
    assert snr_db(enhancer.enhance(audio, rate), in_blocks(enhancer.stream(rate, 2), audio, sizes)) > 100


@pytest.mark.parametrize("noise_scale", [0, 1])
def test_cutting_does_not_matter_to_the_real_model(noise_scale):
    enhancer, audio = Enhancer("small", "cpu", noise_scale=noise_scale), noisy_speech(44100)[:50000]
    assert (
        snr_db(enhancer.enhance(audio, 44100), in_blocks(enhancer.stream(44100), audio, [1, 0, 333, 9000]))
        > 100
    )


@pytest.mark.parametrize("noise_scale", [0, 1])
def test_many_blocks_at_once_equal_one_at_a_time_on_any_number_of_threads(monkeypatch, noise_scale):
    monkeypatch.setattr(cpu, "LONG_CALL_AFTER", 2)
    one, three = (
        Enhancer("small", "cpu", noise_scale=noise_scale, threads=n, offline=True, precision="fp32")
        for n in (1, 3)
    )
    audio = np.stack([noisy_speech(), noisy_speech()[::-1]])
    at_once = in_blocks(one.stream(16000, 2), audio, [14000, 10**5])
    assert set(one._network._stages) == {1, 4}
    assert np.array_equal(at_once, in_blocks(three.stream(16000, 2), audio, [14000, 10**5]))
    assert snr_db(at_once, in_blocks(one.stream(16000, 2), audio, [4096])) > 90


def test_a_failure_on_one_thread_reaches_the_caller(monkeypatch):
    enhancer = Enhancer("small", "cpu", threads=2, offline=True)
    monkeypatch.setattr(enhancer._network._stages[1][2], "run", lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        enhancer.enhance(noisy_speech(), 16000)


@pytest.mark.parametrize("compression", ["exponent", "log", "none"])
@pytest.mark.parametrize(
    ("n_fft", "hop", "window"), [(638, 160, "hann"), (510, 128, "sqrthann"), (63, 50, "hann")]
)
def test_other_front_ends_equal_torchs(tmp_path, n_fft, hop, window, compression):
    torch = pytest.importorskip("torch")
    front_end = FrontEnd(16000, n_fft, hop, window, compression, 0.7, 0.3, "none")
    gain, audio = np.linspace(1, 0.2, front_end.bins), np.pad(noise(4000), (0, 1400))
    path = write_gain_model(tmp_path / "tilt.onnx", gain, ModelConfig(front_end))
    weights = torch.hann_window(n_fft) ** (1 if window == "hann" else 0.5)
    spectra = torch.stft(torch.from_numpy(audio), n_fft, hop, window=weights, return_complex=True)
    size, gain = spectra.abs(), torch.tensor(gain[:, None], dtype=torch.float32)
    size = {"exponent": size * gain ** (1 / 0.7), "log": (gain * size.log1p()).expm1(), "none": size * gain}
    expected = torch.istft(
        torch.polar(size[compression], spectra.angle()), n_fft, hop, window=weights, length=5400
    )
    assert snr_db(expected, in_blocks(Enhancer(path, "cpu", 1, 3).stream(16000), audio, [7])) > 90


@pytest.mark.parametrize(
    "shape", [(0,), (1,), (300,), (1, 1), (1, 900), (900, 1), (2, 0), (0, 2), (900, 6), (2, 900)]
)
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_enhance_keeps_shape_and_alignment(identity_model, shape, dtype):
    audio = noise(shape).astype(dtype)
    audio.flags.writeable = False
    out = Enhancer(identity_model, "cpu").enhance(audio, 48000)
    assert (out.shape, out.dtype) == (shape, np.float32)
    np.testing.assert_allclose(out, audio, atol=1e-5)


def test_flush_has_the_layout_of_the_blocks(identity_model):
    stream = Enhancer(identity_model, "cpu").stream(16000)
    for shape in [(10,), (1, 10)]:
        stream.process(noise(shape))
        assert stream.flush().shape == (*shape[:-1], stream.latency_samples)


def test_channels_last_blocks_give_the_same_audio(halving_model):
    enhancer, audio = Enhancer(halving_model, "cpu"), noise((2, 9000))
    first, last = enhancer.stream(48000, 2), enhancer.stream(48000, 2, channels_last=True)
    for block in np.split(audio, [0, 1, 3, 7000], 1):
        out = last.process(np.ascontiguousarray(block.T))
        assert out.flags.c_contiguous and np.array_equal(out.T, first.process(block))
    assert np.array_equal(last.flush().T, first.flush())
    with pytest.raises(ValueError, match=r"\(frames, 2\)"):
        last.process(audio)


@pytest.mark.parametrize(("channels", "channels_last"), [(1, False), (2, False), (2, True)])
def test_16_bit_pcm_comes_back_exactly_and_saturates(identity_model, tmp_path, channels, channels_last):
    stream = Enhancer(identity_model, "cpu").stream(8000, channels, channels_last=channels_last)
    pcm = np.random.default_rng(0).integers(-32768, 32768, 4000).astype("<i2")
    with pytest.raises(ValueError, match="not whole frames"):
        stream.process_pcm16(b"\0" * (2 * channels + 1))
    delay = 2 * channels * stream.latency_samples
    parts = b"", pcm[:160].tobytes(), memoryview(pcm[160:]), bytearray(delay)
    assert b"".join(map(stream.process_pcm16, parts)) == bytes(delay) + pcm.tobytes()
    loud = Enhancer(write_gain_model(tmp_path / "loud.onnx", 2), "cpu").stream(16000)
    out = np.frombuffer(loud.process_pcm16(pcm.tobytes()), "<i2")[loud.latency_samples :]
    assert np.abs(out - (4.0 * pcm[: len(out)]).clip(-32768, 32767)).max() <= 1


def test_voice_share_tells_speech_from_noise_whatever_the_mix(small):
    stream, shares = small.stream(48000), []
    stream.mix = 0
    assert stream.voice_share == 0
    for block in noisy_speech(48000)[: 48 * 3600].reshape(-1, 4800):
        stream.process(block)
        shares.append(stream.voice_share)
    assert max(shares[:3] + shares[31:34]) < 0.05 and 0.8 < np.median(shares[6:27]) <= 1


def test_a_caller_may_reuse_its_block(identity_model):
    stream, audio, block = (
        Enhancer(identity_model, "cpu").stream(48000),
        noise((40, 512)),
        np.empty(512, np.float32),
    )
    outputs = [np.copyto(block, row) or stream.process(block) for row in audio]
    assert snr_db(audio.ravel(), np.concatenate([*outputs, stream.flush()])[stream.latency_samples :]) > 100


def test_enhance_blocks_equals_enhance(halving_model):
    enhancer, audio = Enhancer(halving_model, "cpu"), noise((2, 12 * 8000))
    pieces = enhancer.enhance_blocks(np.split(audio, [10, 10, 400, 5000], 1), 8000, 2)
    assert snr_db(enhancer.enhance(audio, 8000), np.concatenate(list(pieces), 1)) > 100


def test_a_streams_memory_is_flat(identity_model):
    stream, block, used = Enhancer(identity_model, "cpu").stream(44100), noise(44100), []
    tracemalloc.start()
    for _ in range(30):
        stream.process(block)
        used.append(tracemalloc.get_traced_memory()[0])
    tracemalloc.stop()
    assert used[-1] < used[3] + 100_000


def test_sampling_is_seeded_and_reset_restarts_it():
    audio = noisy_speech()[:12000]
    stream, same, other = (
        Enhancer("small", "cpu", noise_scale=1, seed=seed).stream(16000) for seed in (1, 1, 2)
    )
    first = stream.process(audio)
    stream.reset()
    assert np.array_equal(first, stream.process(audio))
    assert np.array_equal(first, same.process(audio))
    assert 5 < snr_db(first, other.process(audio)) < 60


def test_identical_channels_cost_one_until_they_differ(batches):
    small = Enhancer("small", "cpu", link_channels=False)
    left = noisy_speech()[:24000]
    right = np.concatenate([left[:12000], noise(12000)])
    stream = small.stream(16000, 3)
    first = stream.process(np.stack([left, right, left])[:, :12000])
    assert set(batches) == {1}
    out = np.concatenate([first, stream.process(np.stack([left, right, left])[:, 12000:])], 1)
    assert set(batches) == {1, 2}
    assert snr_db([small.stream(16000).process(signal) for signal in (left, right, left)], out) > 90


def test_streams_stepped_together_join_and_leave_and_sound_as_alone(small, batches):
    # (rate, block, first round, rounds)
    plans = [(16000, 1024, 0, 14), (48000, 3072, 3, 8), (8000, 300, 1, 13), (16000, 2048, 9, 5)]
    signals = [
        np.roll(noisy_speech(rate), -rate * first)[: size * count].reshape(count, size)
        for rate, size, first, count in plans
    ]
    streams, outputs = [small.stream(plan[0]) for plan in plans], [[] for _ in plans]
    for now in range(14):
        present = [i for i, (_, _, first, count) in enumerate(plans) if first <= now < first + count]
        blocks = small.process_many(
            [streams[i] for i in present], [signals[i][now - plans[i][2]] for i in present]
        )
        for i, block in zip(present, blocks, strict=True):
            outputs[i].append(block)
    assert max(batches) == 4
    for (rate, *_), signal, output in zip(plans, signals, outputs, strict=True):
        assert snr_db(small.stream(rate).process(signal.ravel()), np.concatenate(output)) > 80


def test_streams_of_one_model_run_on_several_threads(small):
    signals = np.split(noisy_speech()[:48000], 3)
    with ThreadPoolExecutor(3) as pool:
        outputs = list(pool.map(lambda audio: in_blocks(small.stream(16000), audio, [500]), signals))
    assert snr_db(small.enhance_many(signals, [16000] * 3), outputs) > 90


@pytest.mark.parametrize("rate", [16000, 44100])
@pytest.mark.parametrize(
    ("settings", "gain"),
    [
        ({"mix": 0}, 1),
        ({"mix": 0.75}, 0.25),
        ({"max_attenuation_db": 20}, 0.1),
        ({"max_attenuation_db": 0}, 1),
    ],
)
def test_the_dry_path_is_delay_matched(tmp_path, rate, settings, gain):
    enhancer, audio = Enhancer(write_gain_model(tmp_path / "mute.onnx", 0), "cpu", **settings), noise(rate)
    assert snr_db(gain * audio, enhancer.enhance(audio, rate)) > 100


@given(
    rate=st.sampled_from([16000, 44100]),
    m=st.sampled_from([1, 4]),
    changes=st.lists(
        st.tuples(st.integers(0, 4000), st.integers(0, 12), st.floats(0, 1)), min_size=1, max_size=5
    ),
)
def test_controls_change_without_clicks_and_latency_follows(halving_model, rate, m, changes):
    stream, audio = Enhancer(halving_model, "cpu", m).stream(rate), tone(rate, 97, 3)
    parts, at = [stream.process(audio[: rate // 2])], rate // 2
    for size, stream.lookahead_frames, stream.mix in changes:
        parts += map(stream.process, np.array_split(audio[at : at + size], 9))
        at += size
    out = np.concatenate([*parts, stream.process(audio[at:])])
    assert np.abs(np.diff(out[rate // 3 :])).max() < 1.5 * np.abs(np.diff(audio)).max()
    expected = (1 - stream.mix / 2) * audio[-rate // 2 - stream.latency_samples : -stream.latency_samples]
    assert snr_db(expected, out[-rate // 2 :]) > 50


def test_after_a_change_of_lookahead_the_output_is_that_of_the_new_one(small):
    audio, stream = noisy_speech()[:32000], small.stream(16000)
    for stream.lookahead_frames, part in [(5, np.s_[:9000]), (12, np.s_[9000:20000]), (0, np.s_[20000:])]:
        steady = Enhancer("small", "cpu", 4, stream.lookahead_frames).stream(16000).process(audio)
        settled = 0 if part.start is None else 5000
        assert snr_db(steady[part][settled:], stream.process(audio[part])[settled:]) > 100


def test_the_runtime_imports_no_torch_pedalboard_or_scipy_signal():
    code = "import sys; from diffbuf.runtime import Enhancer; Enhancer('small', 'cpu'); print(*sys.modules)"
    modules = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    assert not set(modules.split()) & {"torch", "pedalboard", "scipy.signal", "soundfile", "click"}
