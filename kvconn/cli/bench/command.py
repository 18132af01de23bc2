"""The flags of `kvconn bench`, and the choice of benchmark that they make.

Every `kvconn` command imports this module to build its parser. The benchmarks need torch or an
optional extra, so each is imported only once it has been chosen.
"""

import argparse
import importlib.util
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from kvconn.cli.arguments import add_device, count, pick_device
from kvconn.cli.bench.client import settings as client_settings
from kvconn.cli.bench.report import Output, check_plot
from kvconn.cli.bench.shapes import SHAPES
from kvconn.cli.proxy import require_extra
from kvconn.config.options import STORE, TRANSPORTS


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--shape", action="append", type=str.lower, choices=SHAPES, help="repeatable; default: all"
    )
    parser.add_argument(
        "--backend",
        action="append",
        type=str.lower,
        choices=(*TRANSPORTS, STORE),
        help="repeatable; default: shm on every shape, and the others but nixl on the first",
    )
    parser.add_argument(
        "--encrypt",
        action="store_true",
        help="also time tcp with encryption, on loopback and at 25 Gbit/s",
    )
    parser.add_argument(
        "--store",
        action="append",
        metavar="URL",
        help="repeatable; time this store against plain reads of it, and leave its entries alone",
    )
    parser.add_argument("--tokens", type=count(), help="default: 4096 on a GPU, 512 on a CPU")
    parser.add_argument("--repeat", type=count(), default=15, help="runs for each median")
    parser.add_argument("--json", action="store_true", help="print only a list of rows")
    add_device(parser)

    parser.add_argument(
        "--plot",
        type=Path,
        metavar="FILE",
        help="draw bandwidth against size, up to --tokens; or with --client, what a client sees",
    )

    benchmark = parser.add_mutually_exclusive_group()
    benchmark.add_argument(
        "--client", action="store_true", help="time a client's tokens, against one plain engine"
    )
    benchmark.add_argument(
        "--engines",
        type=str.lower,
        choices=("handoff", "store", "conversations", "decode"),
        help="time this in vLLM; decode is a full batch whose generated tokens are saved",
    )
    benchmark.add_argument(
        "--compression", metavar="FILE", help="time it, on KV from examples/capture_kv.py"
    )
    benchmark.add_argument(
        "--fleet", action="store_true", help="measure what many peers cost, and a shared slow link"
    )
    benchmark.add_argument("--proxy", action="store_true", help="time `kvconn proxy`")
    benchmark.add_argument(
        "--overload", action="store_true", help="measure goodput at ten times vLLM's capacity"
    )
    benchmark.add_argument(
        "--sglang",
        nargs="?",
        const="store",
        type=str.lower,
        choices=("store", "handoff"),
        help="time this against SGLang's own backends; default: store",
    )
    client_settings.add_arguments(parser)


def run(args: argparse.Namespace) -> int:
    """Run the chosen benchmark, and return the exit status."""
    _refuse_unused_flags(args)
    output = Output(as_json=args.json)
    with _exit_on_sigterm():
        if args.client:
            return _run_client(args, output)
        if args.proxy:
            return _run_proxy(args, output)
        if args.sglang:
            return _run_sglang(args, output)
        device = pick_device(args.device)
        if args.engines:
            return _run_in_vllm(args, device, output)
        if args.overload:
            return _run_overload(args, device, output)
        if args.fleet:
            return _run_fleet(device, output)
        if args.compression is not None:
            return _run_compression(args, device, output)
        return _run_sweep(args, device, output)


