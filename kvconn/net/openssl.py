"""The functions of the system's OpenSSL 3 that tls.py calls.

Python's `ssl` module would not do. It takes a pre-shared key only from Python 3.13 on. It also
gives up the GIL for every 16 KiB that it decrypts, and a busy engine keeps it for milliseconds.
"""

import ctypes
import functools
import weakref
from ctypes import POINTER, c_char_p, c_int, c_long, c_size_t, c_uint, c_ulong, c_void_p

LIBRARY = "libssl.so.3"

# These are macros in OpenSSL's headers.
TLS1_3_VERSION = 0x0304
SSL_CTRL_MODE = 33
SSL_CTRL_SET_GROUPS_LIST = 92
SSL_CTRL_SET_MIN_PROTO_VERSION = 123
SSL_MODE_RELEASE_BUFFERS = 0x10
SSL_VERIFY_PEER = 1
SSL_KEY_UPDATE_NOT_REQUESTED = 0
BIO_CTRL_PENDING = 10
BIO_C_SET_SSL = 109
BIO_CLOSE = 1

# The client's callback gets the connection, a hint, and room for an identity and for the key.
PskClientCallback = ctypes.CFUNCTYPE(c_uint, c_void_p, c_void_p, c_void_p, c_uint, c_void_p, c_uint)
# The server's gets the connection, the client's identity, and room for the key.
PskServerCallback = ctypes.CFUNCTYPE(c_uint, c_void_p, c_void_p, c_void_p, c_uint)

# Each function's result, and then its arguments.
_SIGNATURES: dict[str, tuple[type | None, list[type]]] = {
    "TLS_method": (c_void_p, []),
    "SSL_CTX_new": (c_void_p, [c_void_p]),
    "SSL_CTX_ctrl": (c_long, [c_void_p, c_int, c_long, c_void_p]),
    "SSL_CTX_set_ciphersuites": (c_int, [c_void_p, c_char_p]),
    "SSL_CTX_set_num_tickets": (c_int, [c_void_p, c_size_t]),
    "SSL_new": (c_void_p, [c_void_p]),
    "SSL_set_bio": (None, [c_void_p, c_void_p, c_void_p]),
    "SSL_set_verify": (None, [c_void_p, c_int, c_void_p]),
    "SSL_set_connect_state": (None, [c_void_p]),
    "SSL_set_accept_state": (None, [c_void_p]),
    "SSL_set_psk_client_callback": (None, [c_void_p, PskClientCallback]),
    "SSL_set_psk_server_callback": (None, [c_void_p, PskServerCallback]),
    "SSL_do_handshake": (c_int, [c_void_p]),
    "SSL_export_keying_material": (
        c_int,
        [c_void_p, c_void_p, c_size_t, c_char_p, c_size_t, c_void_p, c_size_t, c_int],
    ),
    "SSL_key_update": (c_int, [c_void_p, c_int]),
    "SSL_write": (c_int, [c_void_p, c_void_p, c_int]),
    "BIO_f_buffer": (c_void_p, []),
    "BIO_f_ssl": (c_void_p, []),
    "BIO_new": (c_void_p, [c_void_p]),
    "BIO_new_bio_pair": (c_int, [POINTER(c_void_p), c_size_t, POINTER(c_void_p), c_size_t]),
    "BIO_push": (c_void_p, [c_void_p, c_void_p]),
    "BIO_up_ref": (c_int, [c_void_p]),
    "BIO_free": (c_int, [c_void_p]),
    "BIO_ctrl": (c_long, [c_void_p, c_int, c_long, c_void_p]),
    "BIO_ctrl_get_read_request": (c_size_t, [c_void_p]),
    "BIO_read": (c_int, [c_void_p, c_void_p, c_int]),
    "BIO_nread": (c_int, [c_void_p, POINTER(c_void_p), c_int]),
    "BIO_nwrite0": (c_int, [c_void_p, POINTER(c_void_p)]),
    "BIO_nwrite": (c_int, [c_void_p, POINTER(c_void_p), c_int]),
    "ERR_get_error": (c_ulong, []),
    "ERR_clear_error": (None, []),
    "ERR_set_mark": (c_int, []),
    "ERR_pop_to_mark": (c_int, []),
    "ERR_reason_error_string": (c_char_p, [c_ulong]),
}


@functools.cache
def load(keep_gil: bool = True) -> ctypes.CDLL:
    """Return the library, whose calls keep the GIL or give it up. A missing one is a ValueError."""
    try:
        library = ctypes.PyDLL(LIBRARY) if keep_gil else ctypes.CDLL(LIBRARY)
        for name, (result, arguments) in _SIGNATURES.items():
            function = getattr(library, name)
            function.restype = result
            function.argtypes = arguments
    except (OSError, AttributeError) as error:
        raise ValueError(
            f"kvconn option encrypt: OpenSSL 3 cannot be loaded ({error}). "
            "Install libssl3 on Debian or Ubuntu, or openssl-libs on Red Hat."
        ) from None
    return library


def allocated(result: int | None) -> int:
    """Return the result of a call that can fail only for lack of memory."""
    if not result:
        raise MemoryError(f"OpenSSL: {take_error()}")
    return result


def free_with(owner: object, bio: int | c_void_p) -> None:
    """Free a BIO, which is OpenSSL's name for a buffer or a filter, once nothing uses `owner`."""
    finalizer = weakref.finalize(owner, _free, bio)
    finalizer.atexit = False  # A daemon thread may still be using it then.


def _free(bio: int | c_void_p) -> None:
    # Freeing a connection tries to end it in TLS, which fails. That can happen on any thread at any
    # time, and the error must not be taken for that of the thread's own call.
    library = load()
    library.ERR_set_mark()
    library.BIO_free(bio)
    library.ERR_pop_to_mark()


def take_error() -> str | None:
    """Return why a call on this thread has failed, if one has, and forget that."""
    library = load()
    code = library.ERR_get_error()
    if not code:
        return None
    library.ERR_clear_error()
    reason = library.ERR_reason_error_string(code)
    return reason.decode() if reason else f"OpenSSL error {code:#x}"
