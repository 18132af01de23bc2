"""`kvconn serve`: start prefillers, decoders and the proxy on one host.

This module declares the command's flags, and checks all that can be checked before anything starts.

    command_line.py   sorting flags and files into the command's own flags and each role's
    flags.py          vLLM's ways to spell a flag, and the right name for a mistyped one
    config_file.py    reading a --config file
    refusals.py       the flags that the engines must not get
    plan.py           which commands to run, on which GPUs and ports
    supervisor.py     starting those commands, watching them and stopping them
    children.py       one of those commands: its process, its workers and its restarts
    logs.py           reading a child's progress, or its error, from its log
    traces.py         merging the engines' profiles into one trace
"""

import argparse
import importlib.util
import os
import shlex
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

from kvconn.cli.arguments import count, read_port, typed
from kvconn.cli.proxy import add_shared_arguments, require_extra, shared_flags
from kvconn.cli.serve import plan
from kvconn.cli.serve.command_line import CommandLine
from kvconn.cli.serve.supervisor import Supervision, supervise
from kvconn.config.options import Options, read_host
from kvconn.config.secret import load_admin_key
from kvconn.proxy import ProxySettings

MAX_COUNT = 64


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s MODEL [flags] [vLLM's flags]"
    parser.epilog = "MODEL is a hub name or a folder. Any other flag goes to every `vllm serve`."
    parser.allow_abbrev = False  # One of vLLM's flags must not be taken for the start of one here.
    parser.add_argument(
        "--config",
        action="append",
        default=[],
        metavar="FILE",
        help="vLLM's YAML file of flags, which may also name the model",
    )
    for role, name in plan.ENGINE_NAMES.items():
        parser.add_argument(
            f"--{name}s", type=count(MAX_COUNT), default=1, metavar="N", help="default: 1"
        )
        parser.add_argument(
            f"--{role}-tp",
            type=count(MAX_COUNT),
            metavar="N",
            help=f"each {name}'s tensor parallelism",
        )
        parser.add_argument(
            f"--{role}-flags",
            type=typed(shlex.split),
            default=[],
            metavar="TEXT",
            help=f"vLLM's flags for {name}s alone, as in --{role}-flags='--max-num-seqs 8'",
        )
    parser.add_argument(
        "--store",
        action="append",
        default=[],
        metavar="URL",
        help="share prefixes through it, such as file:///dev/shm/kv; repeat it for farther tiers",
    )
    parser.add_argument(
        "--option",
        action="append",
        default=[],
        type=typed(_read_option),
        metavar="KEY=VALUE",
        help="one of kvconn's options, such as store_size=8GiB; repeatable",
    )
    parser.add_argument(
        "--host", type=typed(read_host), default="127.0.0.1", help="default: %(default)s"
    )
    parser.add_argument(
        "--port", type=typed(read_port), default=8000, help="default: %(default)s; 0 is any"
    )
    add_shared_arguments(parser)
    parser.add_argument(
        "--restart", action="store_true", help="start an engine or the proxy again if it dies"
    )
    parser.add_argument(
        "--logs", type=typed(_read_folder), metavar="DIR", help="default: a new temporary folder"
    )
    parser.add_argument(
        "--profile", type=typed(_read_folder), metavar="DIR", help="end with one merged trace there"
    )
    parser.add_argument(
        "--dry-run", action="store_true", help="print the commands, and start nothing"
    )


def run(args: argparse.Namespace, unknown_words: Sequence[str], argv: Sequence[str]) -> int:
    """Run the command. `unknown_words` are the words of `argv` that the parser did not know.

    The model is among them. argparse cannot tell it from the value of a flag that it does not know.
    """
    # The flags are parsed again, because those in a --config file must come before them.
    parser = argparse.ArgumentParser(exit_on_error=False)
    add_arguments(parser)
    words = argv[argv.index(args.command) + 1 :]
    command_line = CommandLine(parser, words, unknown_words, files=args.config)
    args = command_line.args
    groups = [command_line.engine_group(role) for role in plan.ENGINE_NAMES]
    if not command_line.names.complete and any(group.flags for group in groups):
        print("vLLM's flags are not checked, as no supported vLLM is installed.", file=sys.stderr)

    raw_options: dict[str, str | list[str]] = dict(args.option)
    if urls := command_line.store_urls():
        raw_options["store"] = urls[0] if len(urls) == 1 else urls
    options = Options.parse(raw_options)
    if options.proxy:
        raise ValueError("it starts a proxy of its own; remove the options proxy and url")

    trace_folder = None
    if args.profile:
        trace_folder = args.profile / time.strftime("%Y%m%d-%H%M%S")
    shutdown_timeout = args.shutdown_timeout
    if shutdown_timeout is None:
        shutdown_timeout = ProxySettings().shutdown_timeout
    deployment = plan.Deployment(
        groups=groups,
        raw_options=raw_options,
        host=args.host,
        port=args.port,
        secret_file=options.secret_file,
        trace_folder=trace_folder,
        proxy_flags=shared_flags(args),
        tls=args.ssl_certfile is not None,
        shutdown_delay=args.shutdown_delay,
        shutdown_timeout=shutdown_timeout,
    )
    engines = plan.plan_engines(deployment, plan.visible_gpus())
    proxy = plan.plan_proxy(deployment, engines)
    if args.dry_run:
        print(plan.script(engines, proxy))
        return 0

    _check_requirements(options)
    admin_key = load_admin_key(args.admin_key_file)
    log_folder = args.logs or Path(tempfile.mkdtemp(prefix="kvconn-"))
    _make_writable_folder(log_folder)
    if trace_folder:
        _make_writable_folder(trace_folder)
    supervision = Supervision(
        log_folder=log_folder, trace_folder=trace_folder, restart=args.restart, admin_key=admin_key
    )
    supervise(engines, proxy, supervision)
    return 0


def _check_requirements(options: Options) -> None:
    """Raise now what a child would raise only after it has spent minutes on starting."""
    from kvconn.engines.vllm.compat import FIX
    from kvconn.store.backends import check_store

    require_extra()
    if not importlib.util.find_spec("vllm"):
        raise ImportError(f"vLLM is not installed. {FIX}")
    plugins = os.environ.get("VLLM_PLUGINS")
    if plugins is not None and "kvconn" not in plugins.split(","):
        raise ValueError("VLLM_PLUGINS keeps vLLM from loading kvconn; add kvconn to that list")
    _ = options.secret  # Reading the secret checks it, and creates the default one.
    check_store(options)


def _make_writable_folder(folder: Path) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise ValueError(f"cannot write to {folder}: {error.strerror}") from None


def _read_option(text: str) -> tuple[str, str]:
    key, equals, value = text.partition("=")
    if not equals:
        raise ValueError("use KEY=VALUE, such as backend=tcp")
    return key.strip(), value


def _read_folder(text: str) -> Path:
    return Path(text).expanduser().absolute()
