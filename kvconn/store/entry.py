"""An entry: a header that checks itself and names the key, then the KV. See docs/format.md."""

import struct
import zlib
from typing import NamedTuple

import numpy as np

from kvconn.copy import checksum
from kvconn.copy.codec import format as stream

MAGIC, VERSION = b"KVCONN\r\n", 1
RAW, EXPONENTS = 0, 1  # codecs
HEADER_BYTES = 128
MAX_PAYLOAD_BYTES = 256 << 20
_FIELDS = struct.Struct("<8sHHI32sQQQ52x")


class Damaged(Exception):
    pass


class Foreign(Exception):
    """A sound entry in a form that a later release wrote."""


class Header(NamedTuple):
    tokens: int
    key: bytes
    size: int  # of the KV
    stored_size: int  # of what follows the header, which is compressed if it is smaller
    checksum: int  # of the KV


def pack_header(header: Header) -> bytes:
    codec = EXPONENTS if header.stored_size < header.size else RAW
    fields = _FIELDS.pack(MAGIC, VERSION, codec, *header)
    return fields + zlib.crc32(fields).to_bytes(4, "little")


def read_header(buffer: memoryview, size: int, key: bytes) -> Header:
    """Check all but the KV of an entry that has `size` bytes, padding included."""
    if min(size, len(buffer)) < HEADER_BYTES:
        raise Damaged("it is cut short")
    fields, crc = buffer[: _FIELDS.size], buffer[_FIELDS.size : HEADER_BYTES]
    magic, version, codec, *rest = _FIELDS.unpack(fields)
    header = Header(*rest)
    if magic != MAGIC or zlib.crc32(fields) != int.from_bytes(crc, "little"):
        raise Damaged("its header fails its check")
    if version != VERSION or codec not in (RAW, EXPONENTS):
        raise Foreign(f"it has format {version} and codec {codec}; upgrade kvconn")
    if header.key != key:
        raise Damaged("it belongs to another key")
    stored = header.stored_size
    sound = stored == header.size if codec == RAW else stream.possible(header.size, stored)
    if not sound or stored > size - HEADER_BYTES:
        raise Damaged("it has the wrong length")
    return header


def check_sum(header: Header, found: int) -> None:
    if found != header.checksum:
        raise Damaged("its KV fails the checksum")


def verify(buffer: memoryview, size: int, key: bytes) -> np.ndarray:
    """The bytes of the KV: a view of `buffer`, unless the entry is compressed."""
    # The checksum pads with zeros, so it cannot tell that the buffer ends early.
    header = read_header(buffer, min(size, len(buffer)), key)
    kv = np.frombuffer(buffer[HEADER_BYTES : HEADER_BYTES + header.stored_size], np.uint8)
    if header.stored_size < header.size:
        stored, kv = kv, np.empty(header.size, np.uint8)
        try:
            stream.decode(stored, kv)
        except stream.Malformed as error:
            raise Damaged(str(error)) from None
    check_sum(header, checksum.of_bytes(kv))
    return kv
