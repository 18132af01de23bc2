"""`kvconn bench --proxy`: what the proxy adds to a request, and how it holds many streams.

The engines are stand-ins that answer at once. They, the proxy and the client are processes apart.
"""

import asyncio
import contextlib
import json
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import aiohttp

from kvconn.cli.bench.stand_in import EVENT, EVENT_SECONDS, EVENTS, PARAMS, StandIn
from kvconn.cli.child import Child
from kvconn.cli.vllm_process import free_port
from kvconn.proxy.bodies import CHAT, COMPLETIONS
from kvconn.proxy.server import run_loop

STREAMS = 1000
WARM_UP = 100
CALLS_PER_REPEAT = 100
START_SECONDS = 120
RUN_SECONDS = 120
JSON = {"Content-Type": "application/json"}


class Latency(NamedTuple):
    request: str
    bytes: int
    direct_ms: float  # both legs, from a client that has its bodies ready
    proxy_ms: float
    added_ms: float
    added_p99_ms: float


class Streams(NamedTuple):
    streams: int
    held: int  # open at one moment
    completed: int
    open_seconds: float
    events_per_s: float
    cpu_us_per_event: float
    idle_mib: float
    held_mib: float


def run(repeat: int, as_json: bool) -> int:
    with Child(StandIn) as prefiller, Child(StandIn) as decoder:
        urls = prefiller.call("start"), decoder.call("start")
        with _proxy(*urls) as (url, process):
            rows, streams = run_loop(_measure(urls, url, process, repeat * CALLS_PER_REPEAT))
    if as_json:
        print(json.dumps([*(row._asdict() for row in rows), streams._asdict()]))
    else:
        print(_table(rows, streams))
    return 0 if streams.completed == STREAMS else 1


@contextlib.contextmanager
def _proxy(prefiller: str, decoder: str) -> Iterator[tuple[str, subprocess.Popen[bytes]]]:
    port = free_port()
    flags = f"--port={port}", f"--prefill={prefiller}", f"--decode={decoder}"
    command = [sys.executable, "-m", "kvconn", "proxy", *flags]
    env = os.environ | {"KVCONN_SECRET": os.urandom(16).hex()}
    with (
        tempfile.TemporaryFile("w+") as log,
        subprocess.Popen(command, env=env, stderr=log) as process,
    ):
        try:
            yield f"http://127.0.0.1:{port}", process
        except (aiohttp.ClientError, OSError) as error:
            log.seek(0)
            raise ValueError(f"the run failed: {error!r}\n{log.read()[-2000:]}") from None
        finally:
            process.kill()


async def _measure(
    engines: tuple[str, str], url: str, process: subprocess.Popen[bytes], calls: int
) -> tuple[list[Latency], Streams]:
    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as session:
        async with asyncio.timeout(START_SECONDS):
            while not await _ready(session, url):
                if process.poll() is not None:
                    raise ChildProcessError("the proxy ended")
                await asyncio.sleep(0.1)
        rows = [await _latency(session, engines, url, calls, *case) for case in _cases()]
        async with asyncio.timeout(RUN_SECONDS):
            return rows, await _streams(session, engines[1], url, process.pid)


async def _ready(session: aiohttp.ClientSession, url: str) -> bool:
    with contextlib.suppress(aiohttp.ClientError):
        async with session.get(f"{url}/health") as reply:
            return all(count["healthy"] for count in (await reply.json()).values())
    return False


def _cases() -> Iterator[tuple[str, str, dict[str, Any]]]:
    def chat(tokens: int) -> dict[str, Any]:
        text = " ".join(f"{random.getrandbits(16):x}" for _ in range(tokens))
        return {"messages": [{"role": "user", "content": text}]}

    yield "chat, 32 tokens", CHAT, chat(32)
    yield "chat, 4,096 tokens", CHAT, chat(4096)
    yield "chat, 4,096, streamed", CHAT, chat(4096) | {"stream": True}
    yield "4,096 token ids", COMPLETIONS, {"prompt": random.choices(range(128_000), k=4096)}
    yield "chat, 131,072 tokens", CHAT, chat(1 << 17)


