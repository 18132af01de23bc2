"""The `kvconn` command."""

import argparse
import sys
from collections.abc import Sequence

from kvconn.cli import demo, proxy, store
from kvconn.cli.arguments import add_device, count, pick_device
from kvconn.cli.bench import command as bench
from kvconn.cli.child import ChildError
from kvconn.cli.doctor import command as doctor
from kvconn.cli.serve import command as serve
from kvconn.config.options import Options


def main(argv: Sequence[str] | None = None) -> int:
    parser, argv = _parser(), sys.argv[1:] if argv is None else argv
    args, rest = parser.parse_known_args(argv)
    if rest and args.command != "serve":
        parser.error(f"unrecognized arguments: {' '.join(rest)}")
    try:
        if args.command == "serve":
            return serve.run(args, rest, argv)
        if args.command == "doctor":
            return doctor.run(args)
        if args.command == "store":
            options = Options.parse({"store": args.url, "host": args.host})
            return store.run(args.action, options, getattr(args, "repair", False), args.json)
        if args.command == "proxy":
            return proxy.run(args)
        if args.command == "bench":
            return bench.run(args)
        return demo.run(args.model, args.prompt, args.tokens, pick_device(args.device))
    except (ChildError, ImportError, ValueError) as error:
        print(f"kvconn {args.command}: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("kvconn", description="Move an LLM's KV cache between engines")
    commands = parser.add_subparsers(dest="command", required=True)

    show = commands.add_parser("demo", help="prefill in one process and decode in another")
    show.add_argument(
        "--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a hub name or a folder"
    )
    show.add_argument("--prompt", default="What is the capital of France?")
    show.add_argument("--tokens", type=count(), default=32, help="the most to generate")
    add_device(show)

    for name, module, text in (
        ("bench", bench, "time hand-offs and the store against the limit and peers"),
        ("serve", serve, "start prefillers, decoders and the proxy on this host"),
        ("proxy", proxy, "serve one OpenAI address in front of prefillers and decoders"),
        ("doctor", doctor, "check this host, a store, and the path to a peer"),
    ):
        # serve passes on the flags that it does not know, so none may pass for one of its own.
        own = commands.add_parser(name, help=text, description=text, allow_abbrev=name != "serve")
        module.add_arguments(own)

    store_command = commands.add_parser("store", help="count, check or empty a store")
    actions = store_command.add_subparsers(dest="action", required=True)
    for name, text in store.ACTIONS.items():
        action = actions.add_parser(name, help=text, description=text)
        action.add_argument("url", help="such as file:///dev/shm/kv")
        action.add_argument("--host", help="for Mooncake: this machine's address")
        action.add_argument("--json", action="store_true", help="print only an object")
        if name == "verify":
            action.add_argument("--repair", action="store_true", help="delete the damaged ones")
    return parser
