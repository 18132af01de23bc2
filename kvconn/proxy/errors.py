"""The proxy's own errors, in OpenAI's format."""

import json

from aiohttp import web


class Refusal(Exception):
    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status

    def body(self) -> bytes:
        kind = "invalid_request_error" if self.status < 500 else "server_error"
        error = {"message": str(self), "type": kind, "param": None, "code": self.status}
        return json.dumps({"error": error}).encode()

    def response(self) -> web.Response:
        return web.Response(status=self.status, body=self.body(), content_type="application/json")
