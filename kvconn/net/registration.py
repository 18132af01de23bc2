"""How an engine joins and leaves a proxy, with proof that it holds the shared secret.

1. The engine asks the proxy for a challenge, with a GET of PATH.
2. It signs the challenge together with a notice, which says who joins or leaves, and POSTs that.
3. The proxy accepts each of its challenges once, and only for a short time.

A recorded notice is therefore of no use later or at another proxy, and no clocks need to agree.
"""

import contextlib
import hmac
import http.client
import json
import logging
import os
import threading
import time
from http import HTTPStatus
from typing import NamedTuple

from kvconn.config.urls import read_url
from kvconn.executor import start_thread

log = logging.getLogger(__name__)

PREFILL = "prefill"
DECODE = "decode"
ROLES = (PREFILL, DECODE)

JOIN = "join"
LEAVE = "leave"
ACTIONS = (JOIN, LEAVE)

PATH = "/kvconn/members"
MAX_BYTES = 4096  # This limits the body of a request and of a response.
REPEAT_SECONDS = 3.0
CALL_SECONDS = 4.0
CLOSE_SECONDS = 1.0
CHALLENGE_SECONDS = 30.0

_SIGNED_PREFIX = b"kvconn membership 1\0"
_SIGNATURE_CHARS = 64  # A signature is an HMAC-SHA256 in hexadecimal.


class Notice(NamedTuple):
    """Says that the engine at `url` joins or leaves. It goes on the wire in this order."""

    action: str
    role: str
    url: str
    member: str = ""  # Tells apart the processes that announce one URL. An operator gives none.


def sign(secret: bytes, challenge: str, notice: Notice) -> bytes:
    """Return the body that answers a challenge: a signature, and then a JSON list."""
    text = json.dumps([challenge, *notice]).encode()
    return _signature(secret, text) + text


def _signature(key: bytes, text: bytes) -> bytes:
    return hmac.digest(key, _SIGNED_PREFIX + text, "sha256").hex().encode()


class Authenticator:
    """The proxy's side, which issues challenges and checks notices. Its event loop owns it.

    A challenge carries its own time of issue, signed with a key that only this object has. Nothing
    needs to be stored until a challenge is used, so a caller who lacks the secret costs no memory.
    """

    def __init__(self, secret: bytes) -> None:
        self._secret = secret
        self._challenge_key = os.urandom(32)
        self._started = time.monotonic()
        self._used: dict[str, float] = {}  # When each used challenge may be forgotten, in order.

    def challenge(self) -> str:
        text = f"{self._now():.3f} {os.urandom(12).hex()}"
        return _signature(self._challenge_key, text.encode()).decode() + text

    def admit(self, signed: bytes) -> Notice:
        """Return the notice in a body that `sign` made.

        This raises PermissionError for a forgery or a replay, and ValueError for a malformed body.
        """
        signature = signed[:_SIGNATURE_CHARS]
        text = signed[_SIGNATURE_CHARS:]
        if not hmac.compare_digest(signature, _signature(self._secret, text)):
            raise PermissionError("the secret is not the proxy's")
        match json.loads(text):
            case [str(challenge), str(action), str(role), str(url), str(member)]:
                if action in ACTIONS and role in ROLES:
                    self._use(challenge)
                    return Notice(action, role, read_url(url), member)
        raise ValueError("the notice is not of this kvconn's version")

    def _use(self, challenge: str) -> None:
        now = self._now()
        self._forget_expired(now)
        if challenge in self._used or not self._is_current(challenge, now):
            raise PermissionError("the challenge is used, expired or another proxy's")
        # The extra second covers the rounding of the time in the challenge.
        self._used[challenge] = now + CHALLENGE_SECONDS + 1

    def _is_current(self, challenge: str, now: float) -> bool:
        """Return whether this object issued the challenge, and did so recently enough."""
        signature = challenge[:_SIGNATURE_CHARS].encode()
        text = challenge[_SIGNATURE_CHARS:]
        if not hmac.compare_digest(signature, _signature(self._challenge_key, text.encode())):
            return False
        issued = float(text.split()[0])
        return now <= issued + CHALLENGE_SECONDS

    def _forget_expired(self, now: float) -> None:
        while self._used:
            oldest = next(iter(self._used))
            if self._used[oldest] >= now:
                return
            del self._used[oldest]

    def _now(self) -> float:
        """Return the seconds since the start, so that no challenge shows the host's uptime."""
        return time.monotonic() - self._started


