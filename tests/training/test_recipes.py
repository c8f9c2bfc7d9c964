import copy

import numpy as np
import pytest
import torch
from accelerate import Accelerator
from batches import NARROW, examples
from corpora import hiss, voice
from support import noisy_speech, snr_db
from torch import nn

from diffbuf.models import load_checkpoint
from diffbuf.runtime.dsp import level, stft
from diffbuf.runtime.dsp.front_end import FrontEnd
from diffbuf.training import spectra
from diffbuf.training.learner import Learner
from diffbuf.training.muon import Muon
from diffbuf.training.objectives import Batch, objective_for, signal_loss
from diffbuf.training.presets import PRESETS, Plan, Recipe
from diffbuf.training.short_buffer import with_short_buffer


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


class Spy(nn.Module):
    """A network that answers with a given function, and remembers what it was asked."""

    def __init__(self, answer):
        super().__init__()
        self.answer, self.calls = answer, []

    def forward(self, x, y, t):
        self.calls.append((x, y, t))
        return self.answer(x, y, t)


def column(values):
    return torch.tensor(values, dtype=torch.float32)[:, None]


@pytest.mark.parametrize(
    "front",
    [
        FrontEnd(),
        FrontEnd(n_fft=638, hop=160, window="sqrthann", compression="log"),
        FrontEnd(compression="none"),
    ],
)
def test_the_front_end_equals_the_runtimes(front):
    audio = voice(0) + hiss(0, 48000)
    audio[:3000] *= 0.01  # the tracker has to rise as well as fall
    frames, expected = (part[0] for part in stft.Analysis(front, 1).push(audio[None]))
    expected = stft.compress(expected / level.TrackedLevel()(frames, expected)[:, None], front)

    ours = spectra.stft(torch.from_numpy(np.pad(audio, (front.n_fft // 2, 0), "reflect"))[None], front)
    actual = spectra.compress(ours * spectra.level_gain(ours, torch.zeros(1, 1)), front)[0].numpy()
    assert np.linalg.norm(actual - expected) < 1e-4 * np.linalg.norm(expected)


@pytest.mark.parametrize("name", ["small", "base"])
def test_presets_are_the_bundled_models(name):
    bundled = load_checkpoint(name)
    assert (bundled.network.settings, bundled.config) == (PRESETS[name].network, PRESETS[name].config)


def test_the_carried_loss_shows_the_network_every_schedule_that_streams_use():
    config, batch = PRESETS["small"].config, examples(100, 32)
    spy = Spy(lambda x, y, t: y)
    objective_for(spy, config, one_call_share=0.2)(batch)
    state, _, times = spy.calls[-1]
    assert {tuple(row) for row in times.tolist()} == {
        tuple(config.network_times(m)) for m in (1, 2, 4, 8, 16)
    }
    # Most start from an earlier estimate, for which the network saw only noisy frames.
    assert len(spy.calls[0][0]) in (72, 73) and torch.equal(*spy.calls[0][:2])
    # The others with several steps are noised from the clean signal, at the SDE's full deviation.
    rest = (torch.arange(100) >= len(spy.calls[0][0])) & (times[:, 0] < 0.9)
    t = times[rest].repeat(1, 2)[:, None, :, None]
    z = (state[rest] - torch.lerp(batch.clean[rest], batch.noisy[rest], t)) / torch.tensor(
        config.sde.std(t.numpy())
    )
    assert 2 * z.square().mean() == pytest.approx(1, abs=0.03)


@pytest.mark.parametrize("compression", ["exponent", "log", "none"])
def test_resynthesis_gives_the_signal_back(compression):
    front, audio = FrontEnd(compression=compression), torch.from_numpy(voice(0, 1) + hiss(0, 16000))[None]
    back = spectra.inverse_stft(
        spectra.expand(spectra.compress(spectra.stft(audio, front), front), front), front
    )
    assert torch.allclose(back, audio[:, 255 : 255 + back.shape[1]], atol=1e-5)


def test_the_signal_loss_counts_only_what_resynthesis_keeps():
    front, (clean, noisy, scale) = FrontEnd(compression="none"), examples(2, 32)
    unheard = clean.clone()
    unheard[:, 1, :, 0] += 1  # the imaginary part at 0 Hz
    assert signal_loss(unheard, clean, scale, front) < 1e-6 * signal_loss(noisy, clean, scale, front)


@torch.no_grad()
def test_the_short_buffer_starts_close_to_the_model_that_it_is_made_of():
    long, short = load_checkpoint("small"), Plan.shortening("small").start
    assert (short.config.buffer_frames, short.network.settings.strides) == (4, (2, 2, 1, 1))
    front = long.config.front_end
    noisy = spectra.stft(torch.from_numpy(noisy_speech()[: 127 * 256 + 510])[None], front)
    y = spectra.compress(noisy * spectra.level_gain(noisy, torch.zeros(1, 1)), front)
    expected, actual = (
        c.network(y, y, torch.full((1, c.config.buffer_frames), 0.999)) for c in (long, short)
    )
    assert snr_db(expected, actual) > snr_db(expected, y) + 12
    with pytest.raises(ValueError, match="such as base"):
        with_short_buffer(short)


def test_data_prediction_keeps_the_history_clean_and_scores_only_the_buffer():
    config, batch = PRESETS["paper-dp"].config, examples(8, 64)
    clean = batch.clean
    spy = Spy(lambda x, y, t: clean + torch.where(torch.arange(64)[:, None] < 48, 99, 0.5))
    assert objective_for(spy, config)(batch) == pytest.approx(0.5)
    state, _, times = spy.calls[0]
    assert torch.allclose(state[:, :, :48], clean[:, :, :48], atol=1e-6)
    assert times[0].tolist() == config.network_times().tolist()


def test_the_true_score_has_no_score_matching_loss():
    config, batch = PRESETS["paper-dsm"].config, examples(8, 64)
    clean = batch.clean
    t, std = column(config.schedule()), column(config.sde.std(config.schedule()))
    true_score = Spy(lambda x, y, _: (torch.lerp(clean, y, t) - x) / std.clamp_min(1e-6) ** 2)
    assert objective_for(true_score, config)(batch) < 1e-6
    assert true_score.calls[0][2][0].tolist() == config.network_times().tolist()
    assert objective_for(Spy(lambda x, y, t: 0 * x), config)(batch) == pytest.approx(1, abs=0.1)


def test_random_times_ascend_between_fixed_ends():
    config, spy = PRESETS["paper-dp"].config, Spy(lambda x, y, t: y)
    objective_for(spy, config, random_times=True)(examples(8, 64))
    times = spy.calls[0][2][:, 48:]
    assert (times.diff() > 0).all() and len(times[:, 5].unique()) > 1
    assert torch.allclose(times[:, [0, -1]], torch.tensor([config.t_min, config.t_max]))


def test_muon_equals_pytorchs_on_kernels_seen_as_matrices():
    layers = [nn.Conv2d(4, 6, 3), nn.Conv2d(4, 6, 3), nn.ConvTranspose2d(6, 4, 3)]

    def matrix(layer, kernel):
        return kernel.detach().movedim(int(layer.transposed), 0).flatten(1).clone()

    before = [matrix(layer, layer.weight) for layer in layers]
    matrices = [nn.Parameter(values.clone()) for values in before]
    theirs = torch.optim.Muon(matrices, 0.01, weight_decay=0.05, adjust_lr_fn="match_rms_adamw")
    ours = Muon(layers, weight_decay=0.05)
    for group in ours.param_groups:
        group["lr"] = 0.01
    for _ in range(3):
        for layer, twin in zip(layers, matrices, strict=True):
            layer.weight.grad = torch.randn_like(layer.weight)
            twin.grad = matrix(layer, layer.weight.grad)
        ours.step(), theirs.step()
    for layer, twin, start in zip(layers, matrices, before, strict=True):  # theirs works in bfloat16
        assert (matrix(layer, layer.weight) - twin).norm() < 0.05 * (twin - start).norm()


def test_the_rate_warms_up_holds_and_anneals_under_either_budget():
    by_steps, by_time = Recipe(1.0, 10000), Recipe(1.0, None, minutes=10)
    assert [by_steps.rate(s, 0) for s in (49, 2000, 6500)] == pytest.approx([0.5, 1, 0.505])
    assert [by_time.rate(5000, s) for s in (120, 390, 600)] == pytest.approx([1, 0.505, 0.005])


def learner_for(preset, **changes):
    plan = Plan.from_preset(preset, NARROW, **changes)
    return Learner(plan.start, plan.recipe, Accelerator(cpu=True), compiled=False), plan.start.network


def weights_of(network):
    return nn.utils.parameters_to_vector(network.parameters()).detach()


@pytest.mark.parametrize("poison", [torch.nan, torch.inf, 1e30])
@pytest.mark.parametrize("preset", ["tiny", "paper-dp"])
def test_a_batch_with_a_non_finite_loss_is_dropped_and_learning_goes_on(preset, poison):
    (learner, _), batch = learner_for(preset), examples(2, 64)
    assert learner.step(
        batch._replace(noisy=batch.noisy.index_fill(2, torch.tensor(60), poison)), 1e-3, 0, 1
    ).isnan()
    assert learner.step(batch, 1e-3, 1, 1).isfinite()
    assert learner.is_finite()


def test_micro_batches_add_up_to_the_whole_batch():
    batch = examples(3, 64)
    (whole, first), (parts, second) = (learner_for("paper-predictive") for _ in range(2))
    assert whole.step(batch, 1e-3, 0, 3) == pytest.approx(parts.step(batch, 1e-3, 0, 2).item(), rel=1e-5)
    assert (weights_of(first) - weights_of(second)).abs().mean() < 1e-5


def test_the_result_of_the_papers_recipe_is_the_moving_average():
    learner, network = learner_for("paper-dp", ema_decay=0.75)
    before = weights_of(network)
    learner.step(examples(1, 64), 0.01, 1000, 1)
    assert not torch.equal(before, weights_of(network))
    assert torch.allclose(
        weights_of(learner.result.network), before.lerp(weights_of(network), 0.25), atol=1e-6
    )


@pytest.mark.parametrize("preset", ["tiny", "paper-dsm"])
def test_the_loss_is_one_graph_that_never_reads_the_device(preset):
    """A break or a host read would split the CUDA graph. Meta tensors hold no values to read."""
    start = Plan.from_preset(preset, NARROW).start
    objective, batch = objective_for(start.network, start.config), examples(4, 64)
    assert torch.compile(objective, backend="eager", fullgraph=True)(batch).isfinite()
    on_meta = copy.deepcopy(objective).to("meta")
    on_meta(Batch(*(part.to("meta") for part in batch))).backward()
    assert all(p.grad is not None for p in on_meta.parameters() if p.requires_grad)
