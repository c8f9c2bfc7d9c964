import signal

import onnx
import pytest
from hypothesis import settings
from support import REPOSITORY, write_gain_model

from diffbuf.runtime.model_file import RANGES_KEY, locate

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=25)
settings.load_profile("seeded")

# A background job inherits an ignored Ctrl-C, and would pass that on to the programs that tests interrupt.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(scope="session")
def identity_model(tmp_path_factory):
    """The path of a model whose output equals its input."""
    return write_gain_model(tmp_path_factory.mktemp("models") / "identity.onnx")


@pytest.fixture(scope="session")
def uncalibrated_small(tmp_path_factory):
    """The path of ``small`` without its int8 calibration."""
    model, path = onnx.load(locate("small")), tmp_path_factory.mktemp("models") / "small.onnx"
    onnx.helper.set_model_props(model, {e.key: e.value for e in model.metadata_props if e.key != RANGES_KEY})
    onnx.save(model, path)
    return path


@pytest.fixture(scope="session")
def shared():
    """Reference material that is kept beside the repository."""
    folder = REPOSITORY.parent / "shared"
    if not folder.is_dir():
        pytest.skip("the reference material is absent")
    return folder
