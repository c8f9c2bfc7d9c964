import pytest
import torch
from accelerate import Accelerator
from batches import NARROW, examples

from diffbuf.models import save_checkpoint
from diffbuf.runtime.config import ModelConfig
from diffbuf.runtime.dsp.front_end import FrontEnd
from diffbuf.training.learner import Learner
from diffbuf.training.presets import PRESETS, Plan
from diffbuf.training.teacher import Teacher


@pytest.fixture
def halver():
    model = Plan.from_preset("tiny", NARROW).start
    model.network.register_forward_hook(lambda network, inputs, output: inputs[1] / 2)
    return model


@pytest.mark.parametrize("frames", [32, 36])
def test_the_estimates_line_up_with_the_noisy_frames(halver, frames):
    batch = examples(2, frames)
    taught = Teacher(halver, ModelConfig(buffer_frames=4))(batch)
    assert torch.allclose(taught.clean, batch.noisy / 2, atol=1e-6)
    assert taught.noisy is batch.noisy


@pytest.mark.parametrize(("teacher", "same"), [("teacher.safetensors", True), (None, False)])
def test_a_student_does_not_see_the_clean_speech(tmp_path, monkeypatch, teacher, same):
    monkeypatch.chdir(tmp_path)
    save_checkpoint(Plan.from_preset("tiny", NARROW, seed=1).start, tmp_path / "teacher.safetensors")
    batch, losses = examples(2, 32), []
    for clean in (batch.clean, -batch.clean):
        plan = Plan.from_preset("tiny", NARROW, teacher=teacher)
        learner = Learner(plan.start, plan.recipe, Accelerator(cpu=True), compiled=False)
        losses.append(float(learner.step(batch._replace(clean=clean), 1e-3, 0, 2)))
    assert (losses[0] == losses[1]) == same


@pytest.mark.parametrize("student", [PRESETS["paper-dp"].config, ModelConfig(FrontEnd(level="none"))])
def test_a_student_of_another_kind_is_refused(halver, student):
    with pytest.raises(ValueError, match="carried models with the same front end"):
        Teacher(halver, student)
