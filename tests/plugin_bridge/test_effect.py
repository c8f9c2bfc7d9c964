"""DiffusionBuffer, alone and in containers."""

import subprocess
import sys

import numpy as np
import pedalboard
import pytest
import soundfile
from pedalboard import Compressor, Gain, HighpassFilter, Mix, Pedalboard
from plugins import in_blocks, needs_bridge, run_script
from support import REPOSITORY, level_db, noisy_speech, snr_db, speech, write_gain_model

from diffbuf.plugin_bridge import Chain, DiffusionBuffer
from diffbuf.runtime import Enhancer

native = pytest.param(Pedalboard, marks=needs_bridge)
hosts = pytest.mark.parametrize(
    "host", [lambda effects: effects[0], Chain, native], ids=["alone", "ours", "native"]
)


@pytest.fixture(scope="module")
def muting(tmp_path_factory):
    """Removes everything, so that only the dry path is heard."""
    return Enhancer(write_gain_model(tmp_path_factory.mktemp("models") / "muting.onnx", 0), "cpu")


def tone(frames, rate=16000):
    return (0.5 * np.sin(2 * np.pi * 100 * np.arange(frames) / rate)).astype(np.float32)


def lag(reference, delayed):
    return int(np.correlate(delayed, reference[:-6000]).argmax())


