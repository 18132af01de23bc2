"""Which commands `kvconn serve` runs, on which GPUs and ports. Nothing here starts a process.

Each rank of each engine gets the next GPU, in a circle. Engines that end up on one GPU divide its
memory, and start one after another.
"""

import json
import os
import shlex
import sys
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from kvconn.cli.vllm_process import COMMAND, ON_LOOPBACK, free_port
from kvconn.config.urls import join_host_port
from kvconn.net.registration import DECODE, PREFILL

PROXY = "proxy"  # The proxy's name and role, beside the engines' roles PREFILL and DECODE.
ENGINE_NAMES = {PREFILL: "prefiller", DECODE: "decoder"}
KV_ROLES = {PREFILL: "kv_producer", DECODE: "kv_consumer"}

# How each program that a user would type is run with this interpreter.
EXECUTABLES = {"vllm": COMMAND, "kvconn": (sys.executable, "-P", "-m", "kvconn")}

# The fraction of a device's memory that all the engines on it use together.
GPU_MEMORY_FRACTION = 0.9
CPU_MEMORY_FRACTION = 0.5

# With no time to shut down, vLLM kills its workers, which leaves their files in /dev/shm.
SHUTDOWN = "--shutdown-timeout=5"

# The plan depends on these flags of vLLM.
MEMORY_FLAG = "--gpu-memory-utilization"
FIXED_CACHE_FLAG = "--kv-cache-memory-bytes"
PARALLEL_FLAGS = ("--tensor-parallel-size", "--pipeline-parallel-size", "--data-parallel-size")
FLAG_ALIASES = {
    "-tp": "--tensor-parallel-size",
    "-pp": "--pipeline-parallel-size",
    "-dp": "--data-parallel-size",
    "--device-memory-utilization": MEMORY_FLAG,
}
KNOWN_FLAGS = (*PARALLEL_FLAGS, *FLAG_ALIASES, MEMORY_FLAG, FIXED_CACHE_FLAG)
MAX_FLAG_VALUE = 4096

# The user cannot pass these flags on to vLLM, for these reasons.
REFUSED_FLAGS = {
    "--kv-transfer-config": "give kvconn's options with --option KEY=VALUE",
    "--config": "the GPUs are assigned by the flags, so give its settings as flags",
    "--host": "the engines listen on loopback",
    "--port": "the engines' ports are picked for them",
    "--uds": "the engines' ports are picked for them",
    "--headless": "the proxy needs each engine's HTTP server",
    "--ssl-certfile": "the proxy does not serve TLS, so put a server that does in front",
}

_LOOPBACK_OF_WILDCARD = {"0.0.0.0": "127.0.0.1", "::": "::1"}


class EngineGroup(NamedTuple):
    """What the user asked for in one role."""

    role: str
    engines: int
    tp: int | None
    flags: Sequence[str]  # vLLM's flags for this role alone.


class Deployment(NamedTuple):
    """All that the user asked for."""

    model: str
    groups: Sequence[EngineGroup]
    shared_flags: Sequence[str]  # vLLM's flags for every engine.
    raw_options: Mapping[str, str]  # kvconn's options as they were typed. The engines parse them.
    host: str  # Where the proxy listens.
    port: int
    secret_file: Path | None
    trace_folder: Path | None  # Set if the engines are to be profiled.
    proxy_flags: Sequence[str] = ()


@dataclass(frozen=True)
class Program:
    """One process to start, which is an engine or the proxy."""

    name: str
    role: str
    url: str
    executable: str  # A key of EXECUTABLES.
    arguments: Sequence[str]
    env: Mapping[str, str] = field(default_factory=dict)
    gpus: Sequence[str] = ()
    after: Sequence[str] = ()  # The names of the engines that must be ready before it starts.

    @property
    def command(self) -> list[str]:
        return [*EXECUTABLES[self.executable], *self.arguments]


class _Placement(NamedTuple):
    """An engine that has been given its GPUs, and nothing else yet."""

    name: str
    group: EngineGroup
    flags: Sequence[str]  # All of the user's flags that apply to it.
    ranks: int
    gpus: Sequence[str]  # Empty on a host without GPUs.


