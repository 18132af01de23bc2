"""Which commands `kvconn serve` runs, on which GPUs and ports. Nothing here starts a process.

Each rank of each engine gets the next GPU, in a circle. Engines that end up on one GPU divide its
memory, and start one after another.
"""

import json
import math
import os
import shlex
import sys
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from kvconn.cli.serve.flags import Flag, last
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

# The plan depends on these flags of vLLM.
MEMORY_FLAG = "--gpu-memory-utilization"
FIXED_CACHE_FLAG = "--kv-cache-memory-bytes"
PROFILER_FLAG = "--profiler-config"
SHUTDOWN_FLAG = "--shutdown-timeout"
TP_FLAG = "--tensor-parallel-size"
PARALLEL_FLAGS = (
    TP_FLAG,
    "--pipeline-parallel-size",
    "--data-parallel-size",
    "--prefill-context-parallel-size",
)
# Every user of the host can read a command line. So a key from a file goes into these variables.
SECRET_VARIABLES = {"--api-key": "VLLM_API_KEY", "--hf-token": "HF_TOKEN"}
FLAGS_READ = (
    MEMORY_FLAG,
    FIXED_CACHE_FLAG,
    PROFILER_FLAG,
    SHUTDOWN_FLAG,
    *PARALLEL_FLAGS,
    *SECRET_VARIABLES,
)
MAX_FLAG_VALUE = 4096

_LOOPBACK_OF_WILDCARD = {"0.0.0.0": "127.0.0.1", "::": "::1"}


class EngineGroup(NamedTuple):
    """What the user asked for in one role."""

    role: str
    engines: int
    tp: int | None
    model: str
    flags: Sequence[Flag]  # The user's flags for vLLM. Of two with one name, the last counts.


class Deployment(NamedTuple):
    """All that the user asked for."""

    groups: Sequence[EngineGroup]
    raw_options: Mapping[str, object]  # kvconn's options as typed. The engines parse them.
    host: str  # Where the proxy listens.
    port: int
    secret_file: Path | None
    trace_folder: Path | None  # Set if the engines are to be profiled.
    proxy_flags: Sequence[str]
    tls: bool
    shutdown_delay: float
    shutdown_timeout: float


@dataclass(frozen=True)
class Program:
    """One process to start, which is an engine or the proxy."""

    name: str
    role: str
    url: str
    executable: str  # A key of EXECUTABLES.
    arguments: Sequence[str]
    drain_seconds: float  # How long it may go on serving after SIGTERM.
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
        group = placement.group
        shutdown_timeout = math.ceil(deployment.shutdown_timeout)  # vLLM takes whole seconds.
        arguments = ["serve", group.model, f"{SHUTDOWN_FLAG}={shutdown_timeout}"]
        arguments += _user_flags(group)
        arguments += _memory_flags(placement, placements)
        arguments += ["--host=127.0.0.1", f"--port={port}"]
        arguments += _connector_flags(group.role, deployment.raw_options)
        if deployment.trace_folder:
            arguments += _profiler_flags(deployment.trace_folder / placement.name)
        program = Program(
            name=placement.name,
            role=group.role,
            url=f"http://127.0.0.1:{port}",
            executable="vllm",
            arguments=arguments,
            drain_seconds=_drain_seconds(group.flags, shutdown_timeout),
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
    scheme = "https" if deployment.tls else "http"
    return Program(
        name=PROXY,
        role=PROXY,
        url=f"{scheme}://{join_host_port(reachable_host, port)}",
        executable="kvconn",
        arguments=arguments,
        drain_seconds=deployment.shutdown_delay + deployment.shutdown_timeout,
    )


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
    assignments = []
    for name, value in program.env.items():
        if name in SECRET_VARIABLES.values():  # The shell refuses to run it without the variable.
            assignments.append(f'{name}="${{{name}:?}}"')
        else:
            assignments.append(f"{name}={shlex.quote(value)}")
    return " ".join([*assignments, program.executable, shlex.join(program.arguments)])


def _place(deployment: Deployment, gpus: Sequence[str]) -> list[_Placement]:
    """Deal the GPUs out to the engines' ranks, starting over when they run out."""
    placements = []
    next_rank = 0
    for group in deployment.groups:
        kind = ENGINE_NAMES[group.role]
        if deployment.trace_folder and last(group.flags, PROFILER_FLAG):
            raise ValueError(f"--profile sets {PROFILER_FLAG}; use one or the other")
        ranks = _count_ranks(group)
        if gpus and ranks > len(gpus):
            raise ValueError(f"a {kind} of {ranks} ranks needs as many GPUs; {len(gpus)} found")

        for number in range(group.engines):
            assigned = []
            if gpus:
                assigned = [gpus[(next_rank + rank) % len(gpus)] for rank in range(ranks)]
            next_rank += ranks
            placement = _Placement(name=f"{kind}-{number}", group=group, ranks=ranks, gpus=assigned)
            placements.append(placement)
    return placements


def _user_flags(group: EngineGroup) -> list[str]:
    secrets = _secrets(group.flags)
    words = [word for flag in group.flags if flag.name not in secrets for word in flag.words]
    if group.tp:
        words.append(f"{TP_FLAG}={group.tp}")
    return words


def _secrets(flags: Sequence[Flag]) -> dict[str, str]:
    """Return the values that go into SECRET_VARIABLES, by flag. A variable holds only one key."""
    secrets = {}
    for name in SECRET_VARIABLES:
        flag = last(flags, name)
        if flag and flag.file and len(flag.values) == 1 and not flag.is_null:
            secrets[name] = flag.values[0]
    return secrets


def _drain_seconds(flags: Sequence[Flag], default: int) -> int:
    flag = last(flags, SHUTDOWN_FLAG)
    if flag is None:
        return default
    value = " ".join(flag.values)
    if not value.isdecimal():
        raise flag.error(f"an engine's {SHUTDOWN_FLAG} takes whole seconds, not {value!r}")
    return int(value)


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
    fraction = last(placement.group.flags, MEMORY_FLAG)
    if sharers == 1 or (fraction and fraction.for_one_role):
        return []
    total = _positive_number(fraction, default)
    thousandths = max(int(total / sharers * 1000), 1)
    return [f"{MEMORY_FLAG}={thousandths / 1000}"]


def _must_start_after(placement: _Placement, earlier: Sequence[Program]) -> list[str]:
    """Return the names of the earlier engines that must be ready before this one starts.

    Unless its cache has a fixed size, vLLM measures how much GPU memory it uses while it starts.
    It would count what a neighbour allocates during that time as its own.
    """
    cache_size = last(placement.group.flags, FIXED_CACHE_FLAG)
    if cache_size and not cache_size.is_null:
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
    for flag_name, secret in _secrets(placement.group.flags).items():
        env[SECRET_VARIABLES[flag_name]] = secret
    return env


def _connector_flags(role: str, raw_options: Mapping[str, object]) -> list[str]:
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
    return [PROFILER_FLAG, json.dumps(config, separators=(",", ":"))]


def _positive_number(flag: Flag | None, default: float) -> float:
    if flag is None:
        return default
    value = " ".join(flag.values)
    try:
        number = float(value)
    except ValueError:
        number = 0
    if not 0 < number <= MAX_FLAG_VALUE:
        raise flag.error(f"{flag.name} takes a positive number, not {value!r}")
    return number


def _count_ranks(group: EngineGroup) -> int:
    sizes = {name: _positive_number(last(group.flags, name), default=1) for name in PARALLEL_FLAGS}
    if group.tp:
        sizes[TP_FLAG] = group.tp
    return max(int(math.prod(sizes.values())), 1)
