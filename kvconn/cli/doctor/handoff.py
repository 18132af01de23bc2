"""A real hand-off of random bytes: which back end it takes, how fast, and whether it is exact."""

import os
import statistics
import time
from collections.abc import Callable, Iterator

from kvconn.cli.child import Child, ChildError
from kvconn.cli.doctor.findings import FAIL, NOTE, OK, WARN, Finding, failure
from kvconn.cli.doctor.gpus import MEMORY_FIX, is_out_of_memory
from kvconn.cli.doctor.isolation import SECONDS
from kvconn.cli.doctor.settings import Settings
from kvconn.cli.doctor.sides import TOKENS, Decoder, Prefiller

CHECK = "hand-off"
RUNS = 5  # after the first, which connects
ENOUGH_SECONDS = 5
RING_FIX = 'Use GPUs with peer access, or accept the slower way with "map_gpu":false.'
FAILED_FIX = "Mend the cause; where one back end is forced, try --backend auto."


def check_here(settings: Settings, gpus: int) -> Iterator[Finding]:
    """Between two processes that each see one GPU, as engines do."""
    settings = settings.without("host", "ports")  # running engines may hold the ports
    ids = os.environ.get("CUDA_VISIBLE_DEVICES", "0,1").split(",")
    envs = [{"NCCL_SOCKET_IFNAME": "lo"}, {"NCCL_SOCKET_IFNAME": "lo"}]
    for side, env in enumerate(envs):
        if gpus > 1:
            env["CUDA_VISIBLE_DEVICES"] = ids[side].strip()
        elif gpus:
            env["NCCL_HOSTID"] = f"kvconn-doctor-{os.getpid()}-{side}"
    if gpus == 1 and settings.options.backend == "nccl":
        text = "NCCL takes two ranks on one GPU only if they pass for two hosts, as these do"
        yield Finding(CHECK, NOTE, text, "Give each engine its own NCCL_HOSTID.")
    where = ["on the CPU", "on one GPU", "on the first two GPUs"][min(gpus, 2)]
    try:
        with Child(Prefiller, settings, envs[0]) as source, Child(Decoder, settings, envs[1]) as to:
            digest = source.call("digest", timeout=SECONDS)
            yield from measure(
                to, lambda: source.call("offer", timeout=SECONDS), digest, f"two engines {where}"
            )
            source.call("close", timeout=SECONDS)
    except ChildError as error:
        yield failed(error)


def measure(decoder: Child, offer: Callable[[], str], digest: bytes, who: str) -> Iterator[Finding]:
    runs: list[float] = []
    deadline = float("inf")
    while len(runs) < 2 or (len(runs) <= RUNS and time.monotonic() < deadline):
        decoder.call("poison", timeout=SECONDS)
        result, seconds = decoder.call("load", offer(), timeout=SECONDS)
        if decoder.call("digest", timeout=SECONDS) != digest:
            text = f"the bytes that came over {result.backend} are not those that were sent"
            yield Finding(CHECK, FAIL, text, "Do not serve over this back end; report the fault.")
            return
        runs.append(seconds)
        deadline = min(deadline, time.monotonic() + ENOUGH_SECONDS)
    why, slow = decoder.call("choice", timeout=SECONDS)
    decoder.call("close", timeout=SECONDS)
    yield Finding("back end", WARN if slow else OK, f"{who} use {why}", RING_FIX * slow)
    seconds = statistics.median(runs[1:])
    ms, gbps = round(seconds * 1e3, 3), round(result.nbytes / seconds / 1e9, 3)
    text = f"{result.nbytes >> 20} MiB, {TOKENS} tokens of Llama-3-8B, in {ms:.2f} ms"
    facts = {"backend": result.backend, "bytes": result.nbytes, "ms": ms, "gbps": gbps}
    yield Finding(CHECK, OK, f"{text} ({gbps:.3g} GB/s); every byte matches", facts=facts)


def failed(error: Exception) -> Finding:
    if is_out_of_memory(error):
        return Finding(CHECK, FAIL, "a GPU has no room for the trial", MEMORY_FIX)
    return failure(CHECK, error, FAILED_FIX)
