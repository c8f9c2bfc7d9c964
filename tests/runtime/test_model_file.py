"""The file formats: the documented loop is right, and stored files keep opening."""

import re

import numpy as np
import pytest
from support import REPOSITORY, STORED, noisy_speech, snr_db

from diffbuf.export import export_checkpoint
from diffbuf.runtime import Enhancer
from diffbuf.runtime.model_file import locate


def test_the_documented_loop_equals_the_runtime():
    page = (REPOSITORY / "docs" / "model-file.md").read_text(encoding="utf-8")
    exec(re.search(r"```python\n(.*?)```", page, re.DOTALL)[1], documented := {})
    audio = noisy_speech()[:16000]
    expected = Enhancer("small", "cpu", precision="fp32", max_attenuation_db=None).enhance(audio, 16000)
    assert snr_db(expected, documented["enhance"](locate("small"), audio)) > 80


@pytest.mark.parametrize(("name", "export"), [("onnx", False), ("onnx", True), ("safetensors", True)])
def test_files_of_format_1_still_give_their_output(tmp_path, name, export):
    """Never regenerate these files: they stand for what users have stored."""
    path = STORED / f"format1.{name}"
    if export:
        path = export_checkpoint(path, tmp_path / "again.onnx").path
    audio = np.sin(np.arange(2000.0) ** 2 / 3000)
    assert snr_db(np.load(STORED / "format1_output.npy"), Enhancer(path, "cpu").enhance(audio, 16000)) > 80
    whole, staged = (Enhancer(path, "cpu", threads=n, offline=True).enhance(audio, 16000) for n in (1, 2))
    assert snr_db(whole, staged) > 100