def visible_gpus() -> list[str]:
    """Return the GPUs that this process may use, named as CUDA_VISIBLE_DEVICES names them."""
    import torch

    count = torch.cuda.device_count()
    listed = os.environ.get("CUDA_VISIBLE_DEVICES")
    if not listed:
        return [str(index) for index in range(count)]
    names = [name.strip() for name in listed.split(",")]
    return names[:count]  # CUDA ignores the list from its first invalid name on.


def plan_engines(deployment: Deployment, gpus: Sequence[str]) -> list[Program]:
    """Return the engines' programs, prefillers first. Flags that cannot work raise ValueError."""
    placements = _place(deployment, gpus)
    used_ports = {deployment.port}
    programs: list[Program] = []
    for placement in placements:
        port = _unused_port(used_ports)
        used_ports.add(port)
        arguments = ["serve", deployment.model, SHUTDOWN, *placement.flags]
        arguments += _memory_flags(placement, placements)
        arguments += ["--host=127.0.0.1", f"--port={port}"]
        arguments += _connector_flags(placement.group.role, deployment.raw_options)
        if deployment.trace_folder:
            arguments += _profiler_flags(deployment.trace_folder / placement.name)
        program = Program(
            name=placement.name,
            role=placement.group.role,
            url=f"http://127.0.0.1:{port}",
            executable="vllm",
            arguments=arguments,
            env=_environment(placement),
            gpus=placement.gpus,
            after=_must_start_after(placement, programs),
        )
        programs.append(program)
    return programs


def plan_proxy(deployment: Deployment, engines: Sequence[Program]) -> Program:
    port = deployment.port or free_port()
    arguments = ["proxy", f"--host={deployment.host}", f"--port={port}"]
    arguments += [f"--{engine.role}={engine.url}" for engine in engines]
    arguments += deployment.proxy_flags
    if deployment.secret_file:
        arguments.append(f"--secret-file={deployment.secret_file}")
    reachable_host = _LOOPBACK_OF_WILDCARD.get(deployment.host, deployment.host)
    url = f"http://{join_host_port(reachable_host, port)}"
    return Program(name=PROXY, role=PROXY, url=url, executable="kvconn", arguments=arguments)


def script(engines: Sequence[Program], proxy: Program) -> str:
    """Return a shell script that starts the same programs, for --dry-run."""
    urls = {engine.name: engine.url for engine in engines}
    lines = []
    for engine in engines:
        for name in engine.after:
            lines.append(f"until curl -sf {urls[name]}/health; do sleep 1; done")
        lines.append(f"# {engine.name}")
        lines.append(f"{_shell_command(engine)} &")
    lines.append(f"# {proxy.name}")
    lines.append(_shell_command(proxy))
    return "\n".join(lines)


def _shell_command(program: Program) -> str:
    assignments = [f"{name}={shlex.quote(value)}" for name, value in program.env.items()]
    return " ".join([*assignments, program.executable, shlex.join(program.arguments)])


def _place(deployment: Deployment, gpus: Sequence[str]) -> list[_Placement]:
    """Deal the GPUs out to the engines' ranks, starting over when they run out."""
    placements = []
    next_rank = 0
    for group in deployment.groups:
        kind = ENGINE_NAMES[group.role]
        flags = [*deployment.shared_flags, *group.flags]
        if group.tp:
            flags.append(f"--tensor-parallel-size={group.tp}")
        values = _flag_values(flags)
        if deployment.trace_folder and "--profiler-config" in values:
            raise ValueError("--profile sets --profiler-config; use one or the other")
        ranks = _count_ranks(values)
        if gpus and ranks > len(gpus):
            raise ValueError(f"a {kind} of {ranks} ranks needs as many GPUs; {len(gpus)} found")

        for number in range(group.engines):
            assigned = []
            if gpus:
                assigned = [gpus[(next_rank + rank) % len(gpus)] for rank in range(ranks)]
            next_rank += ranks
            placement = _Placement(
                name=f"{kind}-{number}", group=group, flags=flags, ranks=ranks, gpus=assigned
            )
            placements.append(placement)
    return placements