def announce(proxy_url: str, notice: Notice, secret: bytes) -> None:
    """Send a notice to a proxy. Unless the proxy accepts it, raise ValueError with the reason."""
    scheme, _, rest = proxy_url.partition("://")
    host_port, slash, base_path = rest.partition("/")
    path = slash + base_path + PATH
    connect = http.client.HTTPSConnection if scheme == "https" else http.client.HTTPConnection
    try:
        with contextlib.closing(connect(host_port, timeout=CALL_SECONDS)) as connection:
            challenge = _request(connection, "GET", path)
            _request(connection, "POST", path, sign(secret, challenge, notice))
    except (OSError, http.client.HTTPException, ValueError) as error:
        reason = getattr(error, "strerror", None) or str(error)
        if not reason.isprintable():  # A server that is not a proxy may answer with anything.
            reason = repr(reason)
        raise ValueError(f"cannot {notice.action} the proxy at {proxy_url}: {reason}") from None


def _request(
    connection: http.client.HTTPConnection, method: str, path: str, body: bytes | None = None
) -> str:
    """Return the text of the response, or raise ValueError with the proxy's error message."""
    connection.request(method, path, body)
    with connection.getresponse() as response:
        text = response.read(MAX_BYTES).decode(errors="replace")
    if response.status == HTTPStatus.OK:
        return text
    try:
        message = str(json.loads(text)["error"]["message"])
    except (LookupError, TypeError, json.JSONDecodeError):
        message = f"it answers HTTP {response.status}; is it a kvconn proxy?"
    raise ValueError(message)


class Registration:
    """The engine's side, which keeps the engine registered with a proxy until `close`.

    Its thread, "kvconn-member", joins again every few seconds, so that a proxy that starts late or
    restarts also learns of the engine. Once it has been made, its failures are only logged.
    """

    def __init__(self, proxy_url: str, engine_url: str, role: str, secret: bytes) -> None:
        if role not in ROLES:
            raise ValueError(f"a role is {PREFILL!r} or {DECODE!r}, not {role!r}")
        self._proxy_url = read_url(proxy_url)
        self._secret = secret
        self._notice = Notice(JOIN, role, read_url(engine_url), member=os.urandom(8).hex())
        self._last_logged = ""
        self._closed = threading.Event()
        self._thread = start_thread("kvconn-member", self._run)

    def close(self) -> None:
        """Leave the proxy, waiting a second at most. A proxy that is not told finds out itself."""
        self._closed.set()
        self._thread.join(CLOSE_SECONDS)

    def _run(self) -> None:
        while not self._closed.is_set():
            self._join()
            self._closed.wait(REPEAT_SECONDS)
        with contextlib.suppress(ValueError):
            announce(self._proxy_url, self._notice._replace(action=LEAVE), self._secret)

    def _join(self) -> None:
        try:
            announce(self._proxy_url, self._notice, self._secret)
        except ValueError as error:
            self._log_change(logging.WARNING, f"{error}; trying every {REPEAT_SECONDS:g} s")
        else:
            joined = f"joined the proxy at {self._proxy_url} as {self._notice.url}"
            self._log_change(logging.INFO, joined)

    def _log_change(self, level: int, message: str) -> None:
        if message != self._last_logged:
            log.log(level, "kvconn: %s", message)
        self._last_logged = message
