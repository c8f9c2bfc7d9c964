import csv
import shutil

import numpy as np
import pytest
import soundfile
from click.testing import CliRunner
from corpora import voice, write, write_pairs
from matplotlib.image import imread
from scipy.signal import resample_poly

from diffbuf.cli.main import main


def evaluate(*arguments):
    return CliRunner().invoke(main, ["evaluate", *map(str, arguments)], catch_exceptions=False)


def summary(*arguments, output):
    result = evaluate(*arguments, "-o", output)
    assert result.exit_code == 0, result.output
    return read_rows(output / "summary.csv")


def read_rows(path):
    with path.open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


@pytest.fixture
def pairs(tmp_path):
    return write_pairs(tmp_path / "set", speakers=3, seconds=2)


def test_a_model_gets_all_six_measures_with_intervals_and_a_plot(pairs, identity_model, tmp_path):
    noisy, model = summary(pairs, "--model", identity_model, output=tmp_path / "report")
    for key in ("pesq", "estoi", "si_sdr", "si_sir", "distillmos"):
        assert float(model[key]) == pytest.approx(float(noisy[key]), abs=0.02)
        assert float(model[f"{key}_ci95"]) > 0
    assert float(model["si_sar"]) > 40
    assert len(read_rows(tmp_path / "report" / "files.csv")) == 6
    assert imread(tmp_path / "report" / "plot.png").std() > 0


def test_several_models_are_compared_file_by_file(pairs, identity_model, tmp_path):
    models = "--model", identity_model, "--model", "small", "--model", "small"
    result = evaluate(pairs, "--no-mos", *models, "-o", tmp_path)
    assert f"Differences from {identity_model}" in result.output
    _, same, small = np.array([float(row["si_sdr"]) for row in read_rows(tmp_path / "files.csv")]).reshape(
        3, 3
    )
    noisy, gain = read_rows(tmp_path / "differences.csv")
    assert float(noisy["si_sdr"]) == pytest.approx(0, abs=1e-3) and gain["system"].startswith("small")
    margin = 4.303 * np.std(small - same, ddof=1) / 3**0.5
    assert (float(gain["si_sdr"]), float(gain["si_sdr_ci95"])) == pytest.approx(
        (np.mean(small - same), margin), abs=1e-3
    )


def test_recordings_without_references_get_distillmos(pairs, identity_model, tmp_path):
    noisy, model = summary(pairs / "noisy", "--model", identity_model, output=tmp_path / "report")
    assert "pesq" not in model and 1 < float(model["distillmos"]) == pytest.approx(
        float(noisy["distillmos"]), abs=0.01
    )
    assert "only measure" in evaluate(pairs / "noisy", "--no-mos", "--no-model").output


def test_full_band_pairs_get_the_top_bands_snr(identity_model, tmp_path):
    turns = 2 * np.pi * np.arange(96000) / 48000
    clean = voice(0, 2, 48000) + 0.01 * np.sin(12000 * turns)
    write(tmp_path / "clean" / "wide.wav", clean, 48000, "FLOAT")
    write(
        tmp_path / "noisy" / "wide.wav",
        clean + 0.001 * np.sin(15000 * turns) + 0.1 * np.sin(500 * turns),
        48000,
        "FLOAT",
    )
    write_pairs(tmp_path, speakers=1)
    for row in summary(tmp_path, "--no-mos", "--model", identity_model, output=tmp_path / "report"):
        assert float(row["top_snr"]) == pytest.approx(20, abs=0.1)


def test_a_sweep_scores_each_lookahead_as_a_run_of_its_own_would(pairs, tmp_path):
    common = (pairs, "--no-mos", "--model", "small", "--frames-per-step", 8)
    _, first, second = summary(*common, "--sweep", "4,0", output=tmp_path / "sweep")
    _, alone = summary(*common, "--lookahead-frames", 0, output=tmp_path / "alone")
    assert [round(float(row["latency_ms"])) for row in (first, second)] == [144, 208]
    assert first["si_sdr"] == alone["si_sdr"] != second["si_sdr"]


