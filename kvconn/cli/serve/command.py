"""The command line of `kvconn serve`."""

import argparse
import importlib.util
import shlex
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

from kvconn.cli import arguments
from kvconn.cli.arguments import read_port, typed
from kvconn.cli.proxy import require_extra
from kvconn.cli.serve import plan
from kvconn.cli.serve.running import run_fleet
from kvconn.config.options import Options, read_host
from kvconn.config.secret import load_secret
from kvconn.engines.vllm.compat import FIX
from kvconn.store.backends import check_store

MAX_COUNT = 64


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add, count = parser.add_argument, arguments.count(MAX_COUNT)
    parser.usage = "%(prog)s MODEL [flags] [vLLM's flags]"
    parser.epilog = "Any other flag goes to every `vllm serve`."
    add("model", help="a hub name or a folder")
    for role, name in plan.NAMES.items():
        add(f"--{name}s", type=count, default=1, metavar="N", help="default: 1")
        add(f"--{role}-tp", type=count, metavar="N", help=f"each {name}'s tensor parallelism")
        add(
            f"--{role}-flags",
            type=typed(shlex.split),
            default=[],
            metavar="TEXT",
            help=f"vLLM's flags for {name}s alone, as in --{role}-flags='--max-num-seqs 8'",
        )
    add("--store", metavar="URL", help="share prefixes through it, such as file:///dev/shm/kv")
    add(
        "--option",
        action="append",
        default=[],
        type=typed(_option),
        metavar="KEY=VALUE",
        help="one of kvconn's options, such as store_size=8GiB; repeatable",
    )
    add("--host", type=typed(read_host), default="127.0.0.1", help="default: %(default)s")
    add("--port", type=typed(read_port), default=8000, help="default: %(default)s; 0 is any")
    add("--logs", type=typed(_folder), metavar="DIR", help="default: a new temporary folder")
    add("--profile", type=typed(_folder), metavar="DIR", help="end with one merged trace there")
    add("--dry-run", action="store_true", help="print the commands, and start nothing")


def run(args: argparse.Namespace, flags: Sequence[str], argv: Sequence[str]) -> int:
    if flags and argv.index(flags[0]) < argv.index(args.model):  # it may be that flag's value
        raise ValueError("name the model first: kvconn serve MODEL [flags]")
    settings = dict(args.option) | ({"store": args.store} if args.store else {})
    options = Options.parse(settings)
    if options.proxy:
        raise ValueError("it starts a proxy of its own; remove the options proxy and url")
    traces = args.profile and args.profile / time.strftime("%Y%m%d-%H%M%S")
    engines = plan.engines(args, flags, settings, plan.visible_gpus(), traces)
    proxy = plan.proxy(args, engines, options)
    if args.dry_run:
        print(plan.script(engines, proxy))
        return 0
    require_extra()
    if not importlib.util.find_spec("vllm"):
        raise ImportError(f"vLLM is not installed. {FIX}")
    load_secret(options.secret_file)
    check_store(options)
    logs = args.logs or Path(tempfile.mkdtemp(prefix="kvconn-"))
    for folder in filter(None, (logs, traces)):
        try:
            folder.mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=folder).close()
        except OSError as error:
            raise ValueError(f"cannot write to {folder}: {error.strerror}") from None
    return run_fleet(engines, proxy, logs, traces)


def _option(text: str) -> tuple[str, str]:
    key, equals, value = text.partition("=")
    if not equals:
        raise ValueError("use KEY=VALUE, such as backend=tcp")
    return key.strip(), value


def _folder(text: str) -> Path:
    return Path(text).expanduser().absolute()
