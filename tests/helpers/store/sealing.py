"""Secrets for sealed stores, ways to tamper with an entry, and a clock for expiry."""

import struct
import time
import zlib

from kvconn.store import entry, header
from tests.helpers.store.needs import need_cryptography

SECRET = b"0123456789abcdef" * 4
OTHER_SECRET = b"fedcba9876543210" * 4
HOUR = 3600

# Offsets in a sealed entry, from docs/format.md.
VERSION_OFFSET = 8
KEY_OFFSET = 16
SIZE_OFFSET = 48
CHECK_OFFSET = 56
EXPIRY_OFFSET = 72
SALT_OFFSET = 80
CRC_OFFSET = 124
HEADER_BYTES = 128


def sealing(folder, secret=SECRET):
    """Return the options that seal with `secret`, which goes into a file in `folder`.

    The test is skipped if the library that seals is not installed.
    """
    need_cryptography()
    file = folder / f"secret-{zlib.crc32(secret)}"
    file.write_bytes(secret)
    return {"encrypt": True, "secret_file": str(file)}


def with_field(data, offset, field):
    """Return an entry with other bytes in its header, and a CRC that fits them."""
    fields = data[:offset] + field + data[offset + len(field) : CRC_OFFSET]
    return fields + struct.pack("<I", zlib.crc32(fields)) + data[HEADER_BYTES:]


def with_flipped_bit(data, offset):
    changed = bytearray(data)
    changed[offset] ^= 1
    return bytes(changed)


def expiry_in(data):
    return struct.unpack_from("<Q", data, EXPIRY_OFFSET)[0]


def expiring_value(seconds, body=b"body"):
    """Return a value whose header expires in `seconds`, or never for None. It is no whole entry."""
    expires_at = header.expiry_time(seconds)
    return entry.pack_header(entry.Header(1, bytes(32), 0, 0, 0, expires_at)) + body


class Clock:
    """The wall clock by which this process stamps and judges entries. A test moves it."""

    def __init__(self, monkeypatch):
        self._offset_ns = 0
        monkeypatch.setattr(header, "time", self)

    def advance(self, seconds):
        self._offset_ns += seconds * 10**9

    def time_ns(self):
        return time.time_ns() + self._offset_ns
