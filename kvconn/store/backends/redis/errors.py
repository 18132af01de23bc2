"""What went wrong and how to fix it, in words that hold no password and no value."""

import re
import socket
import ssl

from redis import exceptions

from kvconn.config.urls import PASSWORD_VARIABLE, Location
from kvconn.errors import StoreError
from kvconn.store.backends.base import PREFIX
from kvconn.store.backends.redis.connections import Failure

_CAUSES: dict[type[Exception], str] = {
    exceptions.OutOfMemoryError: "it is full; set its maxmemory-policy to allkeys-lru",
    exceptions.ReadOnlyError: "it is a read-only replica; give the primary's address",
    exceptions.MasterDownError: "it is a replica that has lost its primary",
    exceptions.ClusterDownError: "the cluster is down",
    exceptions.AskError: "the cluster's nodes disagree on which has a key",
    exceptions.BusyLoadingError: "it is still loading its data",
    exceptions.InvalidResponse: "it does not speak the Redis protocol; check the port",
    exceptions.NoPermissionError: (
        f"its ACL refuses the user; allow ~{PREFIX}* +get +set +strlen +del +scan +select"
        " +cluster|slots +asking"
    ),
}
# These have no class of their own in redis-py.
_REPLIES = {
    "without any password": "it takes no password; leave it out",
    "max number of clients": "it has too many clients; raise its maxclients",
    "DB index is out of range": "it has no such database",
    "not allowed in cluster mode": "a cluster has only database 0; leave the number out",
    "protected mode": "it is in protected mode; give it a password",
    "MISCONF": "it cannot save to its disk, so it refuses writes; turn its persistence off",
}


def check_certificates(settings: dict[str, str]) -> None:
    """redis-py reports a bad file as it does a bad connection."""
    authority, certificate, key = (
        settings.get(name) for name in ("ssl_ca_certs", "ssl_certfile", "ssl_keyfile")
    )
    try:
        if authority is not None:
            what = "ssl_ca_certs; give a readable PEM file"
            ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).load_verify_locations(authority)
        if certificate is not None or key is not None:
            what = "ssl_certfile and ssl_keyfile; give a PEM certificate and its unencrypted key"
            ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).load_cert_chain(certificate or "", key, "")
    except (OSError, ValueError):
        raise StoreError(f"cannot load {what}") from None


def cause_of(failure: Failure, location: Location, timeout: float) -> str:
    error, text = failure.error, str(failure.error)
    for words, cause in _REPLIES.items():
        if words in text:
            return cause
    for kind, cause in _CAUSES.items():
        if isinstance(error, kind):
            return cause
    if isinstance(error, exceptions.AuthenticationError):
        if location.password:
            return "it refuses the user or the password"
        return f"it needs a password; put it in the URL or in {PASSWORD_VARIABLE}"
    if text.startswith("WRONGTYPE"):
        return f"its key {failure.name} is not a string; delete that key"
    if isinstance(error, exceptions.ResponseError):
        # A server puts quotes around what it repeats of a command, so stop at the first.
        words = re.split(r"[^\w /-]", text.replace(location.password or "'", "'"))[0]
        return f'it answered "{words[:80].strip()}"'
    return _network_cause(error, location.scheme == "rediss", timeout)


def _network_cause(error: Exception, tls: bool, timeout: float) -> str:
    # redis-py wraps the system's errors in its own.
    root = error.__context__ if isinstance(error, exceptions.RedisError) else error
    if isinstance(error, exceptions.TimeoutError | TimeoutError):
        hint = "; if it has no TLS, use redis://" if "handshake" in str(root) else ""
        return f"it did not answer within {timeout:g} s{hint}"
    if isinstance(root, ConnectionRefusedError):
        return "it refuses connections; check that it is running"
    if isinstance(root, socket.gaierror | UnicodeError):
        return "its host name does not resolve"
    if isinstance(root, ssl.SSLCertVerificationError):
        reason = root.verify_message.rstrip(".")
        return f"its certificate is not trusted ({reason}); check the host and ssl_ca_certs"
    if isinstance(root, ssl.SSLError) and root.reason == "WRONG_VERSION_NUMBER":
        return "it does not speak TLS; check the port, or use redis://"
    if isinstance(root, OSError) and not isinstance(root, ConnectionError | ssl.SSLError):
        return (root.strerror or "the connection failed").lower()
    if tls:
        return "it hung up; if it needs a client certificate, check ssl_certfile and ssl_keyfile"
    return "it hung up; if it needs TLS, use rediss://"
