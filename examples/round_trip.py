"""Send K/V and an MLA latent from one GPU to another and back, and compare every bit.

With one GPU, two processes share it. With none, they run on the CPU. On GPUs, the trip is made
with the caches in plain memory, and again in VMM memory, which vLLM uses by default.
"""

import argparse
import logging
import multiprocessing
import os
import sys
import time
from multiprocessing.connection import Connection
from typing import NamedTuple

import torch

import kvconn

MODEL = kvconn.model_identity({"layers": 2}, weights="example")
PROMPT = list(range(1000))
PROMPT_BLOCKS = 63
# Each cache has room for the prompt twice: for its own, and for what it receives.
OWN_BLOCKS = list(range(PROMPT_BLOCKS))
RECEIVED_BLOCKS = list(reversed(range(PROMPT_BLOCKS, 2 * PROMPT_BLOCKS)))

# The settings under which torch allocates each kind of GPU memory.
ALLOCATORS = {"plain": "expandable_segments:False", "VMM": "expandable_segments:True"}


class Placement(NamedTuple):
    """Where one of the two processes runs."""

    device: str
    environment: dict[str, str]


def make_cache(device: str, seed: int) -> kvconn.KVCache:
    """Fill a cache with random bits, so that any that a load fails to overwrite will show."""
    generator = torch.Generator().manual_seed(seed)

    def noise(*shape: int) -> torch.Tensor:
        bits = torch.randint(-(1 << 15), 1 << 15, shape, dtype=torch.int16, generator=generator)
        return bits.to(device).view(torch.bfloat16)

    packed = noise(2 * PROMPT_BLOCKS, 8, 16, 256)
    latent = noise(2 * PROMPT_BLOCKS, 16, 576)
    return kvconn.KVCache({"kv": kvconn.Layer.packed_kv(packed), "mla": kvconn.Layer.mla(latent)})


def prompt_bits(cache: kvconn.KVCache, blocks: list[int]) -> torch.Tensor:
    """Return the prompt's KV as integers, since NaNs would never compare equal."""
    kv = kvconn.get_kv(cache, blocks, len(PROMPT))
    keys, values = kv["kv"]
    return torch.cat([part.view(torch.int16).flatten() for part in (keys, values, kv["mla"])])


def run_side(starts: bool, device: str, backend: str, pipe: Connection) -> None:
    """Be one end of the trip. The tickets travel through `pipe`, as they would through a router."""
    logging.basicConfig(level=logging.INFO, format="%(message)s")
    cache = make_cache(device, seed=int(starts))
    with (
        kvconn.Connector(cache, backend=backend) as connector,
        kvconn.Producer(MODEL, [connector.endpoint]) as producer,
        kvconn.Consumer(MODEL, [connector.endpoint]) as consumer,
    ):

        def send(blocks: list[int]) -> None:
            pipe.send(producer.offer("trip", PROMPT, blocks))
            while not producer.ended():
                time.sleep(0.01)

        def receive(direction: str) -> None:
            consumer.claim("trip", pipe.recv(), PROMPT)
            load = kvconn.Load("trip", consumer.grant("trip"), RECEIVED_BLOCKS)
            connector.bind(kvconn.Step([load]))
            connector.start_loads()
            connector.clear()
            (result,) = connector.poll(timeout=None)
            consumer.release("trip")
            if result.error:
                sys.exit(result.error)
            print(f"{direction:<7}{result.nbytes} bytes over {result.backend}", flush=True)

        if starts:
            send(OWN_BLOCKS)
            receive("back")
            if not torch.equal(prompt_bits(cache, OWN_BLOCKS), prompt_bits(cache, RECEIVED_BLOCKS)):
                sys.exit("the bits differ")
        else:
            receive("there")
            send(RECEIVED_BLOCKS)


def choose_placements(see_all: bool) -> tuple[str, list[Placement]]:
    """Return a description of the hardware that is used, and each process's placement on it."""
    gpus = torch.cuda.device_count()
    if gpus == 0:
        return "two processes on the CPU", [Placement("cpu", {}), Placement("cpu", {})]
    if gpus == 1:
        # NCCL accepts two ranks on one GPU only if they seem to be on two hosts.
        placements = [Placement("cuda", {"NCCL_HOSTID": name}) for name in ("a", "b")]
        return "two processes on one GPU", placements
    access = "with" if torch.cuda.can_device_access_peer(0, 1) else "without"
    if see_all:
        return f"two GPUs {access} peer access", [Placement("cuda:0", {}), Placement("cuda:1", {})]
    visible = os.environ.get("CUDA_VISIBLE_DEVICES", "0,1").split(",")
    placements = [Placement("cuda", {"CUDA_VISIBLE_DEVICES": gpu}) for gpu in visible[:2]]
    return f"two GPUs {access} peer access, each process seeing its own", placements


def run_trip(placements: list[Placement], backend: str) -> None:
    context = multiprocessing.get_context("spawn")
    processes = []
    for placement, pipe in zip(placements, context.Pipe(), strict=True):
        os.environ.update(placement.environment)  # The new process inherits it.
        starts = not processes
        arguments = (starts, placement.device, backend, pipe)
        process = context.Process(target=run_side, args=arguments)
        process.start()
        processes.append(process)
        pipe.close()  # Then each side notices if the other dies.
    for process in processes:
        process.join()
    if any(process.exitcode for process in processes):
        sys.exit("the round trip failed")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--backend", default="auto", choices=["auto", "shm", "nccl", "tcp"])
    parser.add_argument("--see-all", action="store_true", help="both processes see both GPUs")
    args = parser.parse_args()

    os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
    description, placements = choose_placements(args.see_all)
    print(f"using  {description}", flush=True)

    # Only shm reads a cache in place, so the kind of memory matters to no other transport.
    if placements[0].device != "cpu" and args.backend in ("auto", "shm"):
        for memory, allocator in ALLOCATORS.items():
            print(f"memory {memory}", flush=True)
            os.environ["PYTORCH_CUDA_ALLOC_CONF"] = allocator
            run_trip(placements, args.backend)
    else:
        run_trip(placements, args.backend)
    print("exact  every bit came back")


if __name__ == "__main__":
    main()
