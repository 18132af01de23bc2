"""Two prefillers and two decoders with small caches, which can be limited, frozen and killed."""

import itertools
import json
import os
import signal
import threading
import time
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import psutil

from tests.helpers.vllm.servers import FIXED_CACHE, GPU, Server
from tests.soak import bugs, extension

PREFILLER, DECODER = ROLES = "prefiller", "decoder"
KEPT, KILLABLE = PLACES = 0, 1
BLOCK = 64 if GPU else 16
LONGEST = 22 * BLOCK
LEASE = 3
TIMEOUT = 2
# Only kvconn's debug lines say which loads succeeded.
LOGGING = {"pylogging_config_file": str(Path(__file__).resolve().with_name("logging.json"))}


class Engine(Server):
    def __init__(self, role, number, settings, folder):
        self.role = role
        self.name = f"{role}-{number}"
        self.killed = None  # The time at which it was killed.
        self.counts = {}
        self._pauses = []
        self._no_threads = folder / f"{self.name}.no-threads"

        blocks = {PREFILLER: 64, DECODER: 26}[role]
        if settings.model == "gemma3_text":
            blocks += 16
        flags = [f"--num-gpu-blocks-override={blocks}", f"--max-model-len={LONGEST}"]
        flags += [f"--logging-config={json.dumps(LOGGING)}"]
        flags += [f"--worker-extension-cls={extension.__name__}.Extension"]
        flags += [] if settings.graphs else ["--enforce-eager"]
        options = {"backend": settings.backend, "lease": LEASE, "timeout": TIMEOUT}
        if settings.store or settings.backend == "store":
            options |= {"store": f"file://{folder}/store", "store_size": "32MiB"}
            options["ring_size"] = "8MiB"  # a store touches it late, which would pass for a leak
        super().__init__(
            folder / "model",
            folder / f"{self.name}.log",
            "kv_producer" if role == PREFILLER else "kv_consumer",
            [*FIXED_CACHE, *flags],
            {extension.FLAG_VARIABLE: str(self._no_threads), bugs.FOLDER_VARIABLE: str(folder)},
            kv_connector_extra_config=options,
            kv_load_failure_policy="recompute",
        )

    @property
    def awake(self):
        return not (self.killed or (self._pauses and self._pauses[-1][1] is None))

    def clock(self):
        """Return a time in seconds that stands still while the engine is frozen."""
        now = time.monotonic()
        return now - sum((end or now) - start for start, end in self._pauses)

    @contextmanager
    def frozen(self):
        self._pauses.append(pause := [time.monotonic(), None])
        os.killpg(self.process.pid, signal.SIGSTOP)
        try:
            yield
        finally:
            os.killpg(self.process.pid, signal.SIGCONT)
            pause[1] = time.monotonic()

    @contextmanager
    def out_of_descriptors(self):
        """Keep every process but the HTTP server, which runs no connector, from opening more."""
        with ExitStack() as stack:
            for process in psutil.Process(self.process.pid).children(recursive=True):
                taken = set(map(int, os.listdir(f"/proc/{process.pid}/fd")))
                first_free = next(fd for fd in itertools.count() if fd not in taken)
                soft, hard = process.rlimit(psutil.RLIMIT_NOFILE)
                process.rlimit(psutil.RLIMIT_NOFILE, (first_free, hard))
                stack.callback(process.rlimit, psutil.RLIMIT_NOFILE, (soft, hard))
            yield

    @contextmanager
    def out_of_threads(self):
        self._no_threads.touch()
        try:
            yield
        finally:
            self._no_threads.unlink()

    def count(self):
        """Copy vLLM's counters, which would be lost when the engine is killed."""
        self.counts = {
            "preemptions": self.metric("num_preemptions_total"),
            "prompt": self.metric("prompt_tokens_total"),
            "cached": self.metric("prompt_tokens_by_source_total", "local_cache_hit"),
            "loaded": self.loaded_tokens(),
            "first tokens": self.metric("kvconn_first_tokens_total"),
            "streamed": self.metric("kvconn_streamed_bytes_total"),
        }
        with suppress(ValueError):  # The metric appears with the engine's first failure.
            self.counts["at limit"] = self.metric("kvconn_failures_total", "local_limit")

    def stop(self):
        if not self.killed:
            self.killed = time.monotonic()
            super().stop()


class Engines:
    """All engines of a soak. The first of each role is never killed, so its leaks add up."""

    def __init__(self, settings, folder):
        self.settings = settings
        self._folder = folder
        self._lock = threading.Lock()
        self._closed = False
        self.all = []
        self.serving = {}
        self._victims = {(role, place): threading.Lock() for role in ROLES for place in PLACES}
        self._spares = {role: [] for role in ROLES}

    def start(self):
        for role in ROLES:
            self.serving[role] = [self._start(role) for _ in PLACES]
        for number in range(self.settings.spares):
            self._spares[ROLES[number % 2]].append(self._start(ROLES[number % 2]))

    def at(self, place):
        return [engines[place] for engines in self.serving.values()]

    @contextmanager
    def victim(self, role, place):
        """Reserve an engine for a fault, so that it suffers only one at a time."""
        with self._victims[role, place]:
            yield self.serving[role][place]

    def replace(self, role):
        engine = self._spares[role].pop() if self._spares[role] else self._start(role)
        self.serving[role][KILLABLE] = engine.wait_ready()

    def close(self):
        with self._lock:
            self._closed = True
            for engine in self.all:
                engine.stop()

    def _start(self, role):
        with self._lock:
            if self._closed:
                raise RuntimeError("the soak is over")
            number = sum(engine.role == role for engine in self.all)
            self.all.append(Engine(role, number, self.settings, self._folder))
            return self.all[-1]
