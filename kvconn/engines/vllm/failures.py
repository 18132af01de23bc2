"""Keeping vLLM's queue moving after a failed load. It stops at the first request with no room."""

from collections.abc import Callable


class Failures:
    def __init__(self) -> None:
        self._loading: set[str] = set()
        self._failed: set[str] = set()  # and have no blocks yet
        self._offered: str | None = None

    def loadable(self, request_id: str, find: Callable[[], int | None]) -> int | None:
        if request_id in self._loading:  # vLLM asks again only if the load failed
            self._loading.remove(request_id)
            self._failed.add(request_id)
            return None  # it may need more blocks now, so those that hold some go first
        tokens = find()
        if tokens and self._failed:
            # Their prompts' blocks stay reserved against any load, even their own.
            if self._offered == request_id:
                return 0
            self._offered = request_id
        return tokens

    def allocated(self, request_id: str, loads: bool) -> None:
        self.forget(request_id)
        if loads:
            self._loading.add(request_id)

    def forget(self, request_id: str) -> None:
        self._loading.discard(request_id)
        self._failed.discard(request_id)
        if self._offered == request_id:
            self._offered = None
