"""The benchmark's two processes, in which importing this module lets SGLang be imported."""

from kvconn.cli.bench.sglang_sides import SglangDecoder, SglangPrefiller
from tests.helpers.sglang import cpu  # noqa: F401


class Prefiller(SglangPrefiller):
    """This subclass only makes its process import this module."""


class Decoder(SglangDecoder):
    def write_beside_the_request(self):
        """Change one word of page 0, which no request has."""
        self._pool.buffers[-1][0, -1] = 0
