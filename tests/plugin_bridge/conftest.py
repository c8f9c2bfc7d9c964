import pytest

from diffbuf.plugin_bridge.vst3 import host
from diffbuf.runtime import Enhancer


@pytest.fixture
def no_bridge(monkeypatch, tmp_path):
    monkeypatch.setattr(host, "STUB", tmp_path / "missing.so")


@pytest.fixture(scope="session")
def small():
    return Enhancer("small", "cpu")
