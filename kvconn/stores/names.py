"""Keys as text. A name ends in a check of itself, so nobody else's can pass for one of ours."""

import re
import zlib

PREFIX = "kvconn-"

_NAME = re.compile(PREFIX + "([0-9a-f]{64})[0-9a-f]{8}")


def name_of(key: bytes) -> str:
    return f"{PREFIX}{key.hex()}{zlib.crc32(key):08x}"


def key_of(name: str) -> bytes | None:
    match = _NAME.fullmatch(name)
    key = bytes.fromhex(match[1]) if match else None
    return key if key and name_of(key) == name else None
