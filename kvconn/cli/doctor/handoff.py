"""A real hand-off of random bytes: which transport it takes, how fast, and whether it is exact.

The prefiller and the decoder each run in a child process, with the engines' options.
"""

import hashlib
import math
import os
import secrets
import statistics
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace

from kvconn.cli.bench.report import to_gbps
from kvconn.cli.bench.sample import Sample
from kvconn.cli.bench.shapes import SHAPES
from kvconn.cli.child import Child, ChildError, print_to_stderr
from kvconn.cli.doctor.local import GPU_MEMORY_FIX, is_cuda_out_of_memory
from kvconn.cli.doctor.report import CHECK_SECONDS, FAIL, NOTE, OK, WARN, Finding, from_error
from kvconn.cli.doctor.settings import Settings
from kvconn.cli.harness import Decoder, Prefiller, TimedLoad, new_request_id
from kvconn.handoff.protocol.tickets import Ticket
from kvconn.handoff.transports.registry import Choice
from kvconn.net.wire import read_signed

CHECK = "hand-off"

# Doctors of different releases hand off to each other, so these four must not change.
MODEL = {"weights": "kvconn doctor"}
SHAPE = SHAPES["llama-8b"]
TOKENS = 256  # They make 32 MiB of KV, in a cache of 64 MiB.
PROMPT = list(range(TOKENS))

# The first load connects, and is not timed. On a slow link, the rest stop after ENOUGH_SECONDS.
MIN_LOADS = 2
MAX_LOADS = 6
ENOUGH_SECONDS = 5

RING_FIX = 'Use GPUs with peer access, or accept the slower way with "map_gpu":false.'
UCX_TCP_FIX = 'Unset UCX_TLS and UCX_PROTOS. Without RDMA at both ends, use "backend":"tcp".'
FAILURE_FIX = "Fix the cause; where one transport is forced, try --backend auto."


class DoctorSide:
    """What both child processes have: a cache of random bytes that holds one request."""

    def __init__(self, settings: Settings, env: Mapping[str, str]) -> None:
        print_to_stderr()
        os.environ.update(env)  # This must come before CUDA starts.
        self.sample = Sample(SHAPE, TOKENS, settings.device or "cpu", secrets.randbits(32))

    def digest(self) -> bytes:
        """Hash the request's KV. Two hosts may not draw the same numbers from the same seed."""
        pages = self.sample.pages.cpu()[:, self.sample.blocks]
        return hashlib.sha256(pages.contiguous().numpy().data).digest()


class DoctorPrefiller(DoctorSide):
    def __init__(self, settings: Settings, env: Mapping[str, str]) -> None:
        super().__init__(settings, env)
        self._options = settings.options
        self._prefiller = Prefiller(self.sample.cache, MODEL, settings.options)

    def offer(self) -> str:
        self._prefiller.producer.ended()  # The Producer keeps ended leases until it is asked.
        return self._prefiller.offer(new_request_id(), PROMPT, self.sample.blocks, written=True)

    def addresses(self) -> list[str]:
        """Return every `ip:port` that a decoder is told to dial."""
        rank_addresses = self._prefiller.connector.endpoint.addresses.values()
        tcp_addresses = {address.partition("@")[2] for address in rank_addresses}
        tcp_addresses.discard("")  # That is the shm transport's Unix socket.
        ticket = read_signed(self._options.secret, Ticket, self.offer())
        return [*tcp_addresses, ticket.address.removeprefix("tcp://")]

    def close(self) -> None:
        self._prefiller.close()


class DoctorDecoder(DoctorSide):
    def __init__(self, settings: Settings, env: Mapping[str, str]) -> None:
        super().__init__(settings, env)
        self._decoder = Decoder(self.sample.cache, MODEL, settings.options)

    def poison(self) -> None:
        self.sample.poison()

    def load(self, ticket: str) -> TimedLoad:
        return self._decoder.load(ticket, PROMPT, self.sample.blocks)

    def choice(self) -> Choice:
        """Return the transport that the last load used, and the reasons for it."""
        return self._decoder.connector.transports.choices[-1]

    def close(self) -> None:
        self._decoder.close()