def _memory_flags(placement: _Placement, placements: Sequence[_Placement]) -> list[str]:
    """Return the flag that limits an engine to its part of the memory that it shares, if any."""
    if placement.gpus:
        ranks_on = Counter(gpu for other in placements for gpu in other.gpus)
        sharers = max(ranks_on[gpu] for gpu in placement.gpus)
        default = GPU_MEMORY_FRACTION
    else:
        sharers = sum(other.ranks for other in placements)
        default = CPU_MEMORY_FRACTION  # On a CPU, vLLM applies the same flag to host memory.
    # A fraction in the flags of one role is meant for each of its engines, and is not divided.
    if sharers == 1 or MEMORY_FLAG in _flag_values(placement.group.flags):
        return []
    total = _positive_number(_flag_values(placement.flags), MEMORY_FLAG, default)
    thousandths = max(int(total / sharers * 1000), 1)
    return [f"{MEMORY_FLAG}={thousandths / 1000}"]


def _must_start_after(placement: _Placement, earlier: Sequence[Program]) -> list[str]:
    """Return the names of the earlier engines that must be ready before this one starts.

    Unless its cache has a fixed size, vLLM measures how much GPU memory it uses while it starts.
    It would count what a neighbour allocates during that time as its own.
    """
    if FIXED_CACHE_FLAG in _flag_values(placement.flags):
        return []
    return [other.name for other in earlier if set(other.gpus) & set(placement.gpus)]


def _unused_port(used: set[int]) -> int:
    while True:
        port = free_port()
        if port not in used:
            return port


def _environment(placement: _Placement) -> dict[str, str]:
    env = {name: value for name, value in ON_LOOPBACK.items() if name not in os.environ}
    if placement.gpus:
        env["CUDA_VISIBLE_DEVICES"] = ",".join(placement.gpus)
    return env


def _connector_flags(role: str, raw_options: Mapping[str, str]) -> list[str]:
    config: dict[str, object] = {
        "kv_connector": "kvconn",
        "kv_role": KV_ROLES[role],
        "kv_load_failure_policy": "recompute",
    }
    if raw_options:
        config["kv_connector_extra_config"] = raw_options
    return ["--kv-transfer-config", json.dumps(config, separators=(",", ":"))]


def _profiler_flags(folder: Path) -> list[str]:
    config = {
        "profiler": "torch",
        "torch_profiler_dir": str(folder),
        "torch_profiler_with_stack": False,  # Python's stacks would be most of the trace.
        "torch_profiler_dump_cuda_time_total": False,
        "ignore_frontend": True,
    }
    return ["--profiler-config", json.dumps(config, separators=(",", ":"))]


def _flag_values(words: Sequence[str]) -> dict[str, str]:
    """Return the value of each flag in `words`, and raise ValueError for one of REFUSED_FLAGS.

    The flags are read as vLLM reads them: underscores count as dashes, `--flag.key` sets part of
    `--flag`, and the last value counts. A flag without a value gets the word that follows it.
    """
    values = {}
    for index, word in enumerate(words):
        if not word.startswith("-"):
            continue
        spelled, equals, value = word.partition("=")
        if not equals and index + 1 < len(words):
            value = words[index + 1]
        name = spelled.partition(".")[0].replace("_", "-")
        if name in REFUSED_FLAGS:
            raise ValueError(f"{name} cannot be passed on: {REFUSED_FLAGS[name]}")
        values[_long_name(name)] = value
    return values


def _long_name(flag: str) -> str:
    """Resolve an alias of one of KNOWN_FLAGS, or a prefix of one, since vLLM accepts both."""
    completions = [known for known in KNOWN_FLAGS if known.startswith(flag)]
    if len(completions) == 1:
        flag = completions[0]
    return FLAG_ALIASES.get(flag, flag)


def _positive_number(values: Mapping[str, str], flag: str, default: float) -> float:
    if flag not in values:
        return default
    try:
        number = float(values[flag])
    except ValueError:
        number = 0
    if not 0 < number <= MAX_FLAG_VALUE:
        raise ValueError(f"{flag} takes a positive number, not {values[flag]!r}")
    return number


def _count_ranks(values: Mapping[str, str]) -> int:
    ranks = 1.0
    for flag in PARALLEL_FLAGS:
        ranks *= _positive_number(values, flag, default=1)
    return max(int(ranks), 1)
