"""Measures a model's int8 calibration on real recordings."""

from collections.abc import Iterable

from diffbuf.runtime.audio import peak_of, to_float32
from diffbuf.runtime.backends.calibration import RangeRecorder, Ranges
from diffbuf.runtime.backends.pinning import pinned
from diffbuf.runtime.buffer import ReverseStep
from diffbuf.runtime.dsp.arrays import Audio
from diffbuf.runtime.model_file import ModelFile
from diffbuf.runtime.settings import Settings, step_choices
from diffbuf.runtime.stream import Stream


def measure_ranges(file: ModelFile, recordings: Iterable[tuple[Audio, float]]) -> Ranges:
    """Stream each (mono audio, sample rate) through the network. They take its schedules in turn."""
    config, ranges = file.config, Ranges()
    steps = step_choices(config) if config.carried else [config.defaults.frames_per_step]
    recorders = {m: RangeRecorder(pinned(file, m), ranges) for m in steps}
    for index, (audio, rate) in enumerate(recordings):
        m = steps[index % len(steps)]
        settings = Settings(config, m, config.buffer_frames - m, None, 1.0, index, False)
        step = ReverseStep(config, m, config.defaults.noise_scale)
        Stream(recorders[m], step, settings, rate, 1, peak_of(to_float32(audio)), False).process(audio)
    if not all(values.any() for values in ranges.values()):
        raise ValueError("The recordings to calibrate on are too short.")
    return ranges
