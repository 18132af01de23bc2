"""Hand one request's KV from a prefiller process to a decoder process, with no engine."""

import multiprocessing
import time

import torch

import kvconn

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
MODEL = kvconn.model_identity({"layers": 2}, weights="example")
PROMPT = list(range(40))


def make_cache() -> kvconn.KVCache:
    """Make one layer of ordinary K/V and one MLA layer, each with 8 blocks of 16 tokens."""
    packed = torch.zeros(8, 2, 16, 128, device=DEVICE)  # [block, head, token, K then V]
    latent = torch.zeros(8, 16, 576, device=DEVICE)  # [block, token, latent]
    layers = {"attention": kvconn.Layer.packed_kv(packed), "mla": kvconn.Layer.mla(latent)}
    return kvconn.KVCache(layers)


def make_kv() -> dict:
    """Stand in for a model. Both processes get the same numbers, so the decoder can check them."""
    torch.manual_seed(0)
    keys = torch.randn(len(PROMPT), 2, 64)
    values = torch.randn(len(PROMPT), 2, 64)
    latent = torch.randn(len(PROMPT), 576)
    return {"attention": (keys, values), "mla": latent}


def prefill(tickets: multiprocessing.Queue) -> None:
    cache = make_cache()
    blocks = [5, 1, 3]
    with (
        kvconn.Connector(cache) as connector,
        kvconn.Producer(MODEL, [connector.endpoint]) as producer,
    ):
        kvconn.put_kv(cache, blocks, make_kv())
        ticket = producer.offer("request", PROMPT, blocks)
        tickets.put(ticket)
        # The blocks must stay as they are until the lease has ended.
        while not producer.ended():
            time.sleep(0.01)


def decode(ticket: str) -> None:
    cache = make_cache()
    blocks = [0, 7, 2]
    with (
        kvconn.Connector(cache) as connector,
        kvconn.Consumer(MODEL, [connector.endpoint]) as consumer,
    ):
        # An engine's scheduler does this part. For a miss, `grant` raises TransferError.
        consumer.claim("request", ticket, PROMPT)
        grant = consumer.grant("request")
        step = kvconn.Step([kvconn.Load("request", grant, blocks)])

        # Each of its ranks does this part.
        connector.bind(step)
        connector.start_loads()
        connector.clear()
        (result,) = connector.poll(timeout=30)

        consumer.release("request")  # This ends the lease.
    if result.error:
        raise SystemExit(result.error)
    received = kvconn.get_kv(cache, blocks, len(PROMPT))
    torch.testing.assert_close(received, make_kv(), rtol=0, atol=0, check_device=False)
    print(f"{result.nbytes} bytes arrived exactly, over {result.backend}")


if __name__ == "__main__":
    context = multiprocessing.get_context("spawn")
    tickets = context.Queue()
    prefiller = context.Process(target=prefill, args=(tickets,))
    prefiller.start()
    decode(tickets.get(timeout=120))
    prefiller.join()
