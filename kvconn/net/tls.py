"""TLS 1.3 for one connection, with the shared secret as its pre-shared key. It does no I/O.

The handshake adds a Diffie-Hellman exchange, so a secret that leaks later opens no recording.
There are no certificates. The key is derived from the secret and the listener's address, as in
authentication.py, so no other engine can answer in that listener's place.

TLS sends bytes in records of up to 16 KiB. Two rules shape this module:

- Many records are encrypted or decrypted in one call to OpenSSL, which is made without the GIL.
- No byte of a record is taken from the socket before that record is needed. So a poll of the socket
  still says whether a further message has come, provided that it began a record of its own.
"""

import contextlib
import ctypes
import functools
import threading
from collections.abc import Callable, Iterator

import numpy as np

from kvconn.errors import Cause, TransferError
from kvconn.net import openssl, short_calls
from kvconn.net.authentication import WrongSecret, derive
from kvconn.net.openssl import allocated, free_with

CIPHER_SUITE = b"TLS_AES_128_GCM_SHA256"
GROUP = b"P-256"  # A system's own choice may take ten times as long, and FIPS allows this one.
IDENTITY = b"kvconn"
HEADER_BYTES = 5
RECORD_BYTES = 16 << 10  # The most plaintext in one record.
RECORD_OVERHEAD = 22  # Its header, its type and its tag.
# These are the most plaintext in one call. Each call waits for the GIL once, so larger is faster.
# A sender takes less, because it must keep what it has encrypted for a peer that stalls.
SEND_BYTES = 2 << 20
RECEIVE_BYTES = 8 << 20
# RFC 8446 allows one AES-GCM key about 24 million records, and OpenSSL does not count them.
RECORDS_PER_KEY = 1 << 22
MAX_HANDSHAKE_RECORD_BYTES = 4096

_OUTGOING_BYTES = SEND_BYTES + 2 * RECORD_BYTES  # These leave room for the records' overhead.
_INCOMING_BYTES = RECEIVE_BYTES + 2 * RECORD_BYTES
_BufferArray = ctypes.c_char * _INCOMING_BYTES
_KEY_BYTES = 32
_HANDSHAKE_RECORD = 22  # The type of a record of the handshake that is not encrypted.

# It moves some bytes on the socket, and returns how many. It may raise BlockingIOError.
MoveSome = Callable[[memoryview], int]


def pre_shared_key(secret: bytes, address: str) -> bytes:
    return derive(secret, b"tls" + address.encode())


def check_available() -> None:
    """Raise ValueError unless this process can encrypt."""
    _context()


