"""The `kvconn` command."""

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path

import torch

from kvconn import bench, demo
from kvconn.bench.shapes import SHAPES
from kvconn.child import ChildError
from kvconn.copy.kernel import import_cupy
from kvconn.doctor import command as doctor
from kvconn.options import BACKENDS, STORE, Options
from kvconn.proxy import command as proxy
from kvconn.serve import command as serve
from kvconn.stores import admin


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
            return admin.run(args.action, options, getattr(args, "repair", False), args.json)
        if args.command == "proxy":
            return proxy.run(args)
        if args.command == "bench" and args.proxy:
            return bench.run_proxy(args.repeat, args.json)
        if args.command == "bench" and args.sglang:
            return bench.run_sglang(args.repeat, args.json)
        device = _device(args.device)
        if args.command == "demo":
            return demo.run(args.model, args.prompt, args.tokens, device)
        if args.engines:
            return bench.run_engines(args.engines, device, args.repeat, args.json)
        if args.compression is not None:
            work = args.compression, device, args.tokens, args.repeat
            return bench.run_compression(*work, args.json)
        what = args.shape, args.backend, device, args.tokens
        return bench.run(*what, args.repeat, args.json, args.plot)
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
    show.add_argument("--tokens", type=_count, default=32, help="the most to generate")

    measure = commands.add_parser(
        "bench", help="time hand-offs and the store against the limit and peers"
    )
    measure.add_argument(
        "--shape", action="append", type=str.lower, choices=SHAPES, help="repeatable; default: all"
    )
    measure.add_argument(
        "--backend",
        action="append",
        type=str.lower,
        choices=(*BACKENDS, STORE),
        help="repeatable; default: shm on every shape, and the others on the first",
    )
    measure.add_argument("--tokens", type=_count, help="default: 4096 on a GPU, 512 on a CPU")
    measure.add_argument("--repeat", type=_count, default=15, help="runs for each median")
    measure.add_argument(
        "--engines", type=str.lower, choices=bench.engines.PARTS, help="time this in vLLM instead"
    )
    measure.add_argument(
        "--plot", type=Path, metavar="FILE", help="draw bandwidth against size, up to --tokens"
    )
    measure.add_argument("--proxy", action="store_true", help="time `kvconn proxy` instead")
    measure.add_argument(
        "--compression", metavar="FILE", help="time it instead, on KV from examples/capture_kv.py"
    )
    measure.add_argument(
        "--sglang", action="store_true", help="time the store against SGLang's own instead"
    )
    measure.add_argument("--json", action="store_true", help="print only a list of rows")

    for command in show, measure:
        command.add_argument(
            "--device",
            type=str.lower,
            choices=("cpu", "cuda"),
            help="default: a GPU if there is one",
        )

    for name, module, text in (
        ("serve", serve, "start prefillers, decoders and the proxy on this host"),
        ("proxy", proxy, "serve one OpenAI address in front of prefillers and decoders"),
        ("doctor", doctor, "check this host, a store, and the path to a peer"),
    ):
        # serve passes on the flags that it does not know, so none may pass for one of its own.
        own = commands.add_parser(name, help=text, description=text, allow_abbrev=name != "serve")
        module.add_arguments(own)

    store = commands.add_parser("store", help="count, check or empty a store")
    actions = store.add_subparsers(dest="action", required=True)
    for name, text in admin.ACTIONS.items():
        action = actions.add_parser(name, help=text, description=text)
        action.add_argument("url", help="such as file:///dev/shm/kv")
        action.add_argument("--host", help="for Mooncake: this machine's address")
        action.add_argument("--json", action="store_true", help="print only an object")
        if name == "verify":
            action.add_argument("--repair", action="store_true", help="delete the damaged ones")
    return parser


def _count(text: str) -> int:
    if not (text.isdecimal() and 1 <= int(text) <= 1 << 20):
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from 1 to {1 << 20}")
    return int(text)


def _device(choice: str | None) -> str:
    if choice == "cpu" or (choice is None and not torch.cuda.is_available()):
        return "cpu"
    if not torch.cuda.is_available():
        raise ValueError("torch finds no CUDA GPU; use --device cpu")
    import_cupy()
    return "cuda"
