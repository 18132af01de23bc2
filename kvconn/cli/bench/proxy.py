"""`kvconn bench --proxy`: the latency that the proxy adds, and how it holds many streams.

The engines are stand-ins that answer at once. They, the proxy and the client each have a process.
"""

import asyncio
import contextlib
import json
import os
import random
import socket
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import aiohttp
from aiohttp import web

from kvconn.cli.bench.report import MIB, Output, cpu_seconds, resident_bytes
from kvconn.cli.child import Child
from kvconn.cli.vllm_process import free_port
from kvconn.net.sockets import LOOPBACK
from kvconn.proxy.apis import CHAT, COMPLETIONS
from kvconn.proxy.connections import BACKLOG
from kvconn.proxy.server import run_loop

WARM_UP_CALLS = 100
CALLS_PER_REPEAT = 100
STREAMS = 1000
EVENTS = 100  # Each held stream gets this many after its first, one every EVENT_SECONDS.
EVENT_SECONDS = 0.05
START_SECONDS = 120
STREAMS_SECONDS = 120
JSON_HEADERS = {"Content-Type": "application/json"}

# The stand-ins' replies have the shape and size of vLLM's. The ticket is one for 4,096 tokens.
DECODE_PARAMS = {"do_remote_prefill": True, "kvconn_ticket": "t" * 1600}
COMPLETION = {
    "id": "cmpl-" + "0" * 32,
    "object": "text_completion",
    "created": 0,
    "model": "m",
    "choices": [{"index": 0, "text": " word", "logprobs": None, "finish_reason": None}],
}
PREFILL_REPLY = json.dumps(COMPLETION | {"kv_transfer_params": DECODE_PARAMS}).encode()
DECODE_REPLY = json.dumps(COMPLETION).encode()
EVENT = f"data: {json.dumps(COMPLETION)}\n\n".encode()
LAST_EVENT = b"data: [DONE]\n\n"


class LatencyRow(NamedTuple):
    request: str
    bytes: int
    direct_ms: float  # Both calls to the engines, from a client that has their bodies ready.
    proxy_ms: float
    added_ms: float
    added_p99_ms: float


class StreamsRow(NamedTuple):
    streams: int
    held: int  # The streams that were open at the same moment.
    completed: int
    open_seconds: float
    events_per_s: float
    cpu_us_per_event: float
    idle_mib: float
    held_mib: float


class _RequestKind(NamedTuple):
    name: str
    path: str
    fields: Mapping[str, object]

    def body(self, **more: object) -> bytes:
        fields = {"model": "m", **self.fields, **more}
        return json.dumps(fields, separators=(",", ":")).encode()


class _Targets(NamedTuple):
    prefiller_url: str
    decoder_url: str
    proxy_url: str
    proxy_process: subprocess.Popen[bytes]


def run(repeat: int, output: Output) -> int:
    """Measure and print. Return 1 if a stream did not arrive exactly."""
    with Child(StandInEngine) as prefiller, Child(StandInEngine) as decoder:
        prefiller_url = prefiller.call("start")
        decoder_url = decoder.call("start")
        with _start_proxy(prefiller_url, decoder_url) as deployment:
            latencies, streams = run_loop(_measure(deployment, repeat * CALLS_PER_REPEAT))
    output.results([*latencies, streams], _table(latencies, streams))
    return 0 if streams.completed == STREAMS else 1


class StandInEngine:
    """An HTTP server that answers as vLLM would, but at once. Its event loop's thread owns it.

    A streamed request with `"hold":true` stops after its first event, until `/go` is called.
    """

    def __init__(self) -> None:
        self._held = 0
        self._go = asyncio.Event()

    def start(self) -> str:
        """Start serving, and return the URL."""
        listener = socket.create_server((LOOPBACK, 0))
        threading.Thread(target=run_loop, args=(self._serve(listener),), daemon=True).start()
        return f"http://{LOOPBACK}:{listener.getsockname()[1]}"

    async def _serve(self, listener: socket.socket) -> None:
        runner = web.ServerRunner(web.Server(self._answer, access_log=None))
        await runner.setup()
        await web.SockSite(runner, listener, backlog=BACKLOG).start()
        await asyncio.Event().wait()  # It serves until the process ends.

    async def _answer(self, request: web.BaseRequest) -> web.StreamResponse:
        if request.path == "/go":
            self._go.set()
            return web.Response(text=str(self._held))
        body = await request.content.read()
        # The fields that matter are at the ends. Parsing the prompt between them would take time.
        ends = body[:100] + body[-2000:]
        if b'"do_remote_decode":' in ends:
            return web.Response(body=PREFILL_REPLY, content_type="application/json")
        if b'"stream":true' not in ends:
            return web.Response(body=DECODE_REPLY, content_type="application/json")
        stream = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        await stream.prepare(request)
        await stream.write(EVENT)
        if b'"hold":true' in ends:
            await self._hold(stream)
        await stream.write(LAST_EVENT)
        return stream

    async def _hold(self, stream: web.StreamResponse) -> None:
        self._held += 1
        await self._go.wait()
        loop = asyncio.get_running_loop()
        began = loop.time()
        for number in range(1, EVENTS + 1):
            await asyncio.sleep(began + number * EVENT_SECONDS - loop.time())
            await stream.write(EVENT)


