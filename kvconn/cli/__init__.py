"""The `kvconn` command: its parser, and the dispatch to each subcommand's module.

Building the parser imports every subcommand's module. So none of them imports torch or NumPy before
its `run` needs to, which keeps `--help` quick and the proxy small.
"""

import argparse
import sys
from collections.abc import Sequence
from importlib import metadata
from typing import NoReturn

from kvconn.cli import demo, fleet, proxy, serve, store
from kvconn.cli.arguments import add_device, count, pick_device
from kvconn.cli.bench import command as bench
from kvconn.cli.child import ChildError
from kvconn.cli.doctor import command as doctor
from kvconn.config.lists import split_urls
from kvconn.config.options import Options
from kvconn.config.urls import without_passwords

EXIT_INTERRUPTED = 130  # As a shell reports a command that SIGINT ended.


class _Parser(argparse.ArgumentParser):
    """argparse repeats an argument that it refuses, and a URL there may hold a password."""

    def error(self, message: str) -> NoReturn:
        super().error(without_passwords(message))


class _PrintVersion(argparse.Action):
    """Reads the version only when it is asked for, since a bare checkout has none."""

    def __call__(self, parser: argparse.ArgumentParser, *_: object, **__: object) -> NoReturn:
        try:
            print(f"kvconn {metadata.version('kvconn')}")
        except metadata.PackageNotFoundError:
            parser.exit(1, "kvconn has no version, because it is not installed\n")
        parser.exit()


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command and return its exit status. A user's mistake is one line, not a traceback."""
    if argv is None:
        argv = sys.argv[1:]
    parser = _build_parser()
    args, unknown_flags = parser.parse_known_args(argv)
    if unknown_flags and args.command != "serve":
        parser.error(f"unrecognized arguments: {' '.join(unknown_flags)}")
    try:
        return _run(args, unknown_flags, argv)
    except (ChildError, ImportError, ValueError) as error:
        print(without_passwords(f"kvconn {args.command}: {error}"), file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return EXIT_INTERRUPTED


def _run(args: argparse.Namespace, unknown_flags: Sequence[str], argv: Sequence[str]) -> int:
    if args.command == "serve":
        return serve.run(args, unknown_flags, argv)
    if args.command == "proxy":
        return proxy.run(args)
    if args.command == "fleet":
        return fleet.run(args)
    if args.command == "doctor":
        return doctor.run(args)
    if args.command == "bench":
        return bench.run(args)
    if args.command == "store":
        return store.run(args.action, _store_options(args), args.repair, args.json)
    return demo.run(args.model, args.prompt, args.tokens, pick_device(args.device))


def _store_options(args: argparse.Namespace) -> Options:
    return Options.parse(
        {
            "store": [url for text in args.urls for url in split_urls(text)],
            "host": args.host,
            "encrypt": args.encrypt or args.secret_file is not None,
            "secret_file": args.secret_file,
        }
    )


def _build_parser() -> argparse.ArgumentParser:
    parser = _Parser("kvconn", description="Move an LLM's KV cache between engines")
    parser.add_argument("--version", action=_PrintVersion, nargs=0, help="print the version")
    commands = parser.add_subparsers(dest="command", required=True)

    def add_command(name: str, summary: str) -> argparse.ArgumentParser:
        return commands.add_parser(name, help=summary, description=summary)

    _add_demo_arguments(
        commands.add_parser("demo", help="prefill in one process and decode in another")
    )
    bench.add_arguments(
        add_command("bench", "time hand-offs and the store against the limit and peers")
    )
    serve.add_arguments(
        add_command("serve", "start prefillers, decoders and the proxy on this host")
    )
    proxy.add_arguments(
        add_command("proxy", "stand in for `vllm serve`, in front of prefillers and decoders")
    )
    fleet.add_arguments(add_command("fleet", "list a running proxy's engines and their states"))
    doctor.add_arguments(add_command("doctor", "check this host, a store, and the path to a peer"))
    _add_store_arguments(commands.add_parser("store", help="count, check or empty a store"))
    return parser


def _add_demo_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a hub name or a folder"
    )
    parser.add_argument("--prompt", default="What is the capital of France?")
    parser.add_argument("--tokens", type=count(), default=32, help="the most to generate")
    add_device(parser)


def _add_store_arguments(parser: argparse.ArgumentParser) -> None:
    parser.set_defaults(repair=False, encrypt=False, secret_file=None)  # Only `verify` has these.
    actions = parser.add_subparsers(dest="action", required=True)
    for name, summary in store.ACTIONS.items():
        action = actions.add_parser(name, help=summary, description=summary)
        action.add_argument(
            "urls", nargs="+", metavar="URL", help="such as file:///dev/shm/kv; one for each tier"
        )
        action.add_argument("--host", help="for Mooncake: this machine's address")
        action.add_argument("--json", action="store_true", help="print only an object")
        if name == "verify":
            _add_verify_arguments(action)


def _add_verify_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--repair", action="store_true", help="delete damaged and expired entries")
    parser.add_argument(
        "--encrypt", action="store_true", help="also open sealed entries, with the engines' secret"
    )
    parser.add_argument("--secret-file", help="the file with that secret; it implies --encrypt")
