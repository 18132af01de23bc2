"""The errors that the proxy answers by itself, in OpenAI's format."""

import json

from aiohttp import web

RETRY_SECONDS = 1  # What the proxy tells a client that it turns away for now.


class ProxyError(Exception):
    """An HTTP status and a message for the client. A route may raise one to answer with it."""

    def __init__(self, status: int, message: str, retry_after: int | None = None) -> None:
        super().__init__(message)
        self.status = status
        self.retry_after = retry_after  # In seconds, if the same request may succeed later.

    def body(self) -> bytes:
        kind = "invalid_request_error" if self.status < 500 else "server_error"
        error = {"message": str(self), "type": kind, "param": None, "code": self.status}
        return json.dumps({"error": error}).encode()

    def response(self, path: str = "") -> web.Response:
        """Return the response to a request for `path`."""
        headers = {"Content-Type": "application/json"}
        if self.retry_after:
            headers["Retry-After"] = str(self.retry_after)
        return web.Response(status=self.status, body=self.body(), headers=headers)


def is_client_error(status: int) -> bool:
    """Return whether the status blames the request, so that another engine would not help."""
    return 400 <= status < 500
