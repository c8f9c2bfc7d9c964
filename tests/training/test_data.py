import numpy as np
import pytest
import torch
from corpora import hiss, voice, write, write_pairs, write_speech_and_noise

from diffbuf.runtime.config import ModelConfig
from diffbuf.runtime.dsp.front_end import FrontEnd
from diffbuf.training.data import Corpus, DataSettings, Folder, Source
from diffbuf.training.mixing import Mixer, crop_pairs
from diffbuf.training.pool import Clip, Pool, Shards, cut_clips, hold_out

CPU = torch.device("cpu")


def clips_of(*paths, weights=None):
    return cut_clips({path.stem: (path,) for path in paths}, 1, weights or {})


def scan(speech, other, paired):
    return Corpus.scan(
        DataSettings([Folder(speech)], **{"noisy": other} if paired else {"noise": [Folder(other)]})
    )


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.mark.parametrize("layout", ["p{0}_{1:03}", "p{0}/{1}", "{0}-198-{1}", "corpus__{0}_{1}"])
def test_validation_speakers_are_never_trained_on(layout):
    speakers = {layout.format(speaker, take): speaker for speaker in range(50) for take in range(3)}
    training, held, what = hold_out([Clip(name, (), 0, 5, 1) for name in speakers])
    assert not {speakers[clip.name] for clip in training} & {speakers[clip.name] for clip in held}
    assert len(training) + len(held) == 150
    assert what == "2 of 50 speakers"


def test_one_voice_falls_back_to_files_then_to_parts_of_its_one_file():
    assert hold_out([Clip(f"me_{take}", (), 0, 5, 1) for take in range(4)])[2] == "1 of 4 files"
    assert hold_out([Clip("me", (), 60 * part, 60, 1) for part in range(4)])[2] == "1 of 4 clips"
    with pytest.raises(ValueError, match="too little speech"):
        hold_out([Clip("me", (), 0, 5, 1)])


