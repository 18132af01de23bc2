"""A model with random weights, and the servers that run it."""

import json
import random
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

from kvconn.cli.bench.store import TMPFS
from kvconn.cli.vllm_process import Server

LLAMA_8B = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
    "max_position_embeddings": 33792,
    "torch_dtype": "bfloat16",
}
FLAGS = [
    "--load-format=dummy",
    "--gpu-memory-utilization=0.2",
    "--max-num-seqs=64",
    "--max-num-batched-tokens=4096",
]


class Engine(NamedTuple):
    cache_bytes: int
    connector: str | None = None
    role: str = "kv_both"
    options: Mapping[str, Any] = {}
    flags: Sequence[str] = ()
    env: Mapping[str, str] = {}


class Site(ExitStack):
    def __init__(self, config: Mapping[str, Any]) -> None:
        super().__init__()
        self.folder = Path(
            self.enter_context(tempfile.TemporaryDirectory(None, "kvconn-bench-", TMPFS))
        )
        (self.folder / "config.json").write_text(json.dumps(config))
        self._vocabulary = range(100, config["vocab_size"])

    @contextmanager
    def serving(self, *engines: Engine) -> Iterator[list[Server]]:
        servers: list[Server] = []
        try:
            for number, engine in enumerate(engines):
                servers.append(self._start(engine, self.folder / f"{number}.log"))
            yield [server.wait_ready() for server in servers]
        finally:
            # Gently first, or OffloadingConnector leaves its memory in tmpfs.
            for server in servers:
                server.process.terminate()
            for server in servers:
                with suppress(Exception):
                    server.process.wait(15)
                server.stop()

    def prompt(self, tokens: int) -> list[int]:
        return random.choices(self._vocabulary, k=tokens)

    def _start(self, engine: Engine, log: Path) -> Server:
        flags = [*FLAGS, f"--kv-cache-memory-bytes={engine.cache_bytes}", *engine.flags]
        if engine.connector:
            transfer = {"kv_connector": engine.connector, "kv_role": engine.role}
            config = json.dumps({**transfer, "kv_connector_extra_config": engine.options})
            flags.append(f"--kv-transfer-config={config}")
        return Server(self.folder, log, flags, {"VLLM_SERVER_DEV_MODE": "1", **engine.env})


def first_token(server: Server, prompt: Sequence[int], **extra: Any) -> float:
    """In seconds."""
    began = time.perf_counter()
    server.complete(prompt, 1, return_token_ids=False, **extra)
    return time.perf_counter() - began


def forget(server: Server) -> None:
    """Empty the GPU's prefix cache, which fails while blocks are held."""
    for _ in range(200):
        if json.loads(server.call("/reset_prefix_cache", {}))["success"]:
            return
        time.sleep(0.05)
    raise ValueError("vLLM does not let go of its blocks")
