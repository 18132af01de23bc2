"""Trying ever more rarely what keeps failing, such as compressing fp8."""

MAX_PAUSE = 256


class Backoff:
    def __init__(self) -> None:
        self._pause = self._left = 0

    def due(self) -> bool:
        """Whether to try this time."""
        if self._left:
            self._left -= 1
            return False
        return True

    def note(self, paid: bool) -> None:
        self._pause = self._left = 0 if paid else min(4 * self._pause or 1, MAX_PAUSE)
