"""The engines of one run, and the routers through which a client reaches them.

All engines start together and run to the end, and one prefiller serves every link. A server that
does not start takes only its own paths out of the run.
"""

import os
import shutil
import tempfile
import time
from collections.abc import Collection
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

from kvconn.cli.bench.baselines import NIXL_ENVIRONMENT
from kvconn.cli.bench.client import paths, shared_weights
from kvconn.cli.bench.client.settings import MODELS, Link, Settings
from kvconn.cli.bench.client.timing import Meter
from kvconn.cli.bench.shapes import kv_bytes_per_token
from kvconn.cli.bench.vllm_servers import (
    SHARED_GPU_FLAGS,
    ModuleServer,
    RandomModel,
    ServerSpec,
    nixl_environment,
    stop_servers,
)
from kvconn.cli.vllm_process import START_SECONDS, Client, ServerProcess, free_port
from kvconn.net.sockets import LOOPBACK

STEP_TOKENS = 8192  # This is vLLM's default on an H100.
SPARE_TOKENS = 2048  # Every cache holds this many beyond the longest prompt, or beyond four steps.
LATE_SECONDS = 120  # A server is given up this long after the first of its kind has answered.
LOG_TAIL_CHARACTERS = 3000

EXTENSION_MODULE = "kvconn_bench_shared_weights"
FLAGS = [
    f"--worker-extension-cls={EXTENSION_MODULE}.Extension",
    *SHARED_GPU_FLAGS,
]


class Target(NamedTuple):
    """A path whose servers are running."""

    name: str
    client: Client
    prefiller: Meter | None
    decoder: Meter


class Deployment(ExitStack):
    """A model, the servers that run it, and their files. The main thread owns it."""

    def __init__(self, settings: Settings, prefiller_ports: str) -> None:
        super().__init__()
        self._settings = settings
        self._prefiller_ports = prefiller_ports
        config = MODELS[settings.model]
        self.bytes_per_token = kv_bytes_per_token(config)
        self.model = self.enter_context(RandomModel(config))
        self._folder = Path(self.enter_context(tempfile.TemporaryDirectory(prefix="kvconn-bench-")))
        shutil.copy(shared_weights.__file__, self._folder / f"{EXTENSION_MODULE}.py")
        self._logs = settings.logs or self._folder
        self._secret = os.urandom(16).hex()
        self._servers: dict[str, ServerProcess] = {}
        self._meters: dict[str, Meter] = {}
        self.failures: dict[str, str] = {}  # Why a server did not start, by its name.
        self.callback(lambda: stop_servers(list(self._servers.values())))

    def start(self, wanted: Collection[tuple[str, Link]]) -> None:
        """Start what these paths need on these links, and wait for it."""
        engines = {engine for name, link in wanted for engine in paths.engines(name, link)}
        for engine in sorted(engines):
            self._servers[engine] = self.model.start(self._spec(engine), self._log(engine))
        self._wait_for(engines)
        for engine in engines - self.failures.keys():
            self._meters[engine] = Meter(self._servers[engine])

        routers = set()
        for name, link in wanted:
            router = _router_name(name, link)
            has_engines = self._meters.keys() >= set(paths.engines(name, link))
            if paths.PATHS[name].router and has_engines and router not in routers:
                self._servers[router] = self._start_router(name, link)
                routers.add(router)
        self._wait_for(routers)

    def target(self, name: str, link: Link) -> Target:
        """Return a path that was given to `start`. Raise ValueError if it has lost a server."""
        engines = paths.engines(name, link)
        entry = _router_name(name, link) if paths.PATHS[name].router else engines[-1]
        for server in *engines, entry:
            if server in self.failures:
                raise ValueError(f"{server} did not start")
            if self._servers[server].process.poll() is not None:
                raise ValueError(f"{server} has ended:\n{self._log_tail(server)}")
        prefiller = self._meters[engines[0]] if len(engines) > 1 else None
        return Target(name, self._servers[entry], prefiller, self._meters[engines[-1]])

    def _spec(self, name: str) -> ServerSpec:
        engine = paths.ENGINES[name]
        env = self._environment(engine.is_other)
        # Engines that compile the same model at the same time must not write the same files.
        env["VLLM_CACHE_ROOT"] = str(self._folder / name)
        options: dict[str, object] = {}
        if engine.connector == paths.NIXL_CONNECTOR:
            env |= NIXL_ENVIRONMENT | nixl_environment()
        elif engine.connector:
            options["backend"] = engine.backend
            if not engine.is_other:
                options.update(self._settings.options)
        if name == paths.PREFILLER:
            # A rank listens before its scheduler does, so the KV leaves from the first port.
            options["ports"] = self._prefiller_ports
        tokens = max(*self._settings.sizes, 4 * STEP_TOKENS) + SPARE_TOKENS
        flags = [f"--max-num-batched-tokens={STEP_TOKENS}", *FLAGS]
        cache_bytes = tokens * self.bytes_per_token
        return ServerSpec(cache_bytes, engine.connector, engine.role, options, flags, env)

    def _environment(self, is_other: bool) -> dict[str, str]:
        folders = [self._folder, os.environ.get("PYTHONPATH")]
        if is_other:
            folders.insert(0, self._settings.other_kvconn)
        python_path = os.pathsep.join(str(folder) for folder in folders if folder)
        return {"PYTHONPATH": python_path, "KVCONN_SECRET": self._secret}

    def _start_router(self, name: str, link: Link) -> ModuleServer:
        prefiller, decoder = paths.engines(name, link)
        arguments = list(paths.PATHS[name].router)
        arguments += ["--prefill", self._servers[prefiller].url]
        arguments += ["--decode", self._servers[decoder].url]
        if paths.PATHS[name].router == paths.VLLM_ROUTER:
            arguments += [f"--prometheus-host={LOOPBACK}", f"--prometheus-port={free_port()}"]
        env = self._environment(paths.ENGINES[decoder].is_other)
        return ModuleServer(arguments, self._log(_router_name(name, link)), env)

    def _wait_for(self, names: Collection[str]) -> None:
        waiting = set(names)
        deadline = time.monotonic() + START_SECONDS
        while waiting:
            time.sleep(0.2)
            for name in sorted(waiting):
                server = self._servers[name]
                if server.is_healthy(timeout=5):
                    deadline = min(deadline, time.monotonic() + LATE_SECONDS)
                    waiting.remove(name)
                elif server.process.poll() is not None or time.monotonic() > deadline:
                    server.stop()
                    self.failures[name] = f"it did not start:\n{self._log_tail(name)}"
                    waiting.remove(name)

    def _log(self, name: str) -> Path:
        return self._logs / f"{self._settings.model}-{name}.log"

    def _log_tail(self, name: str) -> str:
        return self._log(name).read_text(errors="replace")[-LOG_TAIL_CHARACTERS:]


def _router_name(name: str, link: Link) -> str:
    words = name.replace(",", "").split()
    return "-".join(["router", *words, link.transport])
