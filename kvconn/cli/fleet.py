"""`kvconn fleet`: list the engines that a running proxy has, with the state of each."""

import argparse
import contextlib
import http.client
import json
import ssl
from collections.abc import Sequence
from http import HTTPStatus
from typing import Any, NamedTuple
from urllib.parse import urlsplit

from kvconn.cli.arguments import typed
from kvconn.config.urls import read_url
from kvconn.net.registration import DECODE, PREFILL
from kvconn.proxy import ProxySettings
from kvconn.proxy.listing import PATH, ListedEngine, ListedName, Listing

CALL_SECONDS = 10.0
MAX_BYTES = 4 << 20
HEADINGS = ("ROLE", "URL", "STATE", "CALLS", "JOINED BY", "REASON")

# Reading JSON of another shape than the expected one raises one of these.
_SHAPE_ERRORS = (LookupError, TypeError, AttributeError)


class _Reply(NamedTuple):
    status: int
    json: Any  # None if the body is not JSON.


def add_arguments(parser: argparse.ArgumentParser) -> None:
    defaults = ProxySettings()
    parser.add_argument(
        "url",
        nargs="?",
        type=typed(read_url),
        default=f"{defaults.host}:{defaults.port}",
        help="the proxy's URL; default: %(default)s",
    )
    parser.add_argument("--json", action="store_true", help="print only an object")


def run(args: argparse.Namespace) -> int:
    reply = _get(args.url, PATH)
    try:
        text = _describe(reply.json)
    except _SHAPE_ERRORS:
        raise ValueError(_explain_other_server(args.url, reply.status)) from None
    print(json.dumps(reply.json, indent=2) if args.json else text)
    return 0


def _get(url: str, path: str) -> _Reply:
    """Call the server, or raise ValueError with the reason why it cannot be reached."""
    parts = urlsplit(url)
    connect = http.client.HTTPSConnection if parts.scheme == "https" else http.client.HTTPConnection
    try:
        with contextlib.closing(connect(parts.netloc, timeout=CALL_SECONDS)) as connection:
            connection.request("GET", parts.path + path)
            with connection.getresponse() as response:
                content = response.read(MAX_BYTES)
    except (OSError, http.client.HTTPException, UnicodeError) as error:
        raise ValueError(f"cannot reach {url}: {_explain_failure(error)}") from None
    try:
        return _Reply(response.status, json.loads(content))
    except (ValueError, RecursionError):
        return _Reply(response.status, None)


def _explain_failure(error: Exception) -> str:
    if isinstance(error, ssl.SSLCertVerificationError):
        return (
            f"its certificate is refused: {error.verify_message.rstrip('.')}. "
            "To trust a private authority, name its certificate in SSL_CERT_FILE."
        )
    if isinstance(error, ssl.SSLError):
        return "TLS failed; if the proxy has no certificate, use http://"
    if isinstance(error, (http.client.HTTPException, ConnectionResetError)):
        return "it does not answer in HTTP; if the proxy has a certificate, use https://"
    if isinstance(error, TimeoutError):
        return f"it did not answer within {CALL_SECONDS:g} s"
    return getattr(error, "strerror", None) or str(error)


def _explain_other_server(url: str, status: int) -> str:
    """Say what a server with no listing is. The /health of every release counts engines."""
    if status != HTTPStatus.NOT_FOUND:
        return f"{url}{PATH} answers HTTP {status} with no list of engines; is it a kvconn proxy?"
    health = _get(url, "/health").json
    try:
        counts = [
            f"{int(health[role]['healthy'])} of {int(health[role]['known'])} {role}"
            for role in ("prefillers", "decoders")
        ]
    except (*_SHAPE_ERRORS, ValueError, OverflowError):
        return f"{url} is not a kvconn proxy; give the proxy's address, and not an engine's"
    return (
        f"the proxy at {url} is of an older release, which cannot list its engines. "
        f"It says that {' and '.join(counts)} are healthy, and {url}/metrics names them."
    )


def _describe(listing: Listing) -> str:
    engines = sorted(listing["engines"], key=lambda each: (each["role"] != PREFILL, each["url"]))
    lines = []
    if engines:
        lines += [*_align([HEADINGS, *map(_cells, engines)]), ""]
    prefillers = _count_healthy(engines, PREFILL)
    decoders = _count_healthy(engines, DECODE)
    lines.append(f"Healthy: {prefillers} prefillers, {decoders} decoders.")
    lines += map(_describe_name, listing["dns"])
    if listing["stopping"]:
        lines.append("The proxy is stopping.")
    # Another server may answer with anything, such as a terminal's control codes.
    return "\n".join(line if line.isprintable() else repr(line) for line in lines)


def _cells(engine: ListedEngine) -> list[str]:
    joined_by = ", ".join(engine["joined_by"]) or "(has left)"
    reason = engine["reason"] or ""
    return [engine["role"], engine["url"], engine["state"], str(engine["calls"]), joined_by, reason]


def _align(rows: Sequence[Sequence[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]


def _count_healthy(engines: Sequence[ListedEngine], role: str) -> str:
    states = [each["state"] for each in engines if each["role"] == role and each["joined_by"]]
    return f"{states.count('healthy')} of {len(states)}"


def _describe_name(name: ListedName) -> str:
    flag = f"--{name['role']}-dns {name['url']}"
    if name["problem"]:
        return f"{flag}: {name['problem']}."
    return f"{flag}: {name['addresses']} {'address' if name['addresses'] == 1 else 'addresses'}."
