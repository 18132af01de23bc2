"""The errors that the proxy answers by itself, in the format of the API that the client called."""

import json

from aiohttp import web

RETRY_SECONDS = 1  # What the proxy tells a client that it turns away for now.
ANTHROPIC_PATHS = "/v1/messages"  # Every path of Anthropic's API begins so.

# Anthropic's errors have a type and no code. These are the types that vLLM gives each status.
_ANTHROPIC_TYPES = {
    400: "invalid_request_error",
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    500: "api_error",
    503: "overloaded_error",
}
_ANTHROPIC_STATUSES = {kind: status for status, kind in _ANTHROPIC_TYPES.items()}


class ProxyError(Exception):
    """An HTTP status and a message for the client. A route may raise one to answer with it."""

    def __init__(self, status: int, message: str, retry_after: int | None = None) -> None:
        super().__init__(message)
        self.status = status
        self.retry_after = retry_after  # In seconds, if the same request may succeed later.

    def as_openai(self) -> dict[str, object]:
        kind = "invalid_request_error" if self.status < 500 else "server_error"
        return {"error": {"message": str(self), "type": kind, "param": None, "code": self.status}}

    def as_anthropic(self) -> dict[str, object]:
        usual_kind = _ANTHROPIC_TYPES[400 if self.status < 500 else 500]
        kind = _ANTHROPIC_TYPES.get(self.status, usual_kind)
        return {"type": "error", "error": {"type": kind, "message": str(self)}}

    def body(self, path: str = "") -> bytes:
        fields = self.as_anthropic() if path.startswith(ANTHROPIC_PATHS) else self.as_openai()
        return json.dumps(fields).encode()

    def response(self, path: str = "") -> web.Response:
        """Return the response to a request for `path`."""
        headers = {"Content-Type": "application/json"}
        if self.retry_after:
            headers["Retry-After"] = str(self.retry_after)
        return web.Response(status=self.status, body=self.body(path), headers=headers)


def status_of_anthropic_error(kind: str) -> int:
    return _ANTHROPIC_STATUSES.get(kind, 500)


def is_client_error(status: int) -> bool:
    return 400 <= status < 500


def is_overload(status: int) -> bool:
    """Return whether the status says that a sound engine has no room for the request now."""
    return status in (429, 503)


def is_rejection(status: int) -> bool:
    """Return whether the status says that a sound engine will never serve the request.

    vLLM answers 501 to a request for something that its model cannot do.
    """
    return status == 501 or (is_client_error(status) and not is_overload(status))
