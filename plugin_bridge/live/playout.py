"""The buffer between processing and the output device, which decides what is played when."""

import math

import numpy as np

from diffbuf.plugin_bridge.live.buffer_size import BufferSize
from diffbuf.plugin_bridge.live.processed_audio import ProcessedAudio
from diffbuf.runtime.dsp.arrays import Floats

REHEARSAL_SECONDS = 0.5
"""The silence at the start. Devices settle in its first half, and show their rhythm in the second."""
TOLERATED_SECONDS = 0.001
"""Errors within this are left alone, so that devices on one clock get the samples unchanged."""
CORRECTION_SECONDS = 5.0
"""Outside pauses, the speed changes so as to remove an error in this time."""
MAX_SPEED_CHANGE = 0.005
JUMP_SECONDS = 0.03
"""A larger change of the lag means that a device has stalled, and is undone at once."""
LONGEST_HOLD_SECONDS = 0.5
"""The most by which ``hold`` delays the audio. Beyond it, audio is dropped."""
SAME_DROPOUT_SECONDS = 0.03


class Playout:
    """Plays each frame of ``audio`` a set time after it was captured: ``size.seconds``.

    The actual time is the lag. It strays when the devices' clocks differ and when the size changes. It
    is brought back by shortening or lengthening a pause, or else by a slight change of speed.

    When audio is late, silence plays and the size grows. What is later still is dropped, so no backlog
    can form.

    Attributes:
        dropouts: Gaps and jumps in the output.
    """

    def __init__(self, sample_rate: int, channels: int, size: BufferSize) -> None:
        self.audio = ProcessedAudio(sample_rate, channels, size.most_seconds + 2 * LONGEST_HOLD_SECONDS)
        self.size = size
        self.lag_seconds = size.seconds
        self.dropouts = 0
        self._sample_rate = sample_rate
        self._position = 0.0
        self._rehearsed_seconds = 0.0
        self._played_since_dropout_seconds = math.inf
        self._is_playing = self._may_grow = False
        # After a shrink or a hold, the lag may be this far up without causing a jump.
        self._allowed_lag_seconds = 0.0

    @property
    def in_pause(self) -> bool:
        """Whether a pause is playing, and no sound is waiting."""
        return self._is_playing and self.audio.is_pause_from(self._position)

    def read(self, frames: int, captured: float) -> Floats | None:
        """The next (channels, frames), or None for silence. The input has reached position ``captured``."""
        block_seconds = frames / self._sample_rate
        need_seconds = -self.audio.spare_frames(captured, frames) / self._sample_rate
        if self._rehearsed_seconds < REHEARSAL_SECONDS:
            self._rehearsed_seconds += block_seconds
            if self._rehearsed_seconds > REHEARSAL_SECONDS / 2 and need_seconds > self.size.seconds:
                self.size.grow(need_seconds)
            return None
        block = self._continue(frames, captured) if self._is_playing else None
        if not self._is_playing:
            block = self._resume(frames, captured)
        if block is not None:
            self.size.note_need(need_seconds, block_seconds)
            self._played_since_dropout_seconds += block_seconds
        elif self._may_grow:
            self.size.grow(need_seconds)
        return block

    def note_gap(self) -> bool:
        """Count a dropout, unless it continues one. Tell whether it was counted."""
        if is_new := self._is_playing and self._played_since_dropout_seconds > SAME_DROPOUT_SECONDS:
            self.dropouts += 1
            self._played_since_dropout_seconds = 0.0
        return is_new

    def interrupt(self) -> None:
        """Count a dropout that is a device's fault, and go on from the audio that is due by then."""
        self.note_gap()
        self._is_playing, self._may_grow, self._allowed_lag_seconds = False, False, 0.0

    def hold(self) -> None:
        """Stop for a moment, and go on from the same place. In a pause, nobody hears it."""
        self._is_playing = self._may_grow = False
        self._allowed_lag_seconds = self.lag_seconds + LONGEST_HOLD_SECONDS

    def _continue(self, frames: int, captured: float) -> Floats | None:
        """The next block, with the lag corrected a little. None begins a gap."""
        self.lag_seconds = (captured - self._position) / self._sample_rate
        error_seconds = self.lag_seconds - self.size.seconds
        is_off = abs(error_seconds) > TOLERATED_SECONDS
        if is_off and (block := self._splice_pause(self._due(captured), frames)) is not None:
            return block
        self._allowed_lag_seconds = max(min(self._allowed_lag_seconds, self.lag_seconds), self.size.seconds)
        if max(-error_seconds, self.lag_seconds - self._allowed_lag_seconds) > JUMP_SECONDS:
            self.interrupt()
            return None
        change = max(abs(error_seconds) - TOLERATED_SECONDS, 0) / CORRECTION_SECONDS
        speed = 1 + math.copysign(min(change, MAX_SPEED_CHANGE), error_seconds)
        if (block := self.audio.read(self._position, frames, speed)) is not None:
            self._position += speed * frames
            return block
        if self.note_gap():
            self.size.note_dropout()
            self._may_grow = True
        self._is_playing, self._allowed_lag_seconds = False, 0.0
        return None

    def _splice_pause(self, due: int, frames: int) -> Floats | None:
        """Crossfade to position ``due``, if one pause holds both it and the present position."""
        if not self.audio.is_pause_from(min(due, self._position)):
            return None
        old, new = self.audio.read(self._position, frames), self.audio.read(due, frames)
        if old is None or new is None:
            return None
        self._position = due + frames
        angles = np.linspace(0, np.pi / 2, frames)  # equal power, as a pause holds noise
        return np.asarray(np.cos(angles) * old + np.sin(angles) * new, np.float32)

    def _resume(self, frames: int, captured: float) -> Floats | None:
        """The first block after a gap, once the buffer is full again."""
        earliest = round(max(self._position, self.audio.start))
        silent_frames = max(earliest - self._due(captured), 0)
        if silent_frames >= frames:
            return None
        held = round(captured - self._allowed_lag_seconds * self._sample_rate)
        position = max(earliest, min(held, self._due(captured)))
        if (block := self.audio.read(position, frames)) is None:
            return None
        self._position, self._is_playing = position + frames - silent_frames, True
        return np.pad(block, ((0, 0), (silent_frames, 0)))[:, :frames]

    def _due(self, captured: float) -> int:
        """The position at which the lag equals the size."""
        return round(captured - self.size.seconds * self._sample_rate)
