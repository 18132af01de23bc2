"""What a store gives and costs in vLLM, beside OffloadingConnector.

Three servers share the GPU and take turns.
"""

import shutil
import statistics
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from kvconn.cli.bench.engines.site import Engine, Site, first_token, forget
from kvconn.cli.vllm_process import Server

TOKENS, CACHE_BYTES = 4096, 6 << 30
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


def measure(site: Site, repeat: int, progress: Callable[[str], None]) -> list[Row]:
    if shutil.disk_usage(site.folder).free < 2.5 * STORE_BYTES:
        needed = f"{2.5 * STORE_BYTES / 2**30:.0f} GiB"
        raise ValueError(f"this needs {needed} free in {site.folder.parent}")
    connectors: dict[str | None, dict[str, object]] = {
        None: {},
        "kvconn": {"store": f"file://{site.folder}", "store_size": STORE_BYTES},
        "OffloadingConnector": {"cpu_bytes_to_use": STORE_BYTES},
    }
    progress("Starting three vLLM servers, which takes a few minutes.")
    engines = [Engine(CACHE_BYTES, name, options=extra) for name, extra in connectors.items()]
    with site.serving(*engines) as servers:
        progress("Timing first tokens.")
        firsts = [[_first_tokens(site, s) for s in servers] for _ in range(repeat + 2)][2:]
        progress("Timing prefills.")
        rounds = [[_round(site, s) for s in servers] for _ in range(ROUNDS + 1)][1:]
    rows = []
    for i, name in enumerate(connectors):
        miss, hit, loaded = zip(*(run[i] for run in firsts), strict=True)
        speed, saved = zip(*(run[i] for run in rounds), strict=True)
        ratio = statistics.median(run[i][0] / run[0][0] for run in rounds)
        times = statistics.median(miss) * 1e3, statistics.median(hit) * 1e3
        shares = statistics.mean(loaded), statistics.mean(saved)
        rows.append(
            Row(name or "none", *times, shares[0], statistics.median(speed), ratio, shares[1])
        )
    return rows


def _first_tokens(site: Site, server: Server) -> tuple[float, float, float]:
    """Seconds for a new prompt and for the same again, and the share that was then loaded."""
    prompt = site.prompt(TOKENS + 1)
    miss = first_token(server, prompt)
    _forget(server)
    before, hit = server.loaded_tokens(), first_token(server, prompt)
    _forget(server)
    return miss, hit, (server.loaded_tokens() - before) / TOKENS


def _round(site: Site, server: Server) -> tuple[float, float]:
    """Tokens prefilled a second, and the share of the last prompts that was saved meanwhile."""
    prompts = [site.prompt(TOKENS) for _ in range(ROUND_PROMPTS)]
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


def _forget(server: Server) -> None:
    time.sleep(0.15)  # for the saves to end
    forget(server)


def table(rows: Sequence[Row]) -> str:
    lines = ["{:<21}{:>9}{:>9}{:>12}{:>15}{:>9}{:>7}".format(*HEADINGS.split("|"))]
    form = "{:<21}{:>9.1f}{:>9.1f}{:>12.0%}{:>15,.0f}{:>9.1%}{:>7.0%}"
    return "\n".join(lines + [form.format(*row) for row in rows])
