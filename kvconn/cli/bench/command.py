"""The arguments of `kvconn bench`, and which benchmark they ask for."""

import argparse
import importlib.util
import sys
from functools import partial
from pathlib import Path

from kvconn.cli.arguments import add_device, count, pick_device
from kvconn.cli.bench.shapes import SHAPES
from kvconn.cli.proxy import require_extra
from kvconn.config.options import STORE, TRANSPORTS


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add, instead = parser.add_argument, parser.add_mutually_exclusive_group().add_argument
    add("--shape", action="append", type=str.lower, choices=SHAPES, help="repeatable; default: all")
    add(
        "--backend",
        action="append",
        type=str.lower,
        choices=(*TRANSPORTS, STORE),
        help="repeatable; default: shm on every shape, and the others on the first",
    )
    add("--tokens", type=count(), help="default: 4096 on a GPU, 512 on a CPU")
    add("--repeat", type=count(), default=15, help="runs for each median")
    add("--json", action="store_true", help="print only a list of rows")
    add_device(parser)
    instead("--plot", type=Path, metavar="FILE", help="draw bandwidth against size, up to --tokens")
    instead("--engines", type=str.lower, choices=("handoff", "store"), help="time this in vLLM")
    instead("--compression", metavar="FILE", help="time it, on KV from examples/capture_kv.py")
    instead("--proxy", action="store_true", help="time `kvconn proxy`")
    instead("--sglang", action="store_true", help="time the store against SGLang's own")


def run(args: argparse.Namespace) -> int:
    how = args.repeat, args.json
    progress, fixed = partial(_progress, args.json), args.engines or args.proxy or args.sglang
    if (args.shape or args.backend) and (fixed or args.compression is not None):
        raise ValueError("this benchmark has its own shapes; leave out --shape and --backend")
    if args.tokens and fixed:
        raise ValueError("this benchmark has its own sizes; leave out --tokens")
    if args.proxy:
        require_extra()
        from kvconn.cli.bench import proxy

        return proxy.run(*how)
    if args.sglang:
        if not importlib.util.find_spec("sglang"):
            raise ValueError("--sglang needs SGLang 1.0 in this environment")
        from kvconn.cli.bench import sglang

        return sglang.run(*how, progress)
    from kvconn.cli.bench import compression, engines, sweep

    device = pick_device(args.device)
    if args.engines:
        if device != "cuda" or not importlib.util.find_spec("vllm"):
            raise ValueError("--engines needs vLLM, and a GPU with 80 GB")
        return engines.run(args.engines, *how, progress)
    if args.compression is not None:
        return compression.run(args.compression, device, args.tokens, *how, progress)
    return sweep.run(args.shape, args.backend, device, args.tokens, *how, progress, args.plot)


def _progress(as_json: bool, text: str) -> None:
    if not as_json or sys.stderr.isatty():
        print(text, file=sys.stderr, flush=True)