def test_another_tools_output_is_matched_by_name_resampled_and_aligned(pairs, tmp_path):
    other = tmp_path / "_tool $\\oops$"
    for path in (pairs / "noisy").iterdir():
        late = np.pad(soundfile.read(path)[0], (480, 0))
        write(other / f"{path.stem}_DeepFilterNet3.FLAC", np.tile(resample_poly(late, 3, 1), (2, 1)).T, 48000)
    with pytest.warns(UserWarning, match="delay of 30 ms"):
        noisy, tool = summary(pairs, "--no-mos", "--no-model", "--compare", other, output=tmp_path / "report")
    assert float(tool["si_sdr"]) == pytest.approx(float(noisy["si_sdr"]), abs=0.5)


def test_ears_wham_names_and_two_named_folders_pair_up(tmp_path):
    clean = voice(0, 2, 48000)
    write(tmp_path / "a" / "p001" / "00007.wav", clean, 48000)
    write(tmp_path / "b" / "p001" / "00007_-3.5dB.wav", 0.5 * clean, 48000)
    (tmp_path / "b" / "p001" / "._00007_-3.5dB.wav").write_bytes(b"resource fork")
    (noisy,) = summary(tmp_path / "a", tmp_path / "b", "--no-mos", "--no-model", output=tmp_path / "report")
    assert float(noisy["si_sdr"]) > 50


def test_linked_folders_are_read(pairs, tmp_path):
    for side in ("clean", "noisy"):
        (tmp_path / side / "a").mkdir(parents=True)
        (tmp_path / side / "a" / "link").symlink_to(pairs / side)
    assert "Means over 3 files" in evaluate(tmp_path, "--no-mos", "--no-model").output


def test_file_names_stay_text_in_a_spreadsheet(tmp_path):
    for side in ("clean", "noisy"):
        write(tmp_path / side / "=1+1, é.wav", voice(0, 2))
    summary(tmp_path, "--no-mos", "--no-model", output=tmp_path / "report")
    assert read_rows(tmp_path / "report" / "files.csv")[0]["file"] == "'=1+1, é"


def test_an_earlier_report_is_replaced_only_on_request(pairs, tmp_path):
    arguments = (pairs, "--no-mos", "--no-model", "-o", tmp_path)
    (tmp_path / "summary.csv").write_text("mine")
    assert "--overwrite" in evaluate(*arguments).output
    assert (tmp_path / "summary.csv").read_text() == "mine"
    assert evaluate(*arguments, "--overwrite").exit_code == 0


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda d: (d / "clean" / "p1_000.wav").unlink(), "p1_000.wav has no counterpart"),
        (lambda d: (d / "other" / "p1_000.wav").unlink(), "lacks 1 of the 3 files"),
        (lambda d: (d / "noisy" / "p1_000.wav").write_text("not audio"), "p1_000.wav"),
        (lambda d: (d / "noisy" / "p1_000.m4a").write_text(""), "differ only in their format"),
        (lambda d: write(d / "noisy" / "p1_000.wav", voice(0, 1)), "differ in length"),
        (lambda d: write(d / "noisy" / "p1_000.wav", np.full(32000, np.nan), subtype="FLOAT"), "NaN"),
        (lambda d: write(d / "other" / "p1_000.wav", voice(0, 5)), "over a second away"),
        (lambda d: shutil.rmtree(d / "clean"), "one clean* and one noisy*"),
    ],
)
def test_a_faulty_set_is_refused_in_one_line(pairs, damage, message):
    shutil.copytree(pairs / "noisy", pairs / "other")
    damage(pairs)
    result = evaluate(pairs, "--no-mos", "--no-model", "--compare", pairs / "other")
    assert result.exit_code == 1
    assert message in result.output and len(result.output.splitlines()) == 1


def test_the_inputs_figures_agree_with_the_research_prototype(shared, tmp_path):
    (row,) = summary(shared / "eval" / "impulsive", "--no-mos", "--no-model", output=tmp_path)
    assert float(row["pesq"]) == pytest.approx(1.27, abs=0.01)
    assert float(row["estoi"]) == pytest.approx(0.641, abs=0.001)
    assert float(row["si_sdr"]) == pytest.approx(-0.1, abs=0.1)
