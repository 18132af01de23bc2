"""Explaining what went wrong with Redis and how to fix it, without quoting a password or a value.

An error is recognised by its class in redis-py, or by the code with which the server's reply
begins. The few that have neither are listed in `_BY_PHRASE` and the two phrases after it.
"""

import re
import socket
import ssl
from collections.abc import Mapping

from redis import exceptions

from kvconn.config.urls import PASSWORD_VARIABLE, Location
from kvconn.errors import Cause, Failure, StoreError, cause_of
from kvconn.store.backends.base import NAME_PREFIX, timeout_message
from kvconn.store.backends.redis.connections import NodeError

MAX_QUOTED_CHARACTERS = 80
MIN_SIZE_LIMIT = 1 << 20  # No server can be set to refuse a value that is smaller.

# The first match counts, so a subclass comes before its base.
_BY_CLASS: dict[type[Exception], Failure] = {
    exceptions.OutOfMemoryError: Failure(
        "it is full; set its maxmemory-policy to allkeys-lru", Cause.NO_ROOM
    ),
    exceptions.ReadOnlyError: Failure("it is a read-only replica; give the primary's address"),
    exceptions.MasterDownError: Failure("it is a replica that has lost its primary"),
    exceptions.ClusterDownError: Failure("the cluster is down"),
    exceptions.AskError: Failure("the cluster's nodes disagree on which has a key"),
    exceptions.BusyLoadingError: Failure("it is still loading its data"),
    exceptions.InvalidResponse: Failure("it does not speak the Redis protocol; check the port"),
    exceptions.NoPermissionError: Failure(
        f"its ACL refuses the user; allow ~{NAME_PREFIX}* +get +set +strlen +del +scan +select"
        " +cluster|slots +asking"
    ),
}

# redis-py has no class for these codes.
_BY_CODE = {
    "DENIED": "it is in protected mode; give it a password",
    "MISCONF": "it cannot save to its disk, so it refuses writes; turn its persistence off",
    "WRONGTYPE": "its key {key_name} is not a string; delete that key",
}

# The server gives all of these the general code ERR, and redis-py 6 has no class of their own for
# them, so only their words tell them apart. A match chooses the advice, and never the cause.
_BY_PHRASE = {
    "without any password": "it takes no password; leave it out",
    "max number of clients": "it has too many clients; raise its maxclients",
    "DB index is out of range": "it has no such database",
    "not allowed in cluster mode": "a cluster has only database 0; leave the number out",
}
# Likewise, Python raises the same TimeoutError for a TLS handshake as for any read.
_TLS_HANDSHAKE_PHRASE = "handshake"
_TOO_LARGE_PHRASE = "invalid bulk length"


def check_certificates(settings: Mapping[str, str]) -> None:
    """Raise StoreError for a bad TLS file, which redis-py would report as a bad connection."""
    authority = settings.get("ssl_ca_certs")
    if authority is not None:
        try:
            ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).load_verify_locations(authority)
        except (OSError, ValueError) as error:
            _raise_if_local_limit(error)
            raise StoreError("cannot load ssl_ca_certs; give a readable PEM file") from None
    certificate = settings.get("ssl_certfile")
    key = settings.get("ssl_keyfile")
    if certificate is not None or key is not None:
        try:
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
            context.load_cert_chain(certificate or "", key, password="")
        except (OSError, ValueError) as error:
            _raise_if_local_limit(error)
            raise StoreError(
                "cannot load ssl_certfile and ssl_keyfile; "
                "give a PEM certificate and its unencrypted key"
            ) from None


def explain(failed: NodeError, location: Location, timeout: float) -> Failure:
    """Return the message and the cause of the StoreError that stands for a node's error."""
    error = failed.error
    text = str(error)
    for phrase, message in _BY_PHRASE.items():
        if phrase in text:
            return Failure(message)
    if _is_over_size_limit(failed):
        return Failure(
            f"it hung up on an entry of {failed.value_bytes:,} bytes, which may be over its size "
            "limit; raise its proto-max-bulk-len and client-query-buffer-limit"
        )
    for error_class, failure in _BY_CLASS.items():
        if isinstance(error, error_class):
            return failure
    if isinstance(error, exceptions.AuthenticationError):
        if location.password:
            return Failure("it refuses the user or the password")
        return Failure(f"it needs a password; put it in the URL or in {PASSWORD_VARIABLE}")
    # redis-py leaves the code at the start of a reply for which it has no class.
    code, _, _ = text.partition(" ")
    if code in _BY_CODE:
        return Failure(_BY_CODE[code].format(key_name=failed.key_name))
    if isinstance(error, exceptions.ResponseError):
        return Failure(f'it answered "{_safe_beginning(text, location.password)}"')
    return _explain_network_error(error, location.scheme == "rediss", timeout)


def _is_over_size_limit(failed: NodeError) -> bool:
    """Recognise a value that is too large. The server hangs up on one, often before it answers."""
    if failed.value_bytes < MIN_SIZE_LIMIT:
        return False
    original = _original(failed.error)
    hung_up = isinstance(original, BrokenPipeError | ConnectionResetError | ssl.SSLEOFError)
    ended_quietly = type(failed.error) is exceptions.ConnectionError and original is None
    return hung_up or ended_quietly or _TOO_LARGE_PHRASE in str(failed.error)


def _original(error: Exception) -> BaseException | None:
    """Return the system's error, since redis-py raises its own while it handles that one."""
    return error.__context__ if isinstance(error, exceptions.RedisError) else error


def _raise_if_local_limit(error: Exception) -> None:
    failure = Failure.of(error)
    if failure.cause == Cause.LOCAL_LIMIT:
        raise StoreError(failure.message, cause=failure.cause) from None


def _safe_beginning(reply: str, password: str | None) -> str:
    """Return the plain words with which an error reply begins.

    A server puts quotes around whatever it repeats of a command, so those words hold no value.
    """
    if password:
        reply = reply.replace(password, "'")
    words = re.split(r"[^\w /-]", reply)[0]
    return words[:MAX_QUOTED_CHARACTERS].strip()


def _explain_network_error(error: Exception, tls: bool, timeout: float) -> Failure:
    original = _original(error)
    if original and cause_of(original) == Cause.LOCAL_LIMIT:
        return Failure.of(original)
    if isinstance(error, exceptions.TimeoutError | TimeoutError):
        message = timeout_message(timeout)
        if _TLS_HANDSHAKE_PHRASE in str(original):
            message += "; if it has no TLS, use redis://"
        return Failure(message, Cause.TIMEOUT)
    if isinstance(original, ConnectionRefusedError):
        return Failure("it refuses connections; check that it is running", Cause.CONNECTION)
    if isinstance(original, socket.gaierror | UnicodeError):
        return Failure("its host name does not resolve")
    if isinstance(original, ssl.SSLCertVerificationError):
        reason = original.verify_message.rstrip(".")
        return Failure(
            f"its certificate is not trusted ({reason}); check the host and ssl_ca_certs"
        )
    if isinstance(original, ssl.SSLError) and original.reason == "WRONG_VERSION_NUMBER":
        return Failure("it does not speak TLS; check the port, or use redis://")
    if isinstance(original, OSError) and not isinstance(original, ConnectionError | ssl.SSLError):
        if original.strerror:
            return Failure(original.strerror.lower(), cause_of(original))
        return Failure("the connection failed", Cause.CONNECTION)
    if tls:
        advice = "if it needs a client certificate, check ssl_certfile and ssl_keyfile"
    else:
        advice = "if it needs TLS, use rediss://"
    return Failure(f"it hung up; {advice}", Cause.CONNECTION)