def check_local_hand_off(settings: Settings, gpus: int) -> Iterator[Finding]:
    """Hand off between two processes of this host."""
    # Running engines may hold the ports, so this pair takes any that are free on loopback.
    # Only nixl keeps its host, without which it would not use RDMA.
    host = settings.options.host if settings.options.backend == "nixl" else None
    settings = settings._replace(options=replace(settings.options, host=host, ports=None))
    if gpus == 1 and settings.options.backend == "nccl":
        text = "NCCL takes two ranks on one GPU only if they pass for two hosts, as these do"
        yield Finding(CHECK, NOTE, text, "Give each engine its own NCCL_HOSTID.")
    where = {0: "on the CPU", 1: "on one GPU"}.get(gpus, "on the first two GPUs")
    try:
        with (
            Child(DoctorPrefiller, settings, environment(0, gpus)) as prefiller,
            Child(DoctorDecoder, settings, environment(1, gpus)) as decoder,
        ):

            def offer() -> str:
                return prefiller.call("offer", timeout=CHECK_SECONDS)

            digest = prefiller.call("digest", timeout=CHECK_SECONDS)
            yield from measure(decoder, offer, digest, subject=f"two engines {where}")
            prefiller.call("close", timeout=CHECK_SECONDS)
    except ChildError as error:
        yield describe_failure(error)


def check_encryption(settings: Settings, gpus: int) -> Iterator[Finding]:
    """Hand off over encrypted tcp, as between hosts. Engines on one host would not try it."""
    if not settings.options.encrypt or settings.options.backend == "tcp":
        return
    over_tcp = settings._replace(options=replace(settings.options, backend="tcp"))
    *_, outcome = check_local_hand_off(over_tcp, gpus)
    text = f"over tcp with TLS 1.3, as between hosts: {outcome.text}"
    yield outcome._replace(check="encrypt", text=text)


def environment(side: int, gpus: int) -> dict[str, str]:
    """Let each side see one GPU, as an engine does. With several GPUs, side i sees GPU i."""
    env = {"NCCL_SOCKET_IFNAME": "lo"}
    if gpus > 1:
        visible = os.environ.get("CUDA_VISIBLE_DEVICES")
        env["CUDA_VISIBLE_DEVICES"] = visible.split(",")[side].strip() if visible else str(side)
    elif gpus == 1:
        # NCCL accepts two ranks on one GPU only if they seem to be on two hosts.
        env["NCCL_HOSTID"] = f"kvconn-doctor-{os.getpid()}-{side}"
    return env


def measure(
    decoder: Child, offer: Callable[[], str], digest: bytes, subject: str
) -> Iterator[Finding]:
    """Have a DoctorDecoder load tickets from `offer`, and compare each load with `digest`.

    `subject` begins the sentence that names the transport.
    """
    loads: list[TimedLoad] = []
    deadline = math.inf
    while len(loads) < MAX_LOADS:
        decoder.call("poison", timeout=CHECK_SECONDS)
        load: TimedLoad = decoder.call("load", offer(), timeout=CHECK_SECONDS)
        if decoder.call("digest", timeout=CHECK_SECONDS) != digest:
            text = f"the bytes that came over {load.result.backend} are not those that were sent"
            yield Finding(CHECK, FAIL, text, "Do not serve over this transport; report the fault.")
            return
        loads.append(load)
        if len(loads) == 1:
            deadline = time.monotonic() + ENOUGH_SECONDS
        if len(loads) >= MIN_LOADS and time.monotonic() >= deadline:
            break
    choice: Choice = decoder.call("choice", timeout=CHECK_SECONDS)
    decoder.call("close", timeout=CHECK_SECONDS)
    yield _describe_choice(choice, subject)
    yield _describe_speed(loads[1:])


def _describe_choice(choice: Choice, subject: str) -> Finding:
    text = f"{subject} use {choice.describe()}"
    if choice.slow:
        fix = UCX_TCP_FIX if choice.transport == "nixl" else RING_FIX
        return Finding("back end", WARN, text, fix)
    return Finding("back end", OK, text)


def _describe_speed(loads: list[TimedLoad]) -> Finding:
    result = loads[-1].result
    seconds = statistics.median(load.seconds for load in loads)
    ms = round(seconds * 1e3, 3)
    gbps = to_gbps(result.nbytes, seconds)
    text = (
        f"{result.nbytes >> 20} MiB, {TOKENS} tokens of Llama-3-8B, in {ms:.2f} ms "
        f"({gbps:.3g} GB/s); every byte matches"
    )
    facts = {"backend": result.backend, "bytes": result.nbytes, "ms": ms, "gbps": gbps}
    return Finding(CHECK, OK, text, facts=facts)


def describe_failure(error: Exception, check: str = CHECK) -> Finding:
    if is_cuda_out_of_memory(error):
        return Finding(check, FAIL, "a GPU has no room for the trial", GPU_MEMORY_FIX)
    return from_error(check, error, FAILURE_FIX)
