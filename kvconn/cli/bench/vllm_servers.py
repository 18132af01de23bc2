"""The vLLM servers that `kvconn bench` runs on a model with random weights, and their routers."""

import json
import random
import shutil
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from kvconn.cli.bench.store import TMPFS
from kvconn.cli.vllm_process import Server, ServerProcess, free_port, launch
from kvconn.executor import Executor
from kvconn.net.sockets import LOOPBACK

T = TypeVar("T")

STOP_SECONDS = 15
RESET_ATTEMPTS = 200
SAVE_SECONDS = 0.15
NO_CONNECTOR = "none"
KVCONN = "kvconn"

FLAGS = [
    "--load-format=dummy",
    "--gpu-memory-utilization=0.2",
    "--max-num-seqs=64",
    "--max-num-batched-tokens=4096",
]
# These are for servers that start side by side on one GPU.
SHARED_GPU_FLAGS = [
    "--gpu-memory-utilization=0.03",  # With a fixed cache, this only says how much must be free.
    # The graphs reach up to vLLM's default size. Leaving out sizes in between speeds the start up.
    "--cudagraph-capture-sizes",
    *(str(1 << power) for power in range(10)),
]
SHARED_WEIGHTS_FLAGS = [
    "--worker-extension-cls=kvconn.cli.bench.client.shared_weights.Extension",
    *SHARED_GPU_FLAGS,
]


class TargetRow(NamedTuple):
    """A target of a benchmark in vLLM, and how the run did."""

    target: str
    measured: str
    met: bool


class ServerSpec(NamedTuple):
    """How one server differs from the others."""

    cache_bytes: int
    connector: str | None = None
    role: str = "kv_both"
    options: Mapping[str, object] = {}
    flags: Sequence[str] = ()
    env: Mapping[str, str] = {}


def nixl_environment() -> dict[str, str]:
    """Return the variables that give one more NixlConnector a side channel of its own."""
    return {
        "VLLM_NIXL_SIDE_CHANNEL_HOST": LOOPBACK,
        "VLLM_NIXL_SIDE_CHANNEL_PORT": str(free_port()),
    }


class ModuleServer(ServerProcess):
    """A Python module that takes `--host` and `--port`, such as a router, on a free port."""

    def __init__(self, arguments: Sequence[str], log: Path, env: Mapping[str, str]) -> None:
        self.port = free_port()
        arguments = [*arguments, f"--host={LOOPBACK}", f"--port={self.port}"]
        super().__init__(f"http://{LOOPBACK}:{self.port}", log, arguments, env)

    def _launch(self, arguments: Sequence[str], env: Mapping[str, str]) -> subprocess.Popen[bytes]:
        command = [sys.executable, "-P", "-m", *arguments]
        return launch(command, self.log, env, ends_with_caller=True)