def _refuse_unused_flags(args: argparse.Namespace) -> None:
    in_vllm = args.client or args.engines or args.overload
    has_own_sizes = in_vllm or args.fleet or args.proxy or args.sglang == "store"
    has_own_shapes = has_own_sizes or args.sglang or args.compression is not None
    if args.sglang == "handoff":
        if args.backend:
            raise ValueError("this benchmark has its own backends; leave out --backend")
    elif has_own_shapes and (args.shape or args.backend):
        raise ValueError("this benchmark has its own shapes; leave out --shape and --backend")
    if args.encrypt and (has_own_shapes or args.plot):
        raise ValueError("only the default benchmark times encryption; leave out --encrypt")
    if args.store and (has_own_shapes or args.plot):
        raise ValueError("only the default benchmark times a given store; leave out --store")
    if has_own_sizes and args.tokens:
        raise ValueError("this benchmark has its own sizes; leave out --tokens")
    if has_own_shapes and args.plot and not args.client:
        raise ValueError("this benchmark draws no chart; leave out --plot")
    client_flags = client_settings.given_flags(args)
    if client_flags and not args.client:
        raise ValueError(f"{client_flags[0]} needs --client")
    if args.load and len(client_flags) > 1:
        raise ValueError(f"--load measures nothing; leave out {client_flags[0]}")


@contextmanager
def _exit_on_sigterm() -> Iterator[None]:
    """Make SIGTERM unwind the stack, so that servers stop and folders in /dev/shm are deleted."""
    previous = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, previous)


def _run_client(args: argparse.Namespace, output: Output) -> int:
    """Return 1 if anything failed or did not load. A missed target is only reported."""
    from kvconn.cli.bench.client import chart, results, targets

    if args.plot:
        check_plot(args.plot)
    if args.load:
        rows = [row for file in args.load for row in results.load(file)]
    else:
        settings = client_settings.from_arguments(args)
        device = pick_device(args.device)
        _require_vllm_on_gpu("--client", device)
        require_extra()
        from kvconn.cli.bench.client.run import measure

        rows = measure(settings, device, output, args.save)
    rows += targets.judge(rows)
    output.results(rows, results.tables(rows))
    if args.plot:
        chart.draw(rows, args.plot)
    return 0 if results.are_sound(rows) else 1


def _require_vllm_on_gpu(flag: str, device: str) -> None:
    if device != "cuda" or not importlib.util.find_spec("vllm"):
        raise ValueError(f"{flag} needs vLLM, and a GPU with 80 GB")


def _run_proxy(args: argparse.Namespace, output: Output) -> int:
    require_extra()
    from kvconn.cli.bench import proxy

    return proxy.run(args.repeat, output)


def _run_overload(args: argparse.Namespace, device: str, output: Output) -> int:
    if not importlib.util.find_spec("vllm"):
        raise ValueError("--overload needs vLLM")
    require_extra()
    from kvconn.cli.bench import overload

    return overload.run(device, args.repeat, output)


def _run_sglang(args: argparse.Namespace, output: Output) -> int:
    if not importlib.util.find_spec("sglang"):
        raise ValueError("--sglang needs SGLang 1.0 in this environment")
    if args.sglang == "handoff":
        from kvconn.cli.bench import sglang_handoff

        device = pick_device(args.device)
        return sglang_handoff.run(args.shape, device, args.tokens, args.repeat, output)
    from kvconn.cli.bench import sglang

    return sglang.run(args.repeat, output)


def _run_in_vllm(args: argparse.Namespace, device: str, output: Output) -> int:
    _require_vllm_on_gpu("--engines", device)
    from kvconn.cli.bench import vllm_conversations, vllm_decode, vllm_handoff, vllm_store

    if args.engines == "conversations":
        return vllm_conversations.run(output)
    if args.engines == "decode":
        return vllm_decode.run(output)
    if args.engines == "handoff":
        return vllm_handoff.run(args.repeat, output)
    return vllm_store.run(args.repeat, output)


def _run_fleet(device: str, output: Output) -> int:
    from kvconn.cli.bench import fleet

    return fleet.run(fleet.Scale(), device, output)


def _run_compression(args: argparse.Namespace, device: str, output: Output) -> int:
    from kvconn.cli.bench import compression

    return compression.run(args.compression, device, args.tokens, args.repeat, output)


def _run_sweep(args: argparse.Namespace, device: str, output: Output) -> int:
    from kvconn.cli.bench.sweep import Sweep

    sweep = Sweep(
        shapes=args.shape,
        backends=args.backend,
        device=device,
        tokens=args.tokens,
        repeat=args.repeat,
        plot=args.plot,
        encrypt=args.encrypt,
        stores=args.store or (),
    )
    return sweep.run(output)
