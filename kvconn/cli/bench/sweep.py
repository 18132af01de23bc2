"""Whole hand-offs, their parts, the limit and NIXL, all in one run."""

import importlib.util
import json
import sys
from collections.abc import Callable, Iterator, Sequence
from itertools import product
from pathlib import Path

from kvconn.cli.bench import plot
from kvconn.cli.bench.nixl import NixlSide
from kvconn.cli.bench.report import Row, table
from kvconn.cli.bench.shapes import SHAPES
from kvconn.cli.bench.sides import Decoder, Prefiller
from kvconn.cli.bench.trial import Trial
from kvconn.cli.child import Child, ChildError
from kvconn.config.options import STORE

MAX_NIXL_TCP_RUNS = 3
PLOTTED = "llama-8b", "llama-8b-block-outer"


def run(
    names: Sequence[str] | None,
    backends: Sequence[str] | None,
    device: str,
    tokens: int | None,
    repeat: int,
    as_json: bool,
    progress: Callable[[str], None],
    picture: Path | None,
) -> int:
    """With no `backends`, the slow ones run on the first shape alone, and not for a picture."""
    gpu = device == "cuda"
    if not gpu and "nccl" in (backends or ()):
        raise ValueError("the nccl back end needs a GPU")
    names = list(dict.fromkeys(names or (PLOTTED if picture else SHAPES)))
    sizes = [tokens or (4096 if gpu else 512)]
    if picture:
        plot.check(picture)
        most = tokens or (16384 if gpu else 1024)
        sizes = [most >> shift for shift in range(20, 0, -2) if most >> shift >= 64] + [most]
    rows: list[Row] = []
    with Child(Prefiller, device) as prefiller, Child(Decoder, device) as decoder:
        for number, (name, size) in enumerate(cases := list(product(names, sizes)), 1):
            trial = Trial(prefiller, decoder, name, size, repeat)
            usual = ["shm", STORE, "tcp", "nccl"][: 1 if number > 1 or picture else 3 + gpu]
            for backend in dict.fromkeys(backends or usual):
                progress(f"[{number}/{len(cases)}] {name}: {backend}")
                if backend == STORE:
                    rows += trial.store(device)
                elif backend == "shm":
                    rows += [trial.shm(gpu), *(trial.parts() if gpu and not picture else ())]
                else:
                    rows.append(getattr(trial, backend)())
        hardware = decoder.call("hardware")
    exact = all(row.exact for row in rows)
    if importlib.util.find_spec("nixl"):
        for backend in "shm", "tcp":
            ours = {(r.shape, r.tokens): r for r in rows[::-1] if r.backend.startswith(backend)}
            like = list(ours.values())[::-1]
            rows += _nixl(like, backend == "tcp", device, repeat, progress) if like else ()
    else:
        progress("NIXL is not installed, so there is no peer to compare with.")
    rows.sort(key=lambda row: (names.index(row.shape), row.tokens))
    print(json.dumps([row._asdict() for row in rows]) if as_json else table(rows, hardware))
    if picture:
        plot.draw(rows, hardware, picture)
    return 0 if exact else 1


def _nixl(
    like: Sequence[Row],
    tcp: bool,
    device: str,
    repeat: int,
    progress: Callable[[str], None],
) -> Iterator[Row]:
    """NIXL's figure for each of our rows, against the same limit."""
    backend, repeat = ("nixl-tcp", min(repeat, MAX_NIXL_TCP_RUNS)) if tcp else ("nixl", repeat)
    try:
        with Child(NixlSide, device, tcp) as server, Child(NixlSide, device, tcp) as reader:
            for number, ours in enumerate(like, 1):
                progress(f"[{number}/{len(like)}] {ours.shape}: {backend}")
                shape = SHAPES[ours.shape]
                tokens = ours.tokens * shape.shrink
                peer = server.call("serve", shape, tokens, timeout=120)
                seconds, exact = reader.call("read", shape, tokens, peer, repeat, timeout=600)
                speed = round(seconds * 1e3, 4), round(ours.bytes / seconds / 1e9, 3)
                yield Row(ours.shape, backend, "read", *ours[3:5], *speed, ours.limit_gbps, exact)
    except ChildError as error:
        print(f"NIXL failed, and its remaining rows are left out: {error}", file=sys.stderr)