class RandomModel(ExitStack):
    """A temporary folder on tmpfs with a model's config, from which servers start.

    It has no weights, since vLLM makes random ones. The servers' logs go there too.
    """

    def __init__(self, config: Mapping[str, Any]) -> None:
        super().__init__()
        folder = tempfile.TemporaryDirectory(prefix="kvconn-bench-", dir=TMPFS)
        self.folder = Path(self.enter_context(folder))
        (self.folder / "config.json").write_text(json.dumps(config))
        self._vocabulary = range(100, config["vocab_size"])

    def random_prompt(self, tokens: int) -> list[int]:
        return random.choices(self._vocabulary, k=tokens)

    def require_room(self, nbytes: float) -> None:
        """Raise ValueError unless tmpfs has room for stores of this size."""
        if shutil.disk_usage(self.folder).free < nbytes:
            raise ValueError(f"this needs {nbytes / 2**30:.0f} GiB free in {self.folder.parent}")

    def with_shared_weights(self, spec: ServerSpec) -> ServerSpec:
        """Have a server keep one layer's weights for all layers, which leaves room for caches."""
        # Engines that compile the same model at the same time must not write the same files.
        compiled = self.enter_context(tempfile.TemporaryDirectory(prefix="kvconn-bench-"))
        env = {"VLLM_CACHE_ROOT": compiled, **spec.env}
        return spec._replace(flags=[*SHARED_WEIGHTS_FLAGS, *spec.flags], env=env)

    @contextmanager
    def serving(self, *specs: ServerSpec) -> Iterator[list[Server]]:
        """Start the servers together, and give them to the caller once all are ready."""
        servers: list[Server] = []
        try:
            for number, spec in enumerate(specs):
                servers.append(self.start(spec, self.folder / f"{number}.log"))
            for server in servers:
                server.wait_ready()
            yield servers
        finally:
            stop_servers(servers)

    def start(self, spec: ServerSpec, log: Path) -> Server:
        """Start a server, without waiting for it. The caller must stop it."""
        flags = [*FLAGS, f"--kv-cache-memory-bytes={spec.cache_bytes}", *spec.flags]
        if spec.connector:
            config = {
                "kv_connector": spec.connector,
                "kv_role": spec.role,
                "kv_connector_extra_config": spec.options,
            }
            flags.append(f"--kv-transfer-config={json.dumps(config)}")
        env = {"VLLM_SERVER_DEV_MODE": "1", **spec.env}  # This enables /reset_prefix_cache.
        return Server(self.folder, log, flags, env)


def stop_servers(servers: Sequence[ServerProcess]) -> None:
    # SIGTERM comes first, because a killed OffloadingConnector leaves its memory in tmpfs.
    for server in servers:
        server.process.terminate()
    deadline = time.monotonic() + STOP_SECONDS
    for server in servers:
        with suppress(Exception):
            server.process.wait(max(0, deadline - time.monotonic()))
        server.stop()


def take_turns(
    measure_once: Callable[[RandomModel, Server], T],
    model: RandomModel,
    servers: Mapping[str, Server],
    repeat: int,
    warm_up: int,
) -> dict[str, list[T]]:
    """Measure each server in turn, again and again, and return the results after the warm-up."""
    results = defaultdict(list)
    for turn in range(warm_up + repeat):
        for name, server in servers.items():
            result = measure_once(model, server)
            if turn >= warm_up:
                results[name].append(result)
    return results


def run_at_once(calls: Sequence[Callable[[], T]], at_once: int) -> tuple[list[T], float]:
    """Make the calls in order, `at_once` at a time. Return their results, and the seconds taken."""
    with closing(Executor("kvconn-bench", at_once)) as executor:
        began = time.perf_counter()
        futures = [executor.submit(call) for call in calls]
        results = [future.result() for future in futures]
        return results, time.perf_counter() - began


def time_first_token(server: Server, prompt: Sequence[int], **fields: Any) -> float:
    """Return the seconds that a request for one token takes. `fields` go into its body."""
    began = time.perf_counter()
    server.complete(prompt, 1, return_token_ids=False, **fields)
    return time.perf_counter() - began


def reset_prefix_cache(server: Server) -> None:
    """Empty vLLM's own prefix cache. vLLM refuses while blocks are held, so this retries."""
    for _ in range(RESET_ATTEMPTS):
        reply = json.loads(server.call("/reset_prefix_cache", {}))
        if reply["success"]:
            return
        time.sleep(0.05)
    raise ValueError("vLLM does not let go of its blocks")


def reset_after_saves(server: Server) -> None:
    """Empty vLLM's own prefix cache, once a connector has had time to save from it."""
    time.sleep(SAVE_SECONDS)
    reset_prefix_cache(server)


def targets_table(targets: Sequence[TargetRow]) -> str:
    lines = []
    for target, measured, met in targets:
        lines.append(f"{'met' if met else 'missed':<8}{target}: {measured}")
    return "\n".join(lines)
