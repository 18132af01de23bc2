"""How the two ends of a new connection prove that they hold the secret. It does no I/O.

Both ends run the same steps:

1. Each sends a random nonce.
2. Each derives one key for sending and one for receiving from the secret, both nonces and the
   listener's address. A recording of one connection is therefore of no use on another.
3. Each sends a proof that is made from its sending key, and checks the peer's.
"""

import hmac
import os

from kvconn.errors import Cause, TransferError

NONCE_BYTES = 16
PROOF_BYTES = 32


class WrongSecret(TransferError):
    """The peer holds another secret, or is not the listener that the address names."""

    def __init__(
        self,
        message: str = "what answers there is another engine, or has another secret",
        answer: bytes = b"",
    ) -> None:
        super().__init__(message, cause=Cause.SECRET)
        self.answer = answer  # What a listener sends before it hangs up, so the peer learns why.


class Authentication:
    """One end's progress through the steps. One thread uses it at a time.

    Send `greeting`. Then, while bytes are `missing`, pass at most that many from the peer to
    `take`, and send what it returns. `dialled` is True at the end that connected.
    """

    def __init__(self, address: str, secret: bytes, dialled: bool) -> None:
        self._address = address
        self._secret = secret
        self._dialled = dialled
        self._received = b""
        self.greeting = os.urandom(NONCE_BYTES)  # It is this end's nonce.
        self.missing = NONCE_BYTES
        self.send_key = b""
        self.receive_key = b""

    def take(self, data: bytes) -> bytes:
        """Take bytes from the peer, and return any answer. A bad proof raises WrongSecret."""
        self._received += data
        self.missing -= len(data)
        if self.missing:
            return b""
        received = self._received
        self._received = b""
        if not self.send_key:
            self._derive_keys(received)
            self.missing = PROOF_BYTES
            return derive(self.send_key, b"proof")
        if not hmac.compare_digest(received, derive(self.receive_key, b"proof")):
            raise WrongSecret
        return b""

    def _derive_keys(self, their_nonce: bytes) -> None:
        nonces = self.greeting + their_nonce if self._dialled else their_nonce + self.greeting
        context = nonces + self._address.encode()
        self.send_key = derive(self._secret, bytes([self._dialled]) + context)
        self.receive_key = derive(self._secret, bytes([not self._dialled]) + context)


def derive(key: bytes, purpose: bytes) -> bytes:
    """Return an HMAC-SHA256. Unlike `hmac.digest`, this keeps the GIL for a short message."""
    return hmac.new(key, purpose, "sha256").digest()
