"""What a run of `kvconn bench --client` measures, and the flags that choose it.

Every `kvconn` command imports this module to build its parser, so it must not import torch.
"""

import argparse
import importlib.util
import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from kvconn.cli.arguments import count, typed
from kvconn.cli.bench.shapes import DEEPSEEK_V2_LITE, LLAMA_8B
from kvconn.config.options import Options

MODELS: dict[str, Mapping[str, Any]] = {"llama": LLAMA_8B, "deepseek": DEEPSEEK_V2_LITE}

TOKENS = "tokens"
NIXL = "nixl"
ROUTER = "router"
SECOND_TURN = "second-turn"
THROUGHPUT = "throughput"
SHARING = "sharing"
STEADY = "steady"
PARTS = (TOKENS, NIXL, ROUTER, SECOND_TURN, THROUGHPUT, SHARING, STEADY)
# These parts need a module that kvconn does not install.
PART_MODULES = {NIXL: "nixl", ROUTER: "vllm_router"}

SIZES = (256, 4096, 32768)
MIN_SIZE = 64
MAX_SIZE = 32768
MIN_GBIT = 0.01
MAX_GBIT = 400
DEFAULT_RATE = 15
MAX_RATE = 1000
OWN_OPTIONS = ("backend", "ports", "host")  # The benchmark sets these itself.


class Link(NamedTuple):
    """How the KV travels. A link with no rate is as fast as the host."""

    transport: str
    gbit: float = math.inf

    @property
    def is_shaped(self) -> bool:
        return self.gbit < math.inf

    @property
    def name(self) -> str:
        return f"{self.transport} {self.gbit:g} Gbit/s" if self.is_shaped else self.transport


SHM = Link("shm")
LINKS = (SHM, Link("tcp", 100), Link("tcp", 25), Link("tcp", 10))


class Settings(NamedTuple):
    model: str = "llama"
    parts: Sequence[str] = PARTS
    links: Sequence[Link] = LINKS
    sizes: Sequence[int] = SIZES
    repeat: int = 15
    rate: int = DEFAULT_RATE
    options: Mapping[str, str] = {}
    other_kvconn: Path | None = None
    logs: Path | None = None


def add_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("with --client")
    group.add_argument("--model", type=str.lower, choices=MODELS, help="default: llama")
    group.add_argument(
        "--part",
        action="append",
        type=str.lower,
        choices=PARTS,
        help="repeatable; default: all that can run here",
    )
    group.add_argument(
        "--link",
        action="append",
        type=typed(_read_link),
        help="shm, tcp, or tcp's rate in Gbit/s; repeatable; default: shm, 100, 25 and 10",
    )
    group.add_argument(
        "--size",
        action="append",
        type=typed(_read_size),
        help="a prompt's tokens; repeatable; default: 256, 4096 and 32768",
    )
    group.add_argument(
        "--rate", type=count(MAX_RATE), help=f"steady arrivals a second; default: {DEFAULT_RATE}"
    )
    group.add_argument(
        "--option",
        action="append",
        type=typed(_read_option),
        metavar="KEY=VALUE",
        help="an option of kvconn's engines; repeatable",
    )
    group.add_argument(
        "--other-kvconn",
        type=typed(_read_installation),
        metavar="FOLDER",
        help="also time the kvconn that `pip install --target FOLDER` put there",
    )
    group.add_argument("--logs", type=Path, metavar="FOLDER", help="keep the servers' logs there")
    group.add_argument("--save", type=Path, metavar="FILE", help="write the rows as they come")
    group.add_argument(
        "--load",
        action="append",
        type=Path,
        metavar="FILE",
        help="report saved rows, and measure nothing; repeatable",
    )


def given_flags(args: argparse.Namespace) -> list[str]:
    """Return those of this benchmark's own flags that the user gave."""
    names = ("model", "part", "link", "size", "rate", "option", "other_kvconn", "logs", "save")
    return ["--" + name.replace("_", "-") for name in (*names, "load") if getattr(args, name)]


def from_arguments(args: argparse.Namespace) -> Settings:
    for part in args.part or ():
        if not _can_run(part):
            raise ValueError(f"--part {part} needs the Python package {PART_MODULES[part]}")
    options = dict(args.option or ())
    Options.parse(options)  # This refuses a bad option before minutes are spent on engines.
    return Settings(
        model=args.model or "llama",
        parts=args.part or [part for part in PARTS if _can_run(part)],
        links=list(dict.fromkeys(args.link or LINKS)),
        sizes=sorted(set(args.size or SIZES)),
        repeat=args.repeat,
        rate=args.rate or DEFAULT_RATE,
        options=options,
        other_kvconn=args.other_kvconn,
        logs=args.logs and args.logs.resolve(),
    )


def _can_run(part: str) -> bool:
    return part not in PART_MODULES or bool(importlib.util.find_spec(PART_MODULES[part]))


def _read_link(text: str) -> Link:
    if text.lower() in ("shm", "tcp"):
        return Link(text.lower())
    if text.replace(".", "", 1).isdecimal() and MIN_GBIT <= float(text) <= MAX_GBIT:
        return Link("tcp", float(text))
    raise ValueError(f"use shm, tcp, or a rate from {MIN_GBIT} to {MAX_GBIT} Gbit/s, such as 25")


def _read_size(text: str) -> int:
    if not (text.isdecimal() and MIN_SIZE <= int(text) <= MAX_SIZE):
        raise ValueError(f"use a whole number from {MIN_SIZE} to {MAX_SIZE}")
    return int(text)


def _read_option(text: str) -> tuple[str, str]:
    key, _, value = text.partition("=")
    if not (key and value):
        raise ValueError("use KEY=VALUE, such as compress=false")
    if key in OWN_OPTIONS:
        raise ValueError(f"the benchmark sets {key} itself; choose the transport with --link")
    return key, value


def _read_installation(text: str) -> Path:
    folder = Path(text).resolve()
    if not (folder / "kvconn" / "__init__.py").is_file():
        raise ValueError(f"{text!r} does not hold the package kvconn")
    return folder
