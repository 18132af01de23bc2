"""The cryptography of sealed entries: their names, and sealing and opening their bytes.

HKDF derives three keys from the secret. Two of them turn an entry's key into its stored key, by
HMAC. The third, with a random salt, gives each entry an AES-GCM key that is used only once, so no
number of entries or writers can exhaust the nonces. Stored data depends on everything in this
file, and docs/format.md specifies it.
"""

import os
import struct
from typing import NamedTuple

import numpy as np
from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.hmac import HMAC
from cryptography.hazmat.primitives.kdf.hkdf import HKDF, HKDFExpand

from kvconn.store import entry
from kvconn.store.header import HEADER_BYTES, MAGIC, SEALED, expiry_of, version_of, with_crc

TAG_BYTES = 16
OVERHEAD_BYTES = HEADER_BYTES + TAG_BYTES  # A sealed value is this much longer.
SALT_BYTES = 32
AES_KEY_BYTES = 32
SECRET_CHECK_BYTES = 16
NONCE = bytes(12)  # It can be fixed, because each AES key seals one entry.

# A stored key ends in a few bytes by which a holder of the secret can tell how its key begins.
# SGLang needs that to delete one model's entries. To others, those bytes are as random as the rest.
PREFIX_BYTES = 8
_KEY_MAC_BYTES = 24

_HKDF_SALT = b"kvconn sealed entries 1"
# The magic, the version, and the fields of _SealedHeader. A CRC-32 of these follows.
_FIELDS = struct.Struct("<8sH6x32sQ16sQ32s12x")


class _SealedHeader(NamedTuple):
    """What a sealed entry shows to anyone. The fields are in the order of the format."""

    stored_key: bytes
    size: int  # The bytes that were sealed.
    secret_check: bytes  # It tells an entry of another secret from a damaged one.
    expires_at: int
    salt: bytes


class Cipher:
    """The keys that one secret gives. It never changes, so threads may share it."""

    def __init__(self, secret: bytes) -> None:
        self._key_mac = HMAC(_derive(secret, b"names"), SHA256())
        self._prefix_mac = HMAC(_derive(secret, b"prefixes"), SHA256())
        self._entries_key = _derive(secret, b"entries")

    def stored_key(self, key: bytes) -> bytes:
        """Return the key under which a store keeps the entry that engines know by `key`."""
        start = _mac(self._key_mac, key)[:_KEY_MAC_BYTES]
        return start + self._ending(start, key[:PREFIX_BYTES])

    def has_prefix(self, stored_key: bytes, prefix: bytes) -> bool:
        """Return whether `stored_key` stands for a key whose first 8 bytes are `prefix`."""
        return stored_key[_KEY_MAC_BYTES:] == self._ending(stored_key[:_KEY_MAC_BYTES], prefix)

    def seal(self, stored_key: bytes, value: memoryview, sealed: memoryview) -> None:
        """Fill `sealed`, which is OVERHEAD_BYTES longer than `value`."""
        salt = os.urandom(SALT_BYTES)
        aes, secret_check = self._for_salt(salt)
        header = _SealedHeader(stored_key, len(value), secret_check, expiry_of(value), salt)
        packed = with_crc(_FIELDS.pack(MAGIC, SEALED, *header))
        sealed[:HEADER_BYTES] = packed
        aes.encrypt_into(NONCE, value, packed, sealed[HEADER_BYTES:])

    def open(self, stored_key: bytes, sealed: memoryview, buffer: memoryview) -> int:
        """Put the value that was sealed into `buffer`, and return its size.

        Raise Sealed if it has another secret, and Damaged for anything else that is wrong. Nothing
        of the value is then left in `buffer`.
        """
        header = _read_header(stored_key, sealed)
        aes, secret_check = self._for_salt(header.salt)
        if secret_check != header.secret_check:
            raise entry.Sealed("it has another secret")
        value = buffer[: header.size]
        try:
            aes.decrypt_into(NONCE, sealed[HEADER_BYTES:], sealed[:HEADER_BYTES], value)
        except InvalidTag:
            erase(value)  # cryptography 50 leaves there what it decrypted before the check.
            raise entry.Damaged("it fails authentication") from None
        return header.size

    def verify(self, buffer: memoryview, size: int, stored_key: bytes) -> None:
        """Check a whole entry, sealed or not, as `entry.verify` checks one that is not."""
        if size < HEADER_BYTES or version_of(buffer) != SEALED:
            entry.verify(buffer, size, stored_key)
            return
        sealed = buffer[:size]
        value = np.empty(len(sealed), np.uint8).data
        value_bytes = self.open(stored_key, sealed, value)
        key = entry.claimed_key(value)
        if self.stored_key(key) != stored_key:
            raise entry.Damaged("it belongs to another key")
        entry.verify(value, value_bytes, key)

    def _ending(self, start: bytes, prefix: bytes) -> bytes:
        return _mac(self._prefix_mac, prefix + start)[:PREFIX_BYTES]

    def _for_salt(self, salt: bytes) -> tuple[AESGCM, bytes]:
        """Return the cipher and the secret check of the entry that has this salt."""
        expand = HKDFExpand(SHA256(), AES_KEY_BYTES + SECRET_CHECK_BYTES, info=salt)
        derived = expand.derive(self._entries_key)
        return AESGCM(derived[:AES_KEY_BYTES]), derived[AES_KEY_BYTES:]


def erase(buffer: memoryview) -> None:
    np.frombuffer(buffer, np.uint8).fill(0)


def _read_header(stored_key: bytes, sealed: memoryview) -> _SealedHeader:
    if version_of(sealed) != SEALED:
        raise entry.Damaged("it is not sealed")
    _, _, *fields = _FIELDS.unpack_from(sealed)
    header = _SealedHeader(*fields)
    if header.stored_key != stored_key:
        raise entry.Damaged("it belongs to another key")
    if header.size != len(sealed) - OVERHEAD_BYTES:
        raise entry.Damaged("it has the wrong length")
    return header


def _derive(secret: bytes, label: bytes) -> bytes:
    return HKDF(SHA256(), SHA256.digest_size, salt=_HKDF_SALT, info=label).derive(secret)


def _mac(keyed: HMAC, message: bytes) -> bytes:
    # The standard library's `hmac.digest` would give up the GIL, and wait for it, for every key.
    mac = keyed.copy()
    mac.update(message)
    return mac.finalize()