class Tls:
    """One end of a TLS connection. One thread may send while another receives.

    It starts with a handshake, which is driven as an `Authentication` is. After that, every byte
    goes through `send_some` and `receive_some`. OpenSSL's memory is freed with this object.
    """

    def __init__(self, address: str, secret: bytes, dialled: bool) -> None:
        self._library = openssl.load()
        self._dialled = dialled
        self._lock = threading.Lock()  # It guards OpenSSL's objects, and is never held in a wait.
        self._wanted = HEADER_BYTES  # This many more bytes end the next header or record.
        self._unsent = memoryview(b"")  # Ciphertext that the socket has not taken yet.
        self._unreported = 0  # The plaintext behind it that `send_some` has not counted yet.
        self._records = 0  # The number sent with the current key.
        self.has_plaintext = False  # Whether a part of the last record has yet to be received.
        self._record = b""  # What has come of the handshake's next record.
        self.missing = HEADER_BYTES
        self.send_key = b""
        self.receive_key = b""

        self._ssl, self._plaintext = self._allocate()
        self._psk_callback = self._set_key(pre_shared_key(secret, address))
        self.greeting = self._shake_hands(b"") if dialled else b""

    def take(self, data: bytes) -> bytes:
        """Take bytes of the peer's handshake, and return any answer. It may raise WrongSecret.

        OpenSSL would allocate the 128 KiB that a stranger merely announces. So it gets only whole,
        small records.
        """
        self._record += data
        self.missing -= len(data)
        if len(self._record) == HEADER_BYTES:
            self.missing = int.from_bytes(self._record[-2:])
        if self.missing > MAX_HANDSHAKE_RECORD_BYTES:
            raise _wrong_secret("a record is too long")
        if self.missing:
            return b""
        record = self._record
        self._record = b""
        if record[0] == _HANDSHAKE_RECORD and not _is_one_message(record[HEADER_BYTES:]):
            raise _wrong_secret("a record is not one message")
        return self._shake_hands(record)

    def send_some(self, data: memoryview, send: MoveSome) -> int:
        """Encrypt and send the start of `data`, and return how many bytes of it have left.

        The next call must offer the rest of the same bytes, since some are encrypted already.
        """
        ciphertext = self._unsent
        if not ciphertext:
            ciphertext = self.encrypt(data[:SEND_BYTES])
            self._unreported = min(len(data), SEND_BYTES)
        try:
            ciphertext = ciphertext[send(ciphertext) :]
        finally:
            # A rest is copied out of the BIO pair, since another thread may be the one to send it.
            self._unsent = memoryview(bytes(ciphertext))
        # Ciphertext is a little longer than its plaintext, so this errs low until all has left.
        count = self._unreported - len(ciphertext)
        if count <= 0:
            raise BlockingIOError
        self._unreported -= count
        return count

    def encrypt(self, data: memoryview) -> memoryview:
        """Return the records for up to SEND_BYTES. They last until this thread next uses TLS."""
        bio_pair = _thread_bio_pair()
        library = _library_for(len(data))
        with self._attached(bio_pair):
            if self._records >= RECORDS_PER_KEY:
                library.SSL_key_update(self._ssl, openssl.SSL_KEY_UPDATE_NOT_REQUESTED)
                self._records = 0
            self._records += len(data) // RECORD_BYTES + 1
            written = library.SSL_write(self._ssl, _address_of(data), len(data))
            error = openssl.take_error()
            if written != len(data):
                raise TransferError(f"cannot encrypt: {error}", cause=Cause.CONNECTION)
            return bio_pair.take_output()

    def receive_some(self, buffer: memoryview, receive: MoveSome) -> int:
        """Fill the start of `buffer` with bytes that TLS has verified, and return how many.

        Return 0 if the peer has hung up, and raise BlockingIOError if no record is whole yet.
        """
        bio_pair = _thread_bio_pair()
        buffer = buffer[:RECEIVE_BYTES]
        received = 0
        if not self.has_plaintext:
            received = receive(bio_pair.room()[: self._least_ciphertext(len(buffer))])
            if not received:
                return 0
        count = self._decrypt(bio_pair, received, buffer)
        if count <= 0:
            raise BlockingIOError
        return count

    def is_between_records(self) -> bool:
        """Return whether the socket has taken all that was encrypted for it."""
        return not self._unsent

    def _shake_hands(self, record: bytes) -> bytes:
        bio_pair = _thread_bio_pair()
        bio_pair.room()[: len(record)] = record
        with self._attached(bio_pair):
            bio_pair.fill(len(record))
            done = self._library.SSL_do_handshake(self._ssl) == 1
            error = openssl.take_error()
            is_waiting = bool(bio_pair.wanted())
            answer = bytes(bio_pair.take_output())
        if error or not (done or is_waiting):
            raise _wrong_secret(error or "the peer ended the handshake", answer)
        if done:
            self._export_keys()
        self.missing = 0 if done else HEADER_BYTES
        return answer

    def _least_ciphertext(self, plaintext: int) -> int:
        """Return how many more bytes must come, at the least, to give this much plaintext."""
        in_later_records = max(plaintext - RECORD_BYTES, 0)
        overhead = in_later_records // RECORD_BYTES * RECORD_OVERHEAD
        return self._wanted + in_later_records + overhead

    def _decrypt(self, bio_pair: "_BioPair", received: int, buffer: memoryview) -> int:
        library = _library_for(received)
        with self._attached(bio_pair):
            bio_pair.fill(received)
            count: int = library.BIO_read(self._plaintext, _address_of(buffer), len(buffer))
            error = openssl.take_error()
            self._wanted = bio_pair.wanted() or HEADER_BYTES
            pending = self._library.BIO_ctrl(self._plaintext, openssl.BIO_CTRL_PENDING, 0, None)
            self.has_plaintext = pending > 0
        if error:
            message = f"the bytes were damaged on the way (TLS: {error})"
            raise TransferError(message, cause=Cause.DAMAGED)
        if not count:
            raise ConnectionResetError  # The peer has ended the connection in TLS.
        return count

    @contextlib.contextmanager
    def _attached(self, bio_pair: "_BioPair") -> Iterator[None]:
        """Lend a thread's BIO pair to this connection, and leave it empty for the next."""
        library = self._library
        with self._lock:
            library.ERR_clear_error()  # Another user of OpenSSL may have left one on this thread.
            library.BIO_up_ref(bio_pair.inner)  # SSL_set_bio takes over one reference.
            library.SSL_set_bio(self._ssl, bio_pair.inner, bio_pair.inner)
            try:
                yield
            finally:
                library.SSL_set_bio(self._ssl, None, None)
                bio_pair.clear()

    def _allocate(self) -> tuple[int, int]:
        """Return OpenSSL's connection, and the filter from which its plaintext is read.

        SSL_read returns one record at most. A buffering filter calls it until a large read is full.
        """
        library = self._library
        buffering = self._new_filter(library.BIO_f_buffer())
        decrypting = self._new_filter(library.BIO_f_ssl())
        ssl = allocated(library.SSL_new(_context()))
        library.BIO_ctrl(decrypting, openssl.BIO_C_SET_SSL, openssl.BIO_CLOSE, ssl)
        library.BIO_push(buffering, decrypting)
        return ssl, buffering

    def _new_filter(self, kind: int) -> int:
        bio = allocated(self._library.BIO_new(kind))
        free_with(self, bio)
        return bio

    def _set_key(self, key: bytes) -> object:
        """Choose this end's role and key. Return the callback, which must outlive the handshake."""
        library = self._library
        if self._dialled:
            callback = openssl.PskClientCallback(functools.partial(_give_identity_and_key, key))
            library.SSL_set_psk_client_callback(self._ssl, callback)
            # No authority is trusted, so a server that shows a certificate instead is refused.
            library.SSL_set_verify(self._ssl, openssl.SSL_VERIFY_PEER, None)
            library.SSL_set_connect_state(self._ssl)
        else:
            callback = openssl.PskServerCallback(functools.partial(_give_key, key))
            library.SSL_set_psk_server_callback(self._ssl, callback)
            library.SSL_set_accept_state(self._ssl)
        return callback

    def _export_keys(self) -> None:
        """Take keys for signing messages from TLS, so that messages have one form everywhere."""
        label = b"EXPERIMENTAL kvconn messages"  # RFC 5705 leaves such labels to private use.
        key = ctypes.create_string_buffer(_KEY_BYTES)
        export = self._library.SSL_export_keying_material
        allocated(export(self._ssl, key, _KEY_BYTES, label, len(label), None, 0, 0))
        self.send_key = derive(key.raw, bytes([self._dialled]))
        self.receive_key = derive(key.raw, bytes([not self._dialled]))


