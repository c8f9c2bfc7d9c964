"""Which model an effect uses in a live run, if it was given none."""

from typing import Any

from diffbuf.plugin_bridge.effect import DiffusionBuffer
from diffbuf.runtime import Enhancer

LATENCY_MS = 48
"""The next choice, 64, sounds slightly better but cannot reach the speaker within 100 ms."""
CHEAP_FRAMES_PER_STEP = 4
"""Halves the network calls of ``live``. At equal latency, ``small`` would cost as much as ``live``."""


class ModelChoice:
    """Changes the model of ``effect`` for the time of a run. An effect that names its model is left alone."""

    def __init__(self, effect: DiffusionBuffer) -> None:
        self._effect, self._own_enhancer = effect, effect.enhancer
        self._arguments = arguments = effect._arguments_if_no_model
        self._is_free = (
            arguments is not None
            and not effect._lookahead_was_set
            and not arguments.get("offline")
            and all(
                arguments.get(name) is None for name in ("latency_ms", "frames_per_step", "lookahead_frames")
            )
        )

    def use_best(self) -> None:
        """Change to ``live``, unless the effect's settings have chosen a latency."""
        if self._is_free:
            self._use("live", latency_ms=LATENCY_MS)

    def use_cheaper(self) -> str | None:
        """Change to what takes less time, and describe it. None means that the settings allow nothing."""
        if self._is_free:
            self._use("live", frames_per_step=CHEAP_FRAMES_PER_STEP)
        elif self._arguments is not None and self._own_enhancer.model_name == "base":
            self._use("small")
        else:
            return None
        return self._effect.enhancer.describe()

    def restore(self) -> None:
        if self._effect.enhancer is not self._own_enhancer:
            self._effect._replace_enhancer(self._own_enhancer)

    def _use(self, model: str, **settings: Any) -> None:
        self._effect._replace_enhancer(Enhancer(model, **((self._arguments or {}) | settings)))
