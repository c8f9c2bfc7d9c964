"""The rule by which a live buffer grows after dropouts and shrinks again."""

MARGIN_SECONDS = 0.006
"""What a buffer has on top of the most that it was seen to need."""
FIRST_CALM_SECONDS = 5.0
LONGEST_CALM_SECONDS = 600.0


class BufferSize:
    """The size of a buffer, from ``least_seconds`` to ``most_seconds``. Equal limits fix it.

    A dropout lets it grow, at most to its double, so that one long stall costs little delay. After a
    calm period it shrinks to what that period needed. If a dropout follows, the next period is longer,
    so trouble that keeps coming back soon stops causing dropouts.
    """

    def __init__(self, least_seconds: float, most_seconds: float) -> None:
        self.seconds = self.least_seconds = least_seconds
        self.most_seconds = most_seconds
        self._growth_limit_seconds = most_seconds
        self._calm_seconds = FIRST_CALM_SECONDS
        self._period_seconds = self._peak_need_seconds = self._seconds_since_dropout = 0.0
        self._has_shrunk = False

    @property
    def reach_seconds(self) -> float:
        """The most that the next dropout can grow it to."""
        return min(2 * self.seconds, self.most_seconds)

    def note_dropout(self) -> None:
        if self._seconds_since_dropout > 2 * LONGEST_CALM_SECONDS:
            self._calm_seconds = FIRST_CALM_SECONDS
        elif self._has_shrunk:
            self._calm_seconds = min(4 * self._calm_seconds, LONGEST_CALM_SECONDS)
        self._growth_limit_seconds, self._has_shrunk = self.reach_seconds, False
        self._period_seconds = self._peak_need_seconds = self._seconds_since_dropout = 0.0

    def grow(self, need_seconds: float) -> None:
        """Cover ``need_seconds``, as far as the latest dropout allows."""
        self.seconds = max(self.seconds, min(need_seconds + MARGIN_SECONDS, self._growth_limit_seconds))

    def note_need(self, need_seconds: float, block_seconds: float) -> None:
        """Record that a block came in time, and that a buffer of ``need_seconds`` would just have done."""
        self._peak_need_seconds = max(self._peak_need_seconds, need_seconds)
        self._seconds_since_dropout += block_seconds
        self._period_seconds += block_seconds
        if self._period_seconds >= self._calm_seconds:
            enough_seconds = max(self._peak_need_seconds + MARGIN_SECONDS, self.least_seconds)
            if enough_seconds < self.seconds:
                self.seconds, self._has_shrunk = enough_seconds, True
            self._period_seconds = self._peak_need_seconds = 0.0