class _BioPair:
    """OpenSSL's pair of buffers, through which ciphertext passes between it and sockets.

    Each thread has one, so that an idle connection holds none. OpenSSL uses the inner end.
    """

    def __init__(self) -> None:
        self._library = openssl.load()
        self.inner = ctypes.c_void_p()
        self._outer = ctypes.c_void_p()
        self._start = ctypes.c_void_p()  # OpenSSL says here where in a buffer the bytes are.
        make_pair = self._library.BIO_new_bio_pair
        allocated(make_pair(self.inner, _OUTGOING_BYTES, self._outer, _INCOMING_BYTES))
        free_with(self, self.inner)
        free_with(self, self._outer)

    def room(self) -> memoryview:
        """Return the empty buffer for incoming ciphertext."""
        return self._view(self._library.BIO_nwrite0(self._outer, self._start))

    def fill(self, count: int) -> None:
        """Give OpenSSL the first `count` bytes of `room`."""
        self._library.BIO_nwrite(self._outer, self._start, count)

    def wanted(self) -> int:
        """Return how many bytes OpenSSL has just asked for in vain."""
        count: int = self._library.BIO_ctrl_get_read_request(self._outer)
        return count

    def take_output(self) -> memoryview:
        return self._view(self._library.BIO_nread(self._outer, self._start, _OUTGOING_BYTES))

    def clear(self) -> None:
        """Drop what a failure has left in either direction."""
        for end in self.inner, self._outer:
            self._library.BIO_nread(end, self._start, _INCOMING_BYTES)

    def _view(self, size: int) -> memoryview:
        if size <= 0 or not self._start.value:
            return memoryview(b"")
        return memoryview(_BufferArray.from_address(self._start.value)).cast("B")[:size]


