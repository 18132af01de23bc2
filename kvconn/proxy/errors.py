"""The errors that the proxy answers by itself, in OpenAI's format."""

import json

from aiohttp import web


class ProxyError(Exception):
    """An HTTP status and a message for the client. A route may raise one to answer with it."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status

    def body(self) -> bytes:
        kind = "invalid_request_error" if self.status < 500 else "server_error"
        error = {"message": str(self), "type": kind, "param": None, "code": self.status}
        return json.dumps({"error": error}).encode()

    def response(self) -> web.Response:
        return web.Response(status=self.status, body=self.body(), content_type="application/json")


def is_client_error(status: int) -> bool:
    """Return whether the status blames the request, so that another engine would not help."""
    return 400 <= status < 500
