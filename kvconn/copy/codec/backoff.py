"""Deciding when to try compression again on KV that did not shrink, such as fp8."""

MAX_PAUSE = 256


class Backoff:
    """Skips chances to compress after an attempt that did not pay. One thread at a time uses it.

    After each such attempt in a row, it skips 1, 4, 16, 64 and then MAX_PAUSE chances.
    """

    def __init__(self) -> None:
        self._pause = 0
        self._left_to_skip = 0

    def due(self) -> bool:
        """Count one chance, and say whether to make an attempt at it."""
        if self._left_to_skip:
            self._left_to_skip -= 1
            return False
        return True

    def note(self, paid: bool, max_pause: int = MAX_PAUSE) -> None:
        """Record whether an attempt was worth its cost. At most `max_pause` chances are skipped."""
        if paid:
            self._pause = 0
        elif self._pause:
            self._pause = min(4 * self._pause, max_pause)
        else:
            self._pause = 1
        self._left_to_skip = self._pause
