"""`kvconn bench --engines`: what a store gives and costs in vLLM, beside OffloadingConnector.

Three servers of Llama-3-8B's shape, with random weights, share the GPU and take turns.
"""

import json
import random
import shutil
import statistics
import tempfile
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import NamedTuple

from kvconn.bench.server import Server
from kvconn.bench.store import TMPFS

CONFIG = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
    "max_position_embeddings": 8192,
    "torch_dtype": "bfloat16",
}
TOKENS = 4096
FLAGS = [
    "--load-format=dummy",
    f"--kv-cache-memory-bytes={7 << 30}",
    "--gpu-memory-utilization=0.2",
    "--max-num-seqs=16",
    "--max-num-batched-tokens=4096",
]
STORE_BYTES = 8 << 30  # a round fills it twice, so saves evict
ROUND_PROMPTS, AT_ONCE, ROUNDS = 32, 8, 5
CHECKED = 8  # the prompts of a round that are asked for again, to see whether they were saved
HEADINGS = "connector|miss ms|hit ms|hit loaded|prefill tok/s|of none|saved"


class Row(NamedTuple):
    connector: str
    miss_ms: float  # to the first token
    hit_ms: float
    hit_loaded: float  # the share of the tokens that vLLM counts as loaded
    prefill_tokens_per_s: float
    of_none: float
    saved: float


def run(repeat: int, as_json: bool, progress: Callable[[str], None]) -> int:
    with ExitStack() as stack:
        progress("Starting three vLLM servers, which takes a few minutes.")
        servers = _start(stack)
        progress("Timing first tokens.")
        firsts = [[_first_token(s) for s in servers.values()] for _ in range(repeat + 2)][2:]
        progress("Timing prefills.")
        rounds = [[_round(s) for s in servers.values()] for _ in range(ROUNDS + 1)][1:]
    rows = []
    for i, name in enumerate(servers):
        miss, hit, loaded = zip(*(run[i] for run in firsts), strict=True)
        speed, saved = zip(*(run[i] for run in rounds), strict=True)
        ratio = statistics.median(run[i][0] / run[0][0] for run in rounds)
        times = statistics.median(miss) * 1e3, statistics.median(hit) * 1e3
        shares = statistics.mean(loaded), statistics.mean(saved)
        rows.append(Row(name, *times, shares[0], statistics.median(speed), ratio, shares[1]))
    print(json.dumps([row._asdict() for row in rows]) if as_json else _table(rows))
    return 0


def _start(stack: ExitStack) -> dict[str, Server]:
    if shutil.disk_usage(TMPFS).free < 2.5 * STORE_BYTES:
        raise ValueError(f"this needs {2.5 * STORE_BYTES / 2**30:.0f} GiB free in {TMPFS}")
    folder = Path(stack.enter_context(tempfile.TemporaryDirectory(None, "kvconn-bench-", TMPFS)))
    (folder / "config.json").write_text(json.dumps(CONFIG))
    connectors = {
        "none": None,
        "kvconn": {"store": f"file://{folder}", "store_size": STORE_BYTES},
        "OffloadingConnector": {"cpu_bytes_to_use": STORE_BYTES},
    }
    servers = {}
    for name, extra in connectors.items():
        transfer = {"kv_connector": name, "kv_role": "kv_both", "kv_connector_extra_config": extra}
        flags = [*FLAGS, f"--kv-transfer-config={json.dumps(transfer)}"] if extra else FLAGS
        servers[name] = Server(folder, folder / f"{name}.log", flags, {"VLLM_SERVER_DEV_MODE": "1"})
        stack.callback(_stop, servers[name])
    return {name: server.wait_ready() for name, server in servers.items()}


def _stop(server: Server) -> None:
    """Gently first, or OffloadingConnector leaves its memory in tmpfs."""
    server.process.terminate()
    with suppress(Exception):
        server.process.wait(15)
    server.stop()


def _first_token(server: Server) -> tuple[float, float, float]:
    """Seconds for a new prompt and for the same again, and the share that was then loaded."""
    prompt = _prompt(TOKENS + 1)
    miss = _timed(server, prompt)
    _forget(server)
    before, hit = server.loaded_tokens(), _timed(server, prompt)
    _forget(server)
    return miss, hit, (server.loaded_tokens() - before) / TOKENS


def _round(server: Server) -> tuple[float, float]:
    """Tokens prefilled a second, and the share of the last prompts that was saved meanwhile."""
    prompts = [_prompt(TOKENS) for _ in range(ROUND_PROMPTS)]
    with ThreadPoolExecutor(AT_ONCE) as pool:
        began = time.perf_counter()
        list(pool.map(lambda prompt: server.complete(prompt, 1), prompts))
        seconds = time.perf_counter() - began
    _forget(server)
    before = server.loaded_tokens()
    for prompt in prompts[-CHECKED:]:
        server.complete([*prompt, 1], 1)
    _forget(server)
    return ROUND_PROMPTS * TOKENS / seconds, (server.loaded_tokens() - before) / CHECKED / TOKENS


def _prompt(tokens: int) -> list[int]:
    return random.choices(range(100, 100_000), k=tokens)


def _timed(server: Server, prompt: Sequence[int]) -> float:
    began = time.perf_counter()
    server.complete(prompt, 1, return_token_ids=False)
    return time.perf_counter() - began


def _forget(server: Server) -> None:
    """Let the saves end, and empty the GPU's prefix cache, which fails while blocks are held."""
    time.sleep(0.15)
    for _ in range(200):
        if json.loads(server.call("/reset_prefix_cache", {}))["success"]:
            return
        time.sleep(0.05)
    raise ValueError("vLLM does not let go of its blocks")


def _table(rows: Sequence[Row]) -> str:
    lines = ["{:<21}{:>9}{:>9}{:>12}{:>15}{:>9}{:>7}".format(*HEADINGS.split("|"))]
    form = "{:<21}{:>9.1f}{:>9.1f}{:>12.0%}{:>15,.0f}{:>9.1%}{:>7.0%}"
    return "\n".join(lines + [form.format(*row) for row in rows])
