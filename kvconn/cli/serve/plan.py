"""Which commands to run, on which GPUs and ports."""

import argparse
import json
import os
import shlex
import sys
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import torch

from kvconn.cli.vllm_process import COMMAND, ON_LOOPBACK, free_port
from kvconn.config.options import Options
from kvconn.net.registration import DECODE, PREFILL

NAMES = {PREFILL: "prefiller", DECODE: "decoder"}
KV_ROLES = {PREFILL: "kv_producer", DECODE: "kv_consumer"}
PROXY = (sys.executable, "-P", "-m", "kvconn")
GPU_SHARE, CPU_SHARE = 0.9, 0.5  # of the memory that engines share, for all of them
SHARE, FIXED = "--gpu-memory-utilization", "--kv-cache-memory-bytes"
SHUTDOWN = "--shutdown-timeout=5"  # with none, vLLM kills its workers and leaves files in /dev/shm
SHORT = {
    "-tp": "--tensor-parallel-size",
    "-pp": "--pipeline-parallel-size",
    "-dp": "--data-parallel-size",
}
ALIASES = SHORT | {"--device-memory-utilization": SHARE}
READ = *SHORT.values(), *ALIASES, SHARE, FIXED
OURS = {
    "--kv-transfer-config": "give kvconn's options with --option KEY=VALUE",
    "--config": "the GPUs are assigned by the flags, so give its settings as flags",
    "--host": "the engines listen on loopback",
    "--port": "the engines' ports are picked for them",
    "--uds": "the engines' ports are picked for them",
    "--headless": "the proxy needs each engine's HTTP server",
    "--ssl-certfile": "the proxy does not serve TLS, so put a server that does in front",
}


@dataclass(frozen=True)
class Program:
    name: str
    role: str
    url: str
    command: Sequence[str]
    env: Mapping[str, str] = field(default_factory=dict)
    gpus: Sequence[str] = ()
    after: Sequence[str] = ()  # engines that must be up first


def visible_gpus() -> list[str]:
    count, named = torch.cuda.device_count(), os.environ.get("CUDA_VISIBLE_DEVICES")
    return [gpu.strip() for gpu in named.split(",")][:count] if named else [*map(str, range(count))]


def engines(
    args: argparse.Namespace,
    flags: Sequence[str],
    settings: Mapping[str, str],
    gpus: Sequence[str],
    traces: Path | None,
) -> list[Program]:
    wanted, taken = [], 0
    for role, name in NAMES.items():
        own = [*flags, *getattr(args, f"{role}_flags")]
        if tp := getattr(args, f"{role}_tp"):
            own.append(f"--tensor-parallel-size={tp}")
        ranks = _ranks(_values(own, bool(traces)))
        if ranks > len(gpus) > 0:
            raise ValueError(f"a {name} of {ranks} ranks needs as many GPUs; {len(gpus)} found")
        for number in range(getattr(args, f"{name}s")):
            its = [gpus[(taken + rank) % len(gpus)] for rank in range(ranks)] if gpus else []
            wanted.append((f"{name}-{number}", role, own, its))
            taken += ranks
    users, ports = Counter(gpu for *_, its in wanted for gpu in its), {args.port}
    programs: list[Program] = []
    for name, role, own, its in wanted:
        given, sharers = _values(own), max((users[gpu] for gpu in its), default=taken)
        if sharers > 1 and SHARE not in _values(getattr(args, f"{role}_flags")):
            share = _number(given, SHARE, GPU_SHARE if gpus else CPU_SHARE) / sharers
            own = [*own, f"{SHARE}={max(int(share * 1000), 1) / 1000}"]
        while (port := free_port()) in ports:
            pass
        ports.add(port)
        command = [*COMMAND, "serve", args.model, SHUTDOWN, *own]
        command += ["--host=127.0.0.1", f"--port={port}"]
        command += _connector(role, settings) + (_profiler(traces / name) if traces else [])
        env = {key: value for key, value in ON_LOOPBACK.items() if key not in os.environ}
        env |= {"CUDA_VISIBLE_DEVICES": ",".join(its)} if its else {}
        # An engine that measures its memory would take a starting neighbour's for its own.
        after = [other.name for other in programs if set(other.gpus) & set(its)]
        after = [] if FIXED in given else after
        programs.append(Program(name, role, f"http://127.0.0.1:{port}", command, env, its, after))
    return programs


def proxy(args: argparse.Namespace, behind: Sequence[Program], options: Options) -> Program:
    port = args.port or free_port()
    command = [*PROXY, "proxy", f"--host={args.host}", f"--port={port}"]
    command += [f"--{engine.role}={engine.url}" for engine in behind]
    command += [f"--secret-file={options.secret_file}"] if options.secret_file else []
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(args.host, args.host)
    return Program(
        "proxy", "proxy", f"http://{f'[{host}]' if ':' in host else host}:{port}", command
    )


def script(behind: Sequence[Program], front: Program) -> str:
    lines = []
    for program in *behind, front:
        for other in behind:
            if other.name in program.after:
                lines.append(f"until curl -sf {other.url}/health; do sleep 1; done")
        env = [f"{key}={shlex.quote(value)}" for key, value in program.env.items()]
        command = ["kvconn" if program is front else "vllm", *program.command[len(COMMAND) :]]
        lines += [f"# {program.name}", " ".join([*env, shlex.join(command)])]
        lines[-1] += "" if program is front else " &"
    return "\n".join(lines)


def _values(flags: Sequence[str], profiles: bool = False) -> dict[str, str]:
    """vLLM's flags under their long names. As there, the last one counts."""
    values = {}
    for flag, following in zip(flags, [*flags[1:], ""], strict=False):
        if flag.startswith("-"):
            name, equals, value = flag.partition("=")
            name = name.partition(".")[0].replace("_", "-")
            if name in OURS:
                raise ValueError(f"{name} cannot be passed on: {OURS[name]}")
            if profiles and name == "--profiler-config":
                raise ValueError("--profile sets --profiler-config; use one or the other")
            meant = [known for known in READ if known.startswith(name)]  # vLLM takes a prefix
            name = meant[0] if len(meant) == 1 else name
            values[ALIASES.get(name, name)] = value if equals else following
    return values


def _number(given: Mapping[str, str], flag: str, default: float) -> float:
    try:
        if 0 < (value := float(given.get(flag, default))) <= 4096:
            return value
    except ValueError:
        pass
    raise ValueError(f"{flag} takes a positive number, not {given[flag]!r}")


def _ranks(given: Mapping[str, str]) -> int:
    tp, pp, dp = (_number(given, flag, 1) for flag in SHORT.values())
    return max(int(tp * pp * dp), 1)


def _connector(role: str, settings: Mapping[str, str]) -> list[str]:
    config = {
        "kv_connector": "kvconn",
        "kv_role": KV_ROLES[role],
        "kv_load_failure_policy": "recompute",
        **({"kv_connector_extra_config": settings} if settings else {}),
    }
    return ["--kv-transfer-config", json.dumps(config, separators=(",", ":"))]


def _profiler(folder: Path) -> list[str]:
    config = {
        "profiler": "torch",
        "torch_profiler_dir": str(folder),
        "torch_profiler_with_stack": False,  # which would be most of a trace
        "torch_profiler_dump_cuda_time_total": False,
        "ignore_frontend": True,
    }
    return ["--profiler-config", json.dumps(config, separators=(",", ":"))]