def test_a_long_recording_is_cut_and_resampled_without_loss(tmp_path):
    ramp = np.linspace(0.1, 0.9, 130 * 8000)
    clips = clips_of(write(tmp_path / "long.wav", ramp, 8000))
    pool = Pool(clips, 16000)
    assert len(clips) == 3 and abs(pool.samples.shape[1] - 130 * 16000) < 6
    middles = pool.read(torch.arange(3), pool.lengths[:, None] // 2)[0, :, 0] * pool.levels
    assert middles.tolist() == pytest.approx(0.1 + 0.8 * np.array([1, 3, 5]) / 6, abs=1e-3)


def test_weights_set_how_often_a_recording_is_drawn(tmp_path):
    paths = [write(tmp_path / f"{name}.wav", voice(0, 1)) for name in ("other", "mine")]
    pool = Pool(clips_of(*paths, weights={"mi*": 3}), 16000)
    assert pool.choose(10000).float().mean() == pytest.approx(0.75, abs=0.02)
    with pytest.raises(ValueError, match="matches 'typo"):
        Corpus.scan(DataSettings([Folder(tmp_path)], [Folder(tmp_path)], weights={"typo*": 2}))


def test_folders_get_their_shares_and_only_the_first_babbles(tmp_path):
    for name, files in {"read": 20, "sung": 1, "laughed": 5}.items():
        for index in range(files):
            write(tmp_path / name / f"{name}{index}.wav", voice(0, 1))
    folders = [Folder(tmp_path / "read"), Folder(tmp_path / "sung", 0.3), Folder(tmp_path / "laughed", 0.1)]
    clips, _ = Corpus.scan(DataSettings(folders, folders[:1])).training
    kinds, pool = np.array([clip.name[0] for clip in clips]), Pool(clips, 16000)
    drawn = kinds[pool.choose(10000)]
    assert [np.mean(drawn == kind) for kind in "rsl"] == pytest.approx([0.6, 0.3, 0.1], abs=0.02)
    assert set(kinds[pool.choose(1000, babble=True)]) == {"r"}
    for share in (1, 0, -1, np.nan):
        with pytest.raises(ValueError, match="Shares must be positive"):
            Corpus.scan(DataSettings([folders[0], Folder(tmp_path / "sung", share)], folders[:1]))


def test_some_mixtures_have_the_band_of_a_radio(tmp_path):
    white = Pool(
        clips_of(write(tmp_path / "white.wav", np.random.default_rng(0).normal(0, 0.1, 48000))), 16000
    )
    power = (
        torch.fft.rfft(Mixer(400, 8000, 0, 16000, CPU)(white, white).clean * torch.hann_window(8000)).abs()
        ** 2
    )
    bass, middle, treble = (power[:, hz // 2 : hz // 2 + 20].sum(1) for hz in (60, 1000, 5500))
    assert 0.02 < ((bass < 1e-3 * middle) & (treble < 1e-3 * middle)).float().mean() < 0.1


def test_a_corpus_beyond_the_memory_limit_is_read_shard_by_shard_and_in_full(tmp_path):
    paths = [write(tmp_path / f"{n}.wav", np.full(16000, n / 16)) for n in range(1, 13)]
    shards = Shards(clips_of(*paths), 16000, hours=4.1 / 3600, device=CPU)
    pools = [shards.pool(turn) for turn in range(6)]
    assert all(pool.samples.shape[1] == 4 * 16000 for pool in pools)
    first, second = (
        [round(16 * x) for p in epoch for x in p.levels.tolist()] for epoch in (pools[:3], pools[3:])
    )
    assert sorted(first) == sorted(second) == list(range(1, 13)) and first != second


def test_paired_crops_are_aligned_keep_their_level_and_reach_back_into_leading_zeros(tmp_path):
    ramp = np.linspace(0.2, 0.4, 3000)
    paths = write(tmp_path / "clean.wav", ramp), write(tmp_path / "noisy.wav", -2 * ramp)
    clean, noisy, _ = crop_pairs(Pool(cut_clips({"a": paths}, 1, {}), 16000), 20000, samples=100, lead=99)
    assert torch.allclose(noisy, -2 * clean, atol=2e-3)
    assert set((clean == 0).sum(1).tolist()) == set(range(100))
    assert clean.max() == pytest.approx(0.4, abs=1e-3)


def test_mixtures_span_the_recipes_levels_and_noise_ratios(tmp_path):
    speech = Pool(clips_of(write(tmp_path / "speech.wav", voice(0, 10))), 16000)
    noise = Pool(clips_of(write(tmp_path / "noise.wav", hiss(0, 48000))), 16000)
    clean, noisy, _ = Mixer(200, 32000, 3840, 16000, CPU)(speech, noise)
    level_db = 20 * clean.std(1).log10()
    snr_db = level_db - 20 * (noisy - clean).std(1).log10()
    assert -34 < level_db.median() < -24
    assert snr_db.quantile(0.15) < 1 and 4 < snr_db.median() < 12 and snr_db.quantile(0.85) > 15
    assert 0.1 < (noisy[:, 0] == 0).float().mean() < 0.3


@pytest.mark.parametrize("level", ["tracker", "peak", "none"])
@pytest.mark.parametrize("paired", [False, True])
def test_silent_and_tiny_recordings_give_finite_examples(tmp_path, level, paired):
    for index, audio in enumerate([np.zeros(16000), np.zeros(16000), np.ones(1) / 2, np.zeros(16000)]):
        write(tmp_path / "a" / f"{index}.wav", audio)
        write(tmp_path / "b" / f"{index}.wav", np.full_like(audio, 0.9 * (index % 2)))
    corpus = scan(tmp_path / "a", tmp_path / "b", paired)
    batch = Source(*corpus.training, ModelConfig(FrontEnd(level=level)), 16, 1, CPU).draw()
    assert batch.clean.shape == batch.noisy.shape == (16, 2, 128, 256)
    assert all(part.isfinite().all() for part in batch)


@pytest.mark.parametrize("paired", [False, True])
def test_examples_are_made_without_reading_the_device(tmp_path, paired):
    """Tensors on the meta device hold no values, so any look at one from the host raises."""
    write_speech_and_noise(tmp_path, speakers=3), write_pairs(tmp_path)
    corpus = scan(
        *(tmp_path / name for name in (("clean", "noisy") if paired else ("speech", "noise"))), paired
    )
    clean, noisy, _ = Source(*corpus.training, ModelConfig(), 5, 1, torch.device("meta")).draw()
    assert clean.is_meta and noisy.shape == (5, 2, 128, 256)
