"""Send K/V and an MLA latent from one GPU to another and back, and compare every bit.

With one GPU, two processes share it. With none, they run on the CPU.
"""

import argparse
import logging
import multiprocessing
import os
import sys
import time
from multiprocessing.connection import Connection

import torch

import kvconn

MODEL = kvconn.model_identity({"layers": 2}, weights="example")
PROMPT = list(range(1000))
BLOCKS = 63


def make_cache(device: str, seed: int) -> kvconn.KVCache:
    """Random bits, so that whatever is not overwritten shows."""
    generator = torch.Generator().manual_seed(seed)

    def noise(*shape: int) -> torch.Tensor:
        bits = torch.randint(-(1 << 15), 1 << 15, shape, dtype=torch.int16, generator=generator)
        return bits.to(device).view(torch.bfloat16)

    packed, latent = noise(2 * BLOCKS, 8, 16, 256), noise(2 * BLOCKS, 16, 576)
    return kvconn.KVCache({"kv": kvconn.Layer.packed_kv(packed), "mla": kvconn.Layer.mla(latent)})


def bits(cache: kvconn.KVCache, blocks: range) -> torch.Tensor:
    kv = kvconn.get_kv(cache, blocks, len(PROMPT))
    return torch.cat([t.view(torch.int16).flatten() for t in (*kv["kv"], kv["mla"])])


def side(first: bool, device: str, backend: str, pipe: Connection) -> None:
    logging.basicConfig(level=logging.INFO, format="%(message)s")
    cache = make_cache(device, seed=int(first))
    own, received = range(BLOCKS), range(2 * BLOCKS - 1, BLOCKS - 1, -1)
    with (
        kvconn.Connector(cache, backend=backend) as rank,
        kvconn.Producer(MODEL, [rank.endpoint]) as producer,
        kvconn.Consumer(MODEL, [rank.endpoint]) as consumer,
    ):

        def send(blocks: range) -> None:
            pipe.send(producer.offer("trip", PROMPT, blocks))
            while not producer.ended():
                time.sleep(0.01)

        def receive() -> None:
            consumer.claim("trip", pipe.recv(), PROMPT)
            rank.bind(kvconn.Step([kvconn.Load("trip", consumer.grant("trip"), received)]))
            rank.clear()
            (result,) = rank.poll(timeout=None)
            consumer.release("trip")
            if result.error:
                sys.exit(result.error)
            way = "back " if first else "there"
            print(f"{way}  {result.nbytes} bytes over {result.backend}", flush=True)

        if first:
            send(own)
            receive()
            if not torch.equal(bits(cache, own), bits(cache, received)):
                sys.exit("the bits differ")
        else:
            receive()
            send(received)


def placements(see_all: bool) -> tuple[str, list[tuple[str, dict[str, str]]]]:
    """What is being done, and each process's device and environment."""
    count = torch.cuda.device_count()
    if count == 0:
        return "two processes on the CPU", [("cpu", {})] * 2
    if count == 1:  # NCCL takes two ranks on one GPU only if they pass for two hosts
        return "two processes on one GPU", [("cuda", {"NCCL_HOSTID": name}) for name in "ab"]
    access = "with" if torch.cuda.can_device_access_peer(0, 1) else "without"
    if see_all:
        return f"two GPUs {access} peer access", [("cuda:0", {}), ("cuda:1", {})]
    ids = os.environ.get("CUDA_VISIBLE_DEVICES", "0,1").split(",")[:2]
    own = [("cuda", {"CUDA_VISIBLE_DEVICES": gpu}) for gpu in ids]
    return f"two GPUs {access} peer access, each process seeing its own", own


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--backend", default="auto", choices=["auto", "shm", "nccl", "tcp"])
    parser.add_argument("--see-all", action="store_true", help="both processes see both GPUs")
    args = parser.parse_args()
    os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
    description, places = placements(args.see_all)
    print(f"using  {description}", flush=True)
    context, processes = multiprocessing.get_context("spawn"), []
    for (device, environment), pipe in zip(places, context.Pipe(), strict=True):
        os.environ.update(environment)
        with pipe:
            work = not processes, device, args.backend, pipe
            processes.append(context.Process(target=side, args=work))
            processes[-1].start()
    for process in processes:
        process.join()
    if any(process.exitcode for process in processes):
        sys.exit("the round trip failed")
    print("exact  every bit came back")
