"""Ranges of time that stay as they came, and the untouched audio that they need."""

import math
import re
import warnings
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence

import numpy as np

from diffbuf.runtime.dsp.arrays import Floats

FADE_SECONDS = 0.05

_TIME = r"((?:\d+:){0,2}(?:\d+\.?\d*|\.\d+))?"


def parse_range(text: str) -> tuple[float, float]:
    """The seconds of ``START-END``, such as ``0:00-0:12``, ``1:02:03.5-`` or ``-12``."""
    if not (found := re.fullmatch(rf"\s*{_TIME}\s*[-–]\s*{_TIME}\s*", text)) or not any(found.groups()):
        raise ValueError(
            f"{text!r} is not a range of time. Write one like 0:00-0:12, or 58:30- for the rest."
        )
    start, end = (
        sum(float(field) * 60**place for place, field in enumerate(reversed(time.split(":"))))
        if time
        else default
        for time, default in zip(found.groups(), (0, math.inf), strict=True)
    )
    check_ranges([(start, end)])
    return start, end


def check_ranges(ranges: Iterable[tuple[float, float]]) -> None:
    for start, end in ranges:
        if not 0 <= start < end:
            raise ValueError(
                f"Cannot keep {start:g} to {end:g} s: a range starts at 0 or later, before its end."
            )


def beside_input(
    blocks: Iterable[Floats], clean: Callable[[Iterator[Floats]], Iterable[Floats]]
) -> Iterator[tuple[Floats, Floats]]:
    """Each stretch of ``blocks`` as it came, and as ``clean`` gives it, which may be in other lengths."""
    waiting: deque[Floats] = deque()

    def noted() -> Iterator[Floats]:
        for block in blocks:
            waiting.append(np.nan_to_num(block, posinf=0, neginf=0))
            yield block

    for cleaned in clean(noted()):
        while cleaned.size:
            came = waiting.popleft()
            size = min(came.shape[1], cleaned.shape[1])
            yield came[:, :size], cleaned[:, :size]
            cleaned = cleaned[:, size:]
            if size < came.shape[1]:
                waiting.appendleft(came[:, size:])


def keeping(
    pairs: Iterable[tuple[Floats, Floats]], ranges: Sequence[tuple[float, float]], sample_rate: int
) -> Iterator[tuple[Floats, Floats]]:
    """``pairs`` with the input in place of the cleaned audio in ``ranges``. The fades lie outside those."""
    position = 0
    for came, cleaned in pairs:
        first_s, position = position / sample_rate, position + came.shape[1]
        for start, end in ranges:
            if start - FADE_SECONDS < position / sample_rate and first_s < end + FADE_SECONDS:
                time = np.arange(position - came.shape[1], position) / sample_rate
                outside = (np.maximum(start - time, time - end) / FADE_SECONDS).clip(0, 1)
                share = np.sin(np.pi / 2 * outside).astype(np.float32) ** 2
                cleaned = share * cleaned + (1 - share) * came
        yield came, cleaned
    if late := [start for start, _ in ranges if start * sample_rate >= position]:
        warnings.warn(f"The recording ends before the range to keep from {late[0]:g} s.", stacklevel=1)
