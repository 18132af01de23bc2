"""Joining and leaving a proxy, with proof of the shared secret.

The proxy hands out a challenge, and takes one signed notice for it. So a recorded notice is of no
use later or at another proxy, and no clocks need agree.
"""

import contextlib
import hmac
import http.client
import json
import logging
import os
import threading
import time
from typing import NamedTuple

from kvconn.config.urls import read_url

log = logging.getLogger(__name__)

PREFILL, DECODE = ROLES = "prefill", "decode"
JOIN, LEAVE = ACTIONS = "join", "leave"
PATH = "/kvconn/members"
MAX_BYTES = 4096
REPEAT_SECONDS = 3.0
CALL_SECONDS = 4.0
CLOSE_SECONDS = 1.0
CHALLENGE_SECONDS = 30.0

_LABEL = b"kvconn membership 1\0"


class Notice(NamedTuple):
    action: str
    role: str
    url: str
    member: str = ""  # tells apart the processes that announce one URL; empty for an operator


def sign(secret: bytes, challenge: str, notice: Notice) -> bytes:
    text = json.dumps([challenge, *notice]).encode()
    return _proof(secret, text) + text


def _proof(key: bytes, text: bytes) -> bytes:
    return hmac.digest(key, _LABEL + text, "sha256").hex().encode()


class Authenticator:
    """The proxy's side. It keeps nothing for a caller who lacks the secret."""

    def __init__(self, secret: bytes) -> None:
        self._secret, self._key, self._born = secret, os.urandom(32), time.monotonic()
        self._used: dict[str, float] = {}

    def challenge(self) -> str:
        stamp = f"{time.monotonic() - self._born:.3f} {os.urandom(12).hex()}"
        return _proof(self._key, stamp.encode()).decode() + stamp

    def admit(self, signed: bytes) -> Notice:
        """Raises PermissionError for a forgery or a replay, and ValueError for nonsense."""
        if not hmac.compare_digest(signed[:64], _proof(self._secret, signed[64:])):
            raise PermissionError("the secret is not the proxy's")
        match json.loads(signed[64:]):
            case [str(challenge), str(action), str(role), str(url), str(member)] if (
                action in ACTIONS and role in ROLES
            ):
                self._spend(challenge)
                return Notice(action, role, read_url(url), member)
        raise ValueError("the notice is not of this kvconn's version")

    def _spend(self, challenge: str) -> None:
        proof, stamp = challenge[:64].encode(), challenge[64:]
        now = time.monotonic() - self._born
        while self._used and self._used[first := next(iter(self._used))] < now:
            del self._used[first]
        if (
            not hmac.compare_digest(proof, _proof(self._key, stamp.encode()))
            or challenge in self._used
            or float(stamp.split()[0]) + CHALLENGE_SECONDS < now
        ):
            raise PermissionError("the challenge is used, expired or another proxy's")
        self._used[challenge] = now + CHALLENGE_SECONDS + 1


def announce(proxy_url: str, notice: Notice, secret: bytes) -> None:
    """Raises ValueError, with the cause, unless the proxy takes the notice."""
    scheme, _, rest = proxy_url.partition("://")
    address, slash, path = rest.partition("/")
    kind = http.client.HTTPSConnection if scheme == "https" else http.client.HTTPConnection
    try:
        with contextlib.closing(kind(address, timeout=CALL_SECONDS)) as link:
            challenge = _call(link, slash + path + PATH, None)
            _call(link, slash + path + PATH, sign(secret, challenge, notice))
    except (OSError, http.client.HTTPException, ValueError) as error:
        cause = getattr(error, "strerror", None) or str(error)
        cause = cause if cause.isprintable() else repr(cause)
        raise ValueError(f"cannot {notice.action} the proxy at {proxy_url}: {cause}") from None


def _call(link: http.client.HTTPConnection, path: str, body: bytes | None) -> str:
    link.request("POST" if body else "GET", path, body)
    with link.getresponse() as response:
        text = response.read(MAX_BYTES).decode(errors="replace")
    if response.status == 200:
        return text
    with contextlib.suppress(LookupError, TypeError, json.JSONDecodeError):
        raise ValueError(str(json.loads(text)["error"]["message"]))
    raise ValueError(f"it answers HTTP {response.status}; is it a kvconn proxy?")


class Registration:
    """Keeps an engine in a proxy's fleet until `close`. Only a bad argument raises."""

    def __init__(self, proxy_url: str, engine_url: str, role: str, secret: bytes) -> None:
        if role not in ROLES:
            raise ValueError(f"a role is {PREFILL!r} or {DECODE!r}, not {role!r}")
        self._proxy, self._secret = read_url(proxy_url), secret
        self._notice = Notice(JOIN, role, read_url(engine_url), os.urandom(8).hex())
        self._state = ""
        self._closed = threading.Event()
        self._thread = threading.Thread(target=self._run, name="kvconn-member", daemon=True)
        self._thread.start()

    def close(self) -> None:
        """Waits a second at most. A proxy that does not hear of it finds out by itself."""
        self._closed.set()
        self._thread.join(CLOSE_SECONDS)

    def _run(self) -> None:
        while not self._closed.is_set():
            self._join()
            self._closed.wait(REPEAT_SECONDS)
        with contextlib.suppress(ValueError):
            announce(self._proxy, self._notice._replace(action=LEAVE), self._secret)

    def _join(self) -> None:
        try:
            announce(self._proxy, self._notice, self._secret)
        except ValueError as error:
            level, state = logging.WARNING, f"{error}; trying every {REPEAT_SECONDS:g} s"
        else:
            level, state = logging.INFO, f"joined the proxy at {self._proxy} as {self._notice.url}"
        if state != self._state:
            log.log(level, "kvconn: %s", state)
        self._state = state
