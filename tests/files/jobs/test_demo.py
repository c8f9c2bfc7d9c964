"""`diffbuf demo` works in an empty folder, more than once, and replaces only its own files."""

from pathlib import Path

import pytest
from click.testing import CliRunner
from file_support import listing, read, save
from support import snr_db

from diffbuf import cli
from diffbuf.cli.main import main


def demo(*options):
    return CliRunner().invoke(main, ["demo", "--threads", "1", *map(str, options)], catch_exceptions=False)


def test_demo_removes_noise_and_repeats_exactly(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    results = []
    for _ in range(2):
        assert demo().exit_code == 0
        assert listing(tmp_path) == ["demo/after.wav", "demo/before.wav", "demo/spectrogram.png"]
        results.append(Path("demo/after.wav").read_bytes())
    assert results[0] == results[1]
    clean = read(Path(cli.__file__).parent / "sample" / "speech.flac")
    assert snr_db(clean, read("demo/before.wav")) == pytest.approx(5, abs=0.1)
    assert snr_db(clean, read("demo/after.wav")) > 10


@pytest.mark.parametrize("name", ["before.wav", "after.wav", "spectrogram.png"])
def test_other_files_of_the_same_name_are_kept(identity_model, tmp_path, name):
    content = save(tmp_path / name, format="WAV").read_bytes()
    assert "is not from a demo" in demo("-o", tmp_path, "--model", identity_model).stderr
    assert (listing(tmp_path), (tmp_path / name).read_bytes()) == ([name], content)
    assert demo("-o", tmp_path, "--model", identity_model, "--overwrite").exit_code == 0