@needs_bridge
@pytest.mark.parametrize("rate", [16000, 44100, 48000])
def test_a_nested_native_board_equals_the_effect_alone(small, rate):
    audio, effect = noisy_speech(rate)[: 3 * rate // 2], DiffusionBuffer(small)
    board = Pedalboard([Gain(0), Pedalboard([pedalboard.Chain([effect])])])
    assert snr_db(expected := DiffusionBuffer(small)(audio, rate), in_blocks(board, audio, rate)) > 80
    assert snr_db(expected, board(audio, rate)) > 80
    assert snr_db(expected, small.enhance(audio, rate)) > 80
    assert effect.reported_latency_samples == effect.latency_samples == small.stream(rate).latency_samples


@needs_bridge
def test_the_default_effect_cleans_speech_in_a_board():
    clean, noisy = speech()[:32000], noisy_speech()[:32000]
    board = Pedalboard([DiffusionBuffer()])
    assert board[0].enhancer.model_name == "base"
    assert snr_db(clean, board(noisy, 16000)) > snr_db(clean, noisy) + 4


def test_without_the_bridge_our_chain_gives_the_same(small, no_bridge):
    effect, audio = DiffusionBuffer(small), noisy_speech()[:16000]
    assert not isinstance(effect, pedalboard.Plugin)
    assert snr_db(small.enhance(audio, 16000), in_blocks(Chain([Gain(0), effect]), audio, 16000)) > 80


@hosts
def test_stereo_in_either_layout_and_any_blocks(small, host):
    audio = np.stack([noisy_speech(44100), speech(44100)])[:, 10000:40000]
    chain, expected = host([DiffusionBuffer(small)]), small.enhance(audio, 44100)
    assert snr_db(expected, in_blocks(chain, audio, 44100, [64, 0, 1, 2, 1000, 9000])) > 80
    assert snr_db(expected.T, chain(audio.T.copy(), 44100)) > 80


@hosts
def test_a_reset_repeats_the_sampling_noise(host):
    chain, audio = host([DiffusionBuffer("small", "cpu", noise_scale=1)]), noisy_speech()[:8000]
    assert np.array_equal(chain(audio, 16000), chain(audio, 16000))


@hosts
def test_a_new_rate_or_channel_count_begins_a_new_stream(identity_model, host):
    effect = DiffusionBuffer(identity_model)
    chain = host([effect])
    chain(tone(20000), 16000, reset=False)
    for rate, channels in [(48000, 1), (48000, 2), (22050, 3), (16000, 1)]:
        audio = np.tile(noisy_speech(rate)[:20000], (channels, 1))
        expected = effect.enhancer.stream(rate, channels).process(audio)
        assert snr_db(expected, chain(audio, rate, reset=False)) > 80


@needs_bridge
def test_use_alone_does_not_leave_a_board_with_the_wrong_rate(identity_model):
    effect, audio = DiffusionBuffer(identity_model), noisy_speech(48000)[:20000]
    board = Pedalboard([effect])
    board(audio, 48000, reset=False)
    effect(audio, 8000, reset=False)
    assert snr_db(effect.enhancer.stream(48000).process(audio), board(audio, 48000, reset=False)) > 80


@hosts
@pytest.mark.parametrize("reset", [True, False])
def test_bad_rates_and_scales_reach_the_caller(identity_model, host, reset):
    chain, audio = host([DiffusionBuffer(identity_model)]), tone(20000)
    for rate in (0, -16000, float("nan"), 16, 16, 1e9):
        with pytest.raises(ValueError, match="sample rate must be"):
            chain(audio, rate, reset=reset)
    with pytest.raises(ValueError, match="32768"):
        chain(audio * 32768, 16000, reset=reset)
    assert snr_db(audio, in_blocks(chain, audio, 16000)) > 60


@hosts
def test_absurd_channel_counts_are_refused(identity_model, host):
    with pytest.raises((ValueError, RuntimeError), match="channel"):
        host([DiffusionBuffer(identity_model)])(np.zeros((100, 200), np.float32), 16000)


@hosts
@pytest.mark.parametrize(("name", "value"), [("mix", 0.5), ("max_attenuation_db", 20 * np.log10(2))])
def test_controls_change_while_running_without_a_click(muting, host, name, value):
    effect, audio = DiffusionBuffer(muting), tone(16040)
    chain = host([effect])
    before = chain(audio[:8040], 16000, reset=False)
    setattr(effect, name, value)
    output = np.concatenate([before, chain(audio[8040:], 16000, reset=False)])
    assert level_db(before) < -100
    assert snr_db(audio[8000 : len(output)] / 2, output[8000:]) > 60  # and the dry path is aligned
    assert np.abs(np.diff(output)).max() < np.abs(np.diff(audio)).max()
    assert snr_db(audio / 2, chain(audio, 16000)) > 60  # a reset keeps settings


@pytest.mark.parametrize("host", [lambda effects: effects[0], Chain])
def test_lookahead_changes_at_once_outside_native_containers(identity_model, host):
    effect, audio = DiffusionBuffer(identity_model, lookahead_frames=2), noisy_speech()[:24000]
    chain = host([effect])
    assert effect.latency_samples is None
    chain(audio[:8000], 16000, reset=False)
    before = effect.latency_samples
    effect.lookahead_frames = 6
    assert effect.latency_samples == before + 4 * 256
    assert lag(audio[8000:], chain(audio[8000:], 16000, reset=False)) == effect.latency_samples


@needs_bridge
def test_lookahead_waits_for_a_reset_in_a_native_container(identity_model):
    board, audio = Pedalboard([DiffusionBuffer(identity_model, lookahead_frames=2)]), noisy_speech()[:24000]
    first = board(audio[:4000], 16000, reset=False)
    before = board[0].latency_samples
    board[0].lookahead_frames = 6
    output = np.concatenate([first, board(audio[4000:], 16000, reset=False)])  # a longer block too
    assert board[0].latency_samples == before
    assert snr_db(audio[:-before], output) > 60
    board.reset()
    assert snr_db(audio, in_blocks(board, audio, 16000)) > 60
    assert board[0].reported_latency_samples == board[0].latency_samples == before + 4 * 256


def test_effects_share_a_model_but_not_settings(small):
    first, second = DiffusionBuffer(small, mix=0.5), DiffusionBuffer(small)
    second.lookahead_frames = 0
    assert (first.mix, second.mix, small.mix) == (0.5, 1, 1)
    assert (first.lookahead_frames, second.lookahead_frames, small.lookahead_frames) == (2, 0, 2)
    assert first.enhancer._network is second.enhancer._network
    with pytest.raises(TypeError, match="ready Enhancer"):
        DiffusionBuffer(small, device="cpu")
    with pytest.raises(ValueError, match="mix must be"):
        first.mix = 2


@needs_bridge
def test_mix_aligns_effects_of_32_and_112_ms_and_the_dry_signal(identity_model):
    effects = [DiffusionBuffer(identity_model, latency_ms=latency_ms) for latency_ms in (32, 112)]
    board, audio = Pedalboard([Mix([*effects, Gain(0)])]), noisy_speech()[:24000]
    first = board(audio[:8000], 16000, reset=False)
    effects[0].lookahead_frames = 3  # it waits for a reset here too
    output = np.concatenate([first, board(audio[8000:], 16000, reset=False)])
    assert snr_db(3 * audio[: -effects[1].latency_samples], output) > 60
    assert snr_db(3 * audio, board(audio, 16000)) > 60


@pytest.mark.parametrize("bridged", [pytest.param(True, marks=needs_bridge), False])
def test_a_misspelt_attribute_raises_with_a_suggestion(small, bridged, request):
    if not bridged:
        request.getfixturevalue("no_bridge")
    effect = DiffusionBuffer(small)
    assert isinstance(effect, pedalboard.Plugin) == bridged
    for name, suggestion in [
        ("wet_level", "can be changed are mix, max_attenuation_db"),
        ("max_attenuation", "Did you mean 'max_attenuation_db'"),
        ("latency_ms", "Did you mean 'enhancer.latency_ms'"),
    ]:
        with pytest.raises(AttributeError, match=suggestion):
            setattr(effect, name, 0.5)
        with pytest.raises(AttributeError, match=suggestion):
            getattr(effect, name)
    for name in ("latency_samples", "enhancer", "bridge_obstacle"):
        with pytest.raises(AttributeError, match="no setter"):
            setattr(effect, name, None)


def test_a_subclass_may_add_attributes(small):
    class Labelled(DiffusionBuffer):
        pass

    effect = Labelled(small)
    effect.label = "host"
    assert effect.label == "host"


def test_the_effect_needs_neither_portaudio_nor_torch():
    result = run_script("""
        import sys
        import numpy as np
        from diffbuf.plugin_bridge import DiffusionBuffer

        DiffusionBuffer("small")(np.zeros(999), 16000)
        print({"sounddevice", "torch"} & sys.modules.keys())
    """)
    assert result.stdout == "set()\n"


@needs_bridge
def test_the_file_example_equals_one_whole_call(tmp_path):
    audio = np.stack([noisy_speech(44100), speech(44100)])[:, :60001]
    soundfile.write(tmp_path / "in.wav", audio.T, 44100, "FLOAT")
    example = REPOSITORY / "examples" / "pedalboard_file.py"
    subprocess.run(
        [sys.executable, example, tmp_path / "in.wav", tmp_path / "out.wav", "--model", "small"], check=True
    )
    board = Pedalboard([HighpassFilter(80), DiffusionBuffer("small"), Compressor(threshold_db=-18, ratio=3)])
    assert snr_db(board(audio, 44100), soundfile.read(tmp_path / "out.wav")[0].T) > 50
