"""Converts a carried model with a buffer of 16 frames into one with 4, which is cheaper at low latency."""

from dataclasses import replace

from diffbuf.models import BCSettings, Checkpoint

_LAST_PHASE = slice(1, 2)
"""The tap with which a transposed convolution of stride 2 makes the later of its two frames."""


def with_short_buffer(long: Checkpoint) -> Checkpoint:
    """The same weights, with dilations in place of the two deepest strides in time.

    The deep levels then compute every 4 frames what they computed every 8 and 16, from the same past.
    So the result starts out nearly as good as ``long`` is on the newest frames of its buffer.
    """
    settings, config = long.network.settings, long.config
    if not (isinstance(settings, BCSettings) and settings.strides == (2, 2, 2, 2) and config.carried):
        raise ValueError(
            "The preset live converts a carried model with time strides 2, 2, 2, 2, such as base."
        )
    settings = replace(
        settings,
        strides=(2, 2, 1, 1),
        frame_spacings=(1, 1, 1, 2, 4),
        decay=round(settings.decay ** (4 / config.buffer_frames), 2),
    )
    weights = long.network.state_dict()
    for level in (0, 1):  # counted from the deepest
        for conv in ("Conv_1", "Conv_2"):
            name = f"up_layers.{(level + 1) * settings.blocks_per_level - 1}.{conv}.weight"
            weights[name] = weights[name][..., _LAST_PHASE]
    defaults = replace(config.defaults, frames_per_step=2, lookahead_frames=1)
    return Checkpoint.from_weights(settings, weights, replace(config, buffer_frames=4, defaults=defaults))