@contextlib.contextmanager
def _start_proxy(prefiller_url: str, decoder_url: str) -> Iterator[_Targets]:
    port = free_port()
    command = [sys.executable, "-m", "kvconn", "proxy", f"--port={port}", "--legs=in-turn"]
    command += [f"--prefill={prefiller_url}", f"--decode={decoder_url}"]
    env = os.environ | {"KVCONN_SECRET": os.urandom(16).hex()}
    with (
        tempfile.TemporaryFile("w+") as log,
        subprocess.Popen(command, env=env, stderr=log) as process,
    ):
        try:
            yield _Targets(prefiller_url, decoder_url, f"http://{LOOPBACK}:{port}", process)
        except (aiohttp.ClientError, OSError) as error:
            log.seek(0)
            raise ValueError(f"the run failed: {error!r}\n{log.read()[-2000:]}") from None
        finally:
            process.kill()


async def _measure(deployment: _Targets, calls: int) -> tuple[list[LatencyRow], StreamsRow]:
    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as session:
        async with asyncio.timeout(START_SECONDS):
            while not await _is_ready(session, deployment.proxy_url):
                if deployment.proxy_process.poll() is not None:
                    raise ChildProcessError("the proxy ended")
                await asyncio.sleep(0.1)
        latencies = []
        for kind in _request_kinds():
            latencies.append(await _measure_latency(session, deployment, kind, calls))
        async with asyncio.timeout(STREAMS_SECONDS):
            streams = await _measure_streams(session, deployment)
    return latencies, streams


async def _is_ready(session: aiohttp.ClientSession, proxy_url: str) -> bool:
    """Tell whether the proxy has a healthy engine in each role."""
    with contextlib.suppress(aiohttp.ClientError):
        async with session.get(f"{proxy_url}/health") as reply:
            roles = await reply.json()
            return all(counts["healthy"] for counts in roles.values())
    return False


def _request_kinds() -> Iterator[_RequestKind]:
    def chat(tokens: int) -> dict[str, object]:
        text = " ".join(f"{random.getrandbits(16):x}" for _ in range(tokens))
        return {"messages": [{"role": "user", "content": text}]}

    yield _RequestKind("chat, 32 tokens", CHAT, chat(32))
    yield _RequestKind("chat, 4,096 tokens", CHAT, chat(4096))
    yield _RequestKind("chat, 4,096, streamed", CHAT, chat(4096) | {"stream": True})
    token_ids = random.choices(range(128_000), k=4096)
    yield _RequestKind("4,096 token ids", COMPLETIONS, {"prompt": token_ids})
    yield _RequestKind("chat, 131,072 tokens", CHAT, chat(131_072))


async def _measure_latency(
    session: aiohttp.ClientSession, deployment: _Targets, kind: _RequestKind, calls: int
) -> LatencyRow:
    """Compare a request through the proxy with the same two calls made straight to the engines."""

    async def post(url: str, body: bytes) -> None:
        async with session.post(url + kind.path, data=body, headers=JSON_HEADERS) as reply:
            reply.raise_for_status()
            await reply.read()

    prefill_body = kind.body(stream=False, kv_transfer_params={"do_remote_decode": True})
    decode_body = kind.body(kv_transfer_params=DECODE_PARAMS)
    client_body = kind.body()
    direct_ms = []
    proxy_ms = []
    # The two ways take turns, so that a change in the machine's load affects both alike.
    for number in range(WARM_UP_CALLS + calls):
        began = time.perf_counter()
        await post(deployment.prefiller_url, prefill_body)
        await post(deployment.decoder_url, decode_body)
        between = time.perf_counter()
        await post(deployment.proxy_url, client_body)
        ended = time.perf_counter()
        if number >= WARM_UP_CALLS:
            direct_ms.append((between - began) * 1e3)
            proxy_ms.append((ended - between) * 1e3)

    added_ms = [proxied - direct for direct, proxied in zip(direct_ms, proxy_ms, strict=True)]
    percentiles = statistics.quantiles(added_ms, n=100)  # The first is the 1st percentile.
    return LatencyRow(
        request=kind.name,
        bytes=len(client_body),
        direct_ms=statistics.median(direct_ms),
        proxy_ms=statistics.median(proxy_ms),
        added_ms=percentiles[49],
        added_p99_ms=percentiles[98],
    )


async def _measure_streams(session: aiohttp.ClientSession, deployment: _Targets) -> StreamsRow:
    """Open all the streams and hold them, and then let them all run to their end."""

    async def open_stream(number: int) -> aiohttp.ClientResponse:
        body = {"hold": True, "stream": True, "prompt": f"{number} " * 100}
        reply = await session.post(deployment.proxy_url + COMPLETIONS, json=body)
        reply.raise_for_status()
        return reply

    async def arrives_exactly(reply: aiohttp.ClientResponse) -> bool:
        async with reply:
            return await reply.read() == EVENT * (1 + EVENTS) + LAST_EVENT

    pid = deployment.proxy_process.pid
    idle_bytes = resident_bytes(pid)
    began = time.perf_counter()
    replies = await asyncio.gather(*map(open_stream, range(STREAMS)))
    open_seconds = time.perf_counter() - began
    held_bytes = resident_bytes(pid)

    cpu_before = cpu_seconds(pid)
    began = time.perf_counter()
    async with session.post(f"{deployment.decoder_url}/go") as reply:
        held = int(await reply.text())
    exact = await asyncio.gather(*map(arrives_exactly, replies))
    seconds = time.perf_counter() - began
    cpu_used = cpu_seconds(pid) - cpu_before

    events = STREAMS * EVENTS
    return StreamsRow(
        streams=STREAMS,
        held=held,
        completed=sum(exact),
        open_seconds=open_seconds,
        events_per_s=events / seconds,
        cpu_us_per_event=cpu_used / events * 1e6,
        idle_mib=idle_bytes / MIB,
        held_mib=held_bytes / MIB,
    )


def _table(rows: list[LatencyRow], streams: StreamsRow) -> str:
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
