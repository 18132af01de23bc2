"""The bytes of an entry: a header that checks itself and names the key, and then the KV.

A store may lose, cut or mix up what it keeps, so a load succeeds only if each of its entries passes
`read_header` and `check_sum`. docs/format.md specifies the format.
"""

import struct
from typing import NamedTuple

import numpy as np

from kvconn.copy import checksum
from kvconn.copy.codec import format as codec_format
from kvconn.errors import Cause, Failure
from kvconn.store.header import (
    HEADER_BYTES,
    MAGIC,
    NEVER,
    PLAIN,
    SEALED,
    has_expired,
    version_of,
    with_crc,
)

MAX_PAYLOAD_BYTES = 256 << 20

# The codecs.
RAW = 0
EXPONENTS = 1

# The magic, the version, the codec, the fields of Header, and zeros. A CRC-32 of these follows.
_FIELDS = struct.Struct("<8sHHI32sQQQQ44x")


class BadEntry(Exception):
    """An entry cannot be loaded. The message says what is wrong with it."""

    summary: str
    cause = Cause.DAMAGED

    def as_failure(self) -> Failure:
        return Failure(f"{self.summary}: {self}", self.cause)


class Damaged(BadEntry):
    """An entry is not what was written under its key. It should be deleted."""

    summary = "an entry is damaged"


class Foreign(BadEntry):
    """An entry is intact, but a later release wrote it. It should be left for that release."""

    summary = "an entry is from a later release"


class Sealed(Foreign):
    """An entry is sealed, and the caller lacks its secret. It should be left for those with it."""

    summary = "an entry is sealed"


class Expired(BadEntry):
    """An entry's time to live is over. It should be deleted, and counts as evicted."""

    summary = "an entry has expired"
    cause = Cause.EVICTED


class Header(NamedTuple):
    """What an entry says about itself. The fields are in the order of the format."""

    tokens: int
    key: bytes
    size: int  # The bytes of KV.
    stored_size: int  # The bytes that follow the header, which are fewer if they are compressed.
    checksum: int  # The checksum of the KV before any compression.
    expires_at: int = NEVER  # In nanoseconds of the wall clock.

    @property
    def compressed(self) -> bool:
        return self.stored_size < self.size


def pack_header(header: Header) -> bytes:
    codec = EXPONENTS if header.compressed else RAW
    return with_crc(_FIELDS.pack(MAGIC, PLAIN, codec, *header))


def read_header(buffer: memoryview, size: int, key: bytes, kv_bytes: int | None = None) -> Header:
    """Check everything but the KV of an entry that was fetched under `key`, or raise BadEntry.

    `buffer` holds at least the entry's first bytes, and `size` is its size in the store, with any
    padding. A caller that knows how much KV the entry must hold passes `kv_bytes`.
    """
    if size == 0:  # A backend reports this size for an entry that it has but cannot deliver.
        raise Damaged("it is cut short, cannot be read, or fails authentication")
    if min(size, len(buffer)) < HEADER_BYTES:
        raise Damaged("it is cut short")
    if version_of(buffer) is None:
        raise Damaged("its header fails its check")
    _, version, codec, *header_fields = _FIELDS.unpack_from(buffer)
    header = Header(*header_fields)
    if version == SEALED:
        raise Sealed("it needs the option encrypt, and its writer's secret")
    if version != PLAIN or codec not in (RAW, EXPONENTS):
        raise Foreign(f"it has format {version} and codec {codec}; upgrade kvconn")
    if header.key != key:
        raise Damaged("it belongs to another key")

    if codec == RAW:
        sizes_agree = header.stored_size == header.size
    else:
        sizes_agree = codec_format.possible(header.size, header.stored_size)
    is_whole = header.stored_size <= size - HEADER_BYTES
    is_expected = kv_bytes is None or header.size == kv_bytes
    if not (sizes_agree and is_whole and is_expected):
        raise Damaged("it has the wrong length")
    if has_expired(header.expires_at):
        raise Expired("its writer's store_ttl has passed")
    return header


def claimed_key(buffer: memoryview) -> bytes:
    """Return the key that an entry's header names, without checking the header."""
    _, _, _, *header_fields = _FIELDS.unpack_from(buffer)
    return Header(*header_fields).key


def check_sum(header: Header, computed: int) -> None:
    """Raise Damaged unless the checksum that was computed from an entry's KV is its header's."""
    if computed != header.checksum:
        raise Damaged("its KV fails the checksum")


def verify(buffer: memoryview, size: int, key: bytes) -> np.ndarray:
    """Check a whole entry on the CPU and return its KV, which is a view of `buffer` if raw."""
    # The checksum pads with zeros, so it could not tell that the buffer ends early.
    header = read_header(buffer, min(size, len(buffer)), key)
    stored = np.frombuffer(buffer[HEADER_BYTES : HEADER_BYTES + header.stored_size], np.uint8)
    kv = _decompress(stored, header.size) if header.compressed else stored
    check_sum(header, checksum.of_bytes(kv))
    return kv


def _decompress(stored: np.ndarray, kv_bytes: int) -> np.ndarray:
    kv = np.empty(kv_bytes, np.uint8)
    try:
        codec_format.decode(stored, kv)
    except codec_format.Malformed as error:
        raise Damaged(str(error)) from None
    return kv
