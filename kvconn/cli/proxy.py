"""The command line of `kvconn proxy`, which must load without the proxy's extra."""

import argparse
import importlib.util
import logging
from pathlib import Path

from kvconn.cli.arguments import read_port, typed
from kvconn.config.options import read_bytes, read_host, read_seconds
from kvconn.config.secret import load_secret
from kvconn.config.urls import read_url
from kvconn.net.registration import ACTIONS, JOIN, ROLES, Notice, announce
from kvconn.proxy.settings import Settings

log = logging.getLogger(__name__)

NEEDS = "aiohttp", "msgspec", "prometheus_client"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add, usual = parser.add_argument, Settings()
    add(
        "action",
        nargs="?",
        type=str.lower,
        choices=ACTIONS,
        help="add engines to a running proxy, or take them out, instead of starting one",
    )
    add("proxy", nargs="?", type=typed(read_url), help="the running proxy's URL")
    for role, name in zip(ROLES, ("prefiller", "decoder"), strict=True):
        add(
            f"--{role}",
            action="extend",
            default=[],
            type=typed(lambda text: [read_url(url) for url in text.split(",")]),
            metavar="URL",
            help=f"a {name}; repeatable",
        )
    add("--host", type=typed(read_host), default=usual.host, help="default: %(default)s")
    add("--port", type=typed(read_port), default=usual.port, help="default: %(default)s; 0 is any")
    add("--secret-file", type=Path, metavar="FILE", help="default: the one that engines use")
    add(
        "--max-body",
        type=typed(lambda text: read_bytes(text, 1 << 10, 1 << 30, "use 1KiB to 1GiB")),
        default=usual.max_body,
        metavar="SIZE",
        help=f"the largest request; default: {usual.max_body >> 20}MiB",
    )
    for name, text in (
        ("timeout", "an engine may leave health checks unanswered"),
        ("step_timeout", "one step of an engine's model may take"),
    ):
        add(
            f"--{name.replace('_', '-')}",
            type=typed(read_seconds(0.1)),
            default=getattr(usual, name),
            metavar="TIME",
            help=f"how long {text}; default: %(default)gs",
        )


def run(args: argparse.Namespace) -> int:
    if args.action:
        return _change(args)
    require_extra()
    from kvconn.proxy.server import serve

    logging.basicConfig(format="%(asctime)s kvconn proxy: %(message)s", datefmt="%F %T")
    logging.getLogger("kvconn").setLevel(logging.INFO)
    given = {name: getattr(args, name) for name in Settings._fields if name != "secret"}
    serve(Settings(secret=_secret(args.secret_file), **given))
    return 0


def require_extra() -> None:
    if missing := [name for name in NEEDS if not importlib.util.find_spec(name)]:
        raise ImportError(
            f"the proxy needs {', '.join(missing)}; install kvconn with its extra [proxy]"
        )


def _change(args: argparse.Namespace) -> int:
    notices = [Notice(args.action, role, url) for role in ROLES for url in getattr(args, role)]
    if not (args.proxy and notices):
        raise ValueError(
            "name the proxy and an engine, as in: "
            f"kvconn proxy {args.action} localhost:8000 --decode localhost:8200"
        )
    secret = load_secret(args.secret_file)
    for notice in notices:
        announce(args.proxy, notice, secret)
        done = "has joined" if args.action == JOIN else "gets no new requests"
        print(f"{notice.url} {done} ({notice.role})")
    return 0


def _secret(path: Path | None) -> bytes | None:
    """A fixed fleet needs none, so a home that cannot be written is no reason to stop."""
    try:
        return load_secret(path)
    except ValueError as error:
        if path:
            raise
        log.warning("no engine can join or leave: %s", error)
        return None
