"""`kvconn proxy`: run the proxy, or tell a running one that engines join or leave.

Only running the proxy needs the extra [proxy], so the server is imported just before it starts.
"""

import argparse
import importlib.util
import logging
from pathlib import Path

from kvconn.cli.arguments import count, read_port, typed
from kvconn.config.options import read_bytes, read_host, read_seconds
from kvconn.config.secret import ADMIN_KEY_VARIABLE, load_admin_key, load_secret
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
            f"{flag}-dns",
            action="extend",
            default=[],
            type=typed(_read_urls),
            metavar="NAME:PORT",
            help=f"a DNS name that has an address for each {engine}; repeatable",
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
    add_shared_arguments(parser)


def add_shared_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the flags that `kvconn serve` takes too, and passes on to its proxy."""
    _add_routing_arguments(parser)
    _add_limit_arguments(parser)
    _add_access_arguments(parser)
    _add_shutdown_arguments(parser)


def shared_flags(args: argparse.Namespace) -> list[str]:
    """Return those flags of `add_shared_arguments` that differ from their defaults."""
    parser = argparse.ArgumentParser()
    add_shared_arguments(parser)
    flags = []
    for name, default in vars(parser.parse_args([])).items():
        value = getattr(args, name)
        flag = f"--{name.replace('_', '-')}"
        if value != default:
            flags.append(flag if value is True else f"{flag}={value}")
    return flags


def _add_routing_arguments(parser: argparse.ArgumentParser) -> None:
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


def _add_limit_arguments(parser: argparse.ArgumentParser) -> None:
    defaults = ProxySettings()
    parser.add_argument(
        "--max-requests",
        type=count(),
        default=defaults.max_requests,
        metavar="N",
        help="answer 429 while this many requests are under way; default: %(default)s",
    )
    parser.add_argument(
        "--max-body",
        type=typed(_read_max_body),
        default=defaults.max_body,
        metavar="SIZE",
        help=f"the largest request; default: {defaults.max_body >> 20}MiB",
    )
    parser.add_argument(
        "--max-total-body",
        type=typed(_read_max_total_body),
        default=defaults.max_total_body,
        metavar="SIZE",
        help="answer 503 to a request that would take the bodies under way past this size; "
        f"default: {defaults.max_total_body >> 30}GiB",
    )


def _add_access_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--ssl-certfile", type=_read_path, metavar="FILE", help="serve TLS with this certificate"
    )
    parser.add_argument(
        "--ssl-keyfile",
        type=_read_path,
        metavar="FILE",
        help="the certificate's key, unless it is in the same file",
    )
    parser.add_argument(
        "--control-routes",
        action="store_true",
        help="serve the routes that control engines, such as /v1/load_lora_adapter",
    )
    parser.add_argument(
        "--admin-key-file",
        type=_read_path,
        metavar="FILE",
        help=f"the key that those routes and the profilers need; default: ${ADMIN_KEY_VARIABLE}",
    )
    parser.add_argument("--no-access-log", action="store_true", help="do not log each request")


def _add_shutdown_arguments(parser: argparse.ArgumentParser) -> None:
    defaults = ProxySettings()
    parser.add_argument(
        "--shutdown-delay",
        type=typed(read_seconds(0)),
        default=defaults.shutdown_delay,
        metavar="TIME",
        help="after SIGTERM, serve new requests for this long while /health answers 503; "
        "default: %(default)gs",
    )
    parser.add_argument(
        "--shutdown-timeout",
        type=typed(read_seconds(0)),
        metavar="TIME",
        help=f"how long running requests may then go on; default: {defaults.shutdown_timeout:g}s",
    )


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
    from kvconn.proxy.logs import start_logging
    from kvconn.proxy.server import serve

    start_logging()
    settings = ProxySettings(
        host=args.host,
        port=args.port,
        prefill=args.prefill,
        decode=args.decode,
        prefill_dns=args.prefill_dns,
        decode_dns=args.decode_dns,
        secret=_optional_secret(args.secret_file),
        max_body=min(args.max_body, args.max_total_body),
        timeout=args.timeout,
        step_timeout=args.step_timeout,
        legs=args.legs,
        hand_off=args.hand_off,
        hand_off_tokens=args.hand_off_tokens,
        max_requests=args.max_requests,
        max_total_body=args.max_total_body,
        shutdown_delay=args.shutdown_delay,
        ssl_certfile=args.ssl_certfile,
        ssl_keyfile=args.ssl_keyfile,
        admin_key=load_admin_key(args.admin_key_file),
        control_routes=args.control_routes,
        access_log=not args.no_access_log,
    )
    if args.shutdown_timeout is not None:
        settings = settings._replace(shutdown_timeout=args.shutdown_timeout)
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


def _read_max_total_body(text: str) -> int:
    return read_bytes(text, 1 << 10, 1 << 40, "use 1KiB to 1TiB")


def _read_path(text: str) -> Path:
    return Path(text).expanduser()  # A shell leaves the tilde in `--flag=~/file`.
