"""Deciding when to try compression again on KV that did not shrink, such as fp8."""

MAX_PAUSE = 256


class Backoff:
    """Counts the chances to skip after attempts that did not pay. Its owner serialises the calls.

    Such attempts in a row are followed by pauses of 1, 4, 16, 64 and then MAX_PAUSE chances.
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

    def note(self, paid: bool) -> None:
        """Record whether an attempt was worth its cost."""
        if paid:
            self._pause = 0
        elif self._pause:
            self._pause = min(4 * self._pause, MAX_PAUSE)
        else:
            self._pause = 1
        self._left_to_skip = self._pause
