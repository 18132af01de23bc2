"""What the header of every entry has, whether it is sealed or not: a version and an expiry time.

This is all that a storage backend may know of the values that it keeps. The module imports no
NumPy, because `kvconn --help` loads the backends. docs/format.md specifies the format.
"""

import struct
import time
import zlib

MAGIC = b"KVCONN\r\n"
HEADER_BYTES = 128

# The versions.
PLAIN = 1
SEALED = 2

NEVER = 0  # The expiry time of an entry that has no time to live.

_CRC_OFFSET = HEADER_BYTES - 4
_COMMON_FIELDS = struct.Struct("<8sH62xQ44xI")  # The magic, version, expiry time and CRC.


def with_crc(fields: bytes) -> bytes:
    """Turn the other fields of a header into a whole header."""
    return fields + zlib.crc32(fields).to_bytes(4, "little")


def version_of(value: bytes | memoryview) -> int | None:
    """Return the version of the header with which `value` begins, or None if that is not intact."""
    if len(value) < HEADER_BYTES:
        return None
    magic, version, _, crc = _COMMON_FIELDS.unpack_from(value)
    is_intact = magic == MAGIC and crc == zlib.crc32(value[:_CRC_OFFSET])
    return version if is_intact else None


def expiry_of(value: bytes | memoryview) -> int:
    """Return when an entry expires, in nanoseconds of the wall clock, given its first 128 bytes.

    This needs no secret. It returns NEVER for anything that is not an entry of a known version.
    """
    if version_of(value) not in (PLAIN, SEALED):
        return NEVER
    _, _, expires_at, _ = _COMMON_FIELDS.unpack_from(value)
    return expires_at


def expiry_time(ttl: float | None) -> int:
    """Return when an entry that is saved now expires, given the option `store_ttl`."""
    return NEVER if ttl is None else time.time_ns() + round(ttl * 1e9)


def has_expired(expires_at: int) -> bool:
    return expires_at != NEVER and expires_at <= time.time_ns()