_threads = threading.local()


def _thread_bio_pair() -> _BioPair:
    if not hasattr(_threads, "bio_pair"):
        _threads.bio_pair = _BioPair()
    bio_pair: _BioPair = _threads.bio_pair
    return bio_pair


@functools.cache
def _context() -> int:
    """Return the settings that all connections share. They are never freed."""
    library = openssl.load()
    context = allocated(library.SSL_CTX_new(library.TLS_method()))
    version = openssl.TLS1_3_VERSION
    results = [
        library.SSL_CTX_ctrl(context, openssl.SSL_CTRL_SET_MIN_PROTO_VERSION, version, None),
        library.SSL_CTX_set_ciphersuites(context, CIPHER_SUITE),
        library.SSL_CTX_ctrl(context, openssl.SSL_CTRL_SET_GROUPS_LIST, 0, GROUP),
        # A session ticket would be a record that no message follows.
        library.SSL_CTX_set_num_tickets(context, 0),
        library.SSL_CTX_ctrl(
            context, openssl.SSL_CTRL_MODE, openssl.SSL_MODE_RELEASE_BUFFERS, None
        ),
    ]
    if not all(results):
        raise ValueError(f"kvconn option encrypt: OpenSSL refuses TLS 1.3: {openssl.take_error()}")
    return context


def _is_one_message(body: bytes) -> bool:
    """Return whether a record's body is one message: a type, a three-byte length, and the rest."""
    return len(body) == 4 + int.from_bytes(body[1:4])


def _wrong_secret(reason: str, answer: bytes = b"") -> WrongSecret:
    message = f"what answers there has another secret, or does not encrypt (TLS: {reason})"
    return WrongSecret(message, answer)


def _library_for(size: int) -> ctypes.CDLL:
    """Keep the GIL for a call on few bytes, for the reason that short_calls.py gives."""
    return openssl.load() if size <= short_calls.MAX_BYTES else openssl.load(keep_gil=False)


def _address_of(data: memoryview) -> int:
    return np.frombuffer(data, np.uint8).ctypes.data


def _give_key(key: bytes, _ssl: int, _identity: int, room: int, room_bytes: int) -> int:
    if room_bytes < len(key):
        return 0
    ctypes.memmove(room, key, len(key))
    return len(key)


def _give_identity_and_key(
    key: bytes, ssl: int, _hint: int, identity: int, identity_bytes: int, room: int, room_bytes: int
) -> int:
    if identity_bytes <= len(IDENTITY):
        return 0
    ctypes.memmove(identity, IDENTITY + b"\0", len(IDENTITY) + 1)
    return _give_key(key, ssl, identity, room, room_bytes)