async def _latency(
    session: aiohttp.ClientSession,
    engines: tuple[str, str],
    url: str,
    calls: int,
    name: str,
    path: str,
    fields: dict[str, Any],
) -> Latency:
    def body(**more: Any) -> bytes:
        return json.dumps({"model": "m"} | fields | more, separators=(",", ":")).encode()

    async def timed(*legs: tuple[str, bytes]) -> float:
        began = time.perf_counter()
        for address, data in legs:
            async with session.post(address + path, data=data, headers=JSON) as reply:
                reply.raise_for_status()
                await reply.read()
        return (time.perf_counter() - began) * 1e3

    prefill = body(stream=False, kv_transfer_params={"do_remote_decode": True})
    legs = (engines[0], prefill), (engines[1], body(kv_transfer_params=PARAMS))
    whole = url, body()
    # In turns, so that a change in the machine's load falls on both.
    pairs = [(await timed(*legs), await timed(whole)) for _ in range(WARM_UP + calls)][WARM_UP:]
    direct, proxied = (statistics.median(times) for times in zip(*pairs, strict=True))
    added = statistics.quantiles([through - plain for plain, through in pairs], n=100)
    return Latency(name, len(whole[1]), direct, proxied, added[49], added[98])


async def _streams(session: aiohttp.ClientSession, decoder: str, url: str, pid: int) -> Streams:
    async def begin(number: int) -> aiohttp.ClientResponse:
        body = {"hold": True, "stream": True, "prompt": f"{number} " * 100}
        reply = await session.post(url + COMPLETIONS, json=body)
        reply.raise_for_status()
        return reply

    async def finish(reply: aiohttp.ClientResponse) -> bool:
        async with reply:
            return await reply.read() == EVENT * (1 + EVENTS) + b"data: [DONE]\n\n"

    idle, began = _mib(pid), time.perf_counter()
    replies = await asyncio.gather(*map(begin, range(STREAMS)))
    opening, memory = time.perf_counter() - began, _mib(pid)
    cpu, began = _cpu_seconds(pid), time.perf_counter()
    async with session.post(f"{decoder}/go") as reply:
        held = int(await reply.text())
    completed = sum(await asyncio.gather(*map(finish, replies)))
    rate = STREAMS * EVENTS / (time.perf_counter() - began)
    cost = (_cpu_seconds(pid) - cpu) / STREAMS / EVENTS * 1e6
    return Streams(STREAMS, held, completed, opening, rate, cost, idle, memory)


def _mib(pid: int) -> float:
    pages = int(Path(f"/proc/{pid}/statm").read_text().split()[1])
    return pages * os.sysconf("SC_PAGE_SIZE") / 2**20


def _cpu_seconds(pid: int) -> float:
    fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")


def _table(rows: list[Latency], streams: Streams) -> str:
    headings = "request", "bytes", "direct ms", "proxy ms", "added ms", "added p99"
    lines = ["{:<24}{:>9}{:>11}{:>10}{:>10}{:>11}".format(*headings)]
    lines += ["{:<24}{:>9,}{:>11.2f}{:>10.2f}{:>10.2f}{:>11.2f}".format(*row) for row in rows]
    lines += [
        "",
        f"{streams.streams:,} streams: {streams.held:,} held at once after "
        f"{streams.open_seconds:.1f} s, {streams.completed:,} completed exactly",
        f"events: {streams.events_per_s:,.0f} a second of {STREAMS / EVENT_SECONDS:,.0f} offered, "
        f"{streams.cpu_us_per_event:.0f} us of the proxy's CPU each",
        f"memory: {streams.idle_mib:.0f} MiB idle, {streams.held_mib:.0f} MiB with all held",
    ]
    return "\n".join(lines)
