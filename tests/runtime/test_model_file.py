"""The file formats: the documented loop is right, and stored files keep opening."""

import re

import numpy as np
import pytest
from support import REPOSITORY, STORED, noisy_speech, snr_db

from diffbuf.runtime import Enhancer
from diffbuf.runtime.model_file import locate


def test_the_documented_loop_equals_the_runtime():
    page = (REPOSITORY / "docs" / "model-file.md").read_text(encoding="utf-8")
    exec(re.search(r"```python\n(.*?)```", page, re.DOTALL)[1], documented := {})
    audio = noisy_speech()[:16000]
    expected = Enhancer("small", "cpu", precision="fp32", max_attenuation_db=None).enhance(audio, 16000)
    assert snr_db(expected, documented["enhance"](locate("small"), audio)) > 80


def test_the_documented_test_vectors_are_written(tmp_path, monkeypatch):
    page = (REPOSITORY / "docs" / "model-file.md").read_text(encoding="utf-8")
    monkeypatch.chdir(tmp_path)
    exec(re.findall(r"```python\n(.*?)```", page, re.DOTALL)[1], {})
    before, after = (np.fromfile(name, "f4") for name in ("input.f32", "output.f32"))
    assert len(before) == len(after) == 32000 and 0 < after.std() < before.std()


@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize(("name", "export"), [("onnx", False), ("onnx", True), ("safetensors", True)])
def test_stored_files_still_give_their_output(tmp_path, version, name, export):
    """Never regenerate these files: they stand for what users have stored."""
    path = STORED / f"format{version}.{name}"
    if export:
        path = pytest.importorskip("diffbuf.export").export_checkpoint(path, tmp_path / "again.onnx").path
    audio = np.sin(np.arange(2000.0) ** 2 / 3000)
    assert (
        snr_db(np.load(STORED / f"format{version}_output.npy"), Enhancer(path, "cpu").enhance(audio, 16000))
        > 80
    )
    whole, staged = (Enhancer(path, "cpu", threads=n, offline=True).enhance(audio, 16000) for n in (1, 2))
    assert snr_db(whole, staged) > 100
