"""What the proxy is started with."""

from collections.abc import Sequence
from typing import NamedTuple


class Settings(NamedTuple):
    host: str = "127.0.0.1"
    port: int = 8000
    prefill: Sequence[str] = ()
    decode: Sequence[str] = ()
    secret: bytes | None = None  # without one, no engine can join
    max_body: int = 32 << 20
    timeout: float = 5.0
    step_timeout: float = 120.0
