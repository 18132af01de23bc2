"""`kvconn proxy`: run the proxy, or tell a running one that engines join or leave.

Only running the proxy needs the extra [proxy], so the server is imported just before it starts.
"""

import argparse
import importlib.util
import logging
from pathlib import Path

from kvconn.cli.arguments import count, read_port, typed
from kvconn.config.options import read_bytes, read_host, read_seconds
from kvconn.config.secret import load_secret
from kvconn.config.urls import read_url
from kvconn.net.registration import ACTIONS, DECODE, JOIN, PREFILL, Notice, announce
from kvconn.proxy import ALWAYS, AT_ONCE, AUTO, IN_TURN, ProxySettings

log = logging.getLogger(__name__)

REQUIRED_MODULES = ("aiohttp", "msgspec", "prometheus_client")
MIN_TIMEOUT_SECONDS = 0.1


def add_arguments(parser: argparse.ArgumentParser) -> None:
    defaults = ProxySettings()
    parser.add_argument(
        "action",
        nargs="?",
        type=str.lower,
        choices=ACTIONS,
        help="add engines to a running proxy, or take them out, instead of starting one",
    )
    parser.add_argument("proxy", nargs="?", type=typed(read_url), help="the running proxy's URL")
    for flag, engine in ("--prefill", "prefiller"), ("--decode", "decoder"):
        parser.add_argument(
            flag,
            action="extend",
            default=[],
            type=typed(_read_urls),
            metavar="URL",
            help=f"a {engine}; repeatable",
        )
    parser.add_argument(
        "--host", type=typed(read_host), default=defaults.host, help="default: %(default)s"
    )
    parser.add_argument(
        "--port",
        type=typed(read_port),
        default=defaults.port,
        help="default: %(default)s; 0 is any",
    )
    parser.add_argument(
        "--secret-file", type=Path, metavar="FILE", help="default: the one that engines use"
    )
    parser.add_argument(
        "--max-body",
        type=typed(_read_max_body),
        default=defaults.max_body,
        metavar="SIZE",
        help=f"the largest request; default: {defaults.max_body >> 20}MiB",
    )
    parser.add_argument(
        "--timeout",
        type=typed(read_seconds(MIN_TIMEOUT_SECONDS)),
        default=defaults.timeout,
        metavar="TIME",
        help="how long an engine may leave health checks unanswered; default: %(default)gs",
    )
    parser.add_argument(
        "--step-timeout",
        type=typed(read_seconds(MIN_TIMEOUT_SECONDS)),
        default=defaults.step_timeout,
        metavar="TIME",
        help="how long one step of an engine's model may take; default: %(default)gs",
    )
    add_routing_arguments(parser)


def add_routing_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the flags that choose a request's way. `kvconn serve` takes them too."""
    defaults = ProxySettings()
    parser.add_argument(
        "--legs",
        type=str.lower,
        choices=(AT_ONCE, IN_TURN),
        default=defaults.legs,
        help="call the decoder along with the prefiller, or after it; default: %(default)s",
    )
    parser.add_argument(
        "--hand-off",
        type=str.lower,
        choices=(ALWAYS, AUTO),
        default=defaults.hand_off,
        help="auto skips the prefiller if little of a prompt is new to a decoder, and suits chat; "
        "default: %(default)s",
    )
    parser.add_argument(
        "--hand-off-tokens",
        type=count(),
        default=defaults.hand_off_tokens,
        metavar="N",
        help="with auto, hand off if N or more tokens are new; default: %(default)s",
    )


def routing_flags(args: argparse.Namespace) -> list[str]:
    """Return those flags of `add_routing_arguments` that differ from their defaults."""
    defaults = ProxySettings()
    flags = []
    for name in ("legs", "hand_off", "hand_off_tokens"):
        value = getattr(args, name)
        if value != getattr(defaults, name):
            flags.append(f"--{name.replace('_', '-')}={value}")
    return flags


def run(args: argparse.Namespace) -> int:
    if args.action:
        _join_or_leave(args)
    else:
        _serve(args)
    return 0


def require_extra() -> None:
    """Raise an ImportError that names the fix, unless the proxy's dependencies are installed."""
    missing = [name for name in REQUIRED_MODULES if not importlib.util.find_spec(name)]
    if missing:
        raise ImportError(
            f"the proxy needs {', '.join(missing)}; install kvconn with its extra [proxy]"
        )


def _serve(args: argparse.Namespace) -> None:
    require_extra()
    from kvconn.proxy.server import serve

    logging.basicConfig(format="%(asctime)s kvconn proxy: %(message)s", datefmt="%F %T")
    logging.getLogger("kvconn").setLevel(logging.INFO)
    settings = ProxySettings(
        host=args.host,
        port=args.port,
        prefill=args.prefill,
        decode=args.decode,
        secret=_optional_secret(args.secret_file),
        max_body=args.max_body,
        timeout=args.timeout,
        step_timeout=args.step_timeout,
        legs=args.legs,
        hand_off=args.hand_off,
        hand_off_tokens=args.hand_off_tokens,
    )
    serve(settings)


def _join_or_leave(args: argparse.Namespace) -> None:
    notices = [Notice(args.action, PREFILL, url) for url in args.prefill]
    notices += [Notice(args.action, DECODE, url) for url in args.decode]
    if not (args.proxy and notices):
        raise ValueError(
            "name the proxy and an engine, as in: "
            f"kvconn proxy {args.action} localhost:8000 --decode localhost:8200"
        )
    secret = load_secret(args.secret_file)
    effect = "has joined" if args.action == JOIN else "gets no new requests"
    for notice in notices:
        announce(args.proxy, notice, secret)
        print(f"{notice.url} {effect} ({notice.role})")


def _optional_secret(path: Path | None) -> bytes | None:
    """Load the secret. Only a failure to read a file that the user named is an error.

    A proxy whose engines are all given as flags needs no secret, so it must still start where the
    default secret cannot be made, as in a read-only home folder.
    """
    try:
        return load_secret(path)
    except ValueError as error:
        if path:
            raise
        log.warning("no engine can join or leave: %s", error)
        return None


def _read_urls(text: str) -> list[str]:
    return [read_url(url) for url in text.split(",")]


def _read_max_body(text: str) -> int:
    return read_bytes(text, 1 << 10, 1 << 30, "use 1KiB to 1GiB")
