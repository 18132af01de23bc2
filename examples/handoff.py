"""Hand one request's KV from a prefiller process to a decoder process, with no engine."""

import multiprocessing
import time

import torch

import kvconn

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
MODEL = kvconn.model_identity({"layers": 2}, weights="example")
PROMPT = list(range(40))


def make_cache() -> kvconn.KVCache:
    """One layer of ordinary K/V and one MLA layer, each with 8 blocks of 16 tokens."""
    packed, latent = torch.zeros(8, 2, 16, 128), torch.zeros(8, 16, 576)
    layers = {
        "attention": kvconn.Layer.packed_kv(packed.to(DEVICE)),
        "mla": kvconn.Layer.mla(latent.to(DEVICE)),
    }
    return kvconn.KVCache(layers)


def make_kv() -> dict:
    torch.manual_seed(0)
    k, v, latent = torch.randn(40, 2, 64), torch.randn(40, 2, 64), torch.randn(40, 576)
    return {"attention": (k, v), "mla": latent}


def prefill(tickets: multiprocessing.Queue) -> None:
    cache, blocks = make_cache(), [5, 1, 3]
    with kvconn.Connector(cache) as rank, kvconn.Producer(MODEL, [rank.endpoint]) as producer:
        kvconn.put_kv(cache, blocks, make_kv())
        tickets.put(producer.offer("request", PROMPT, blocks))
        while not producer.ended():  # until then, the blocks must stay as they are
            time.sleep(0.01)


def decode(ticket: str) -> None:
    cache, blocks = make_cache(), [0, 7, 2]
    with kvconn.Connector(cache) as rank, kvconn.Consumer(MODEL, [rank.endpoint]) as consumer:
        consumer.claim("request", ticket, PROMPT)
        grant = consumer.grant("request")  # raises TransferError for a miss
        rank.bind(kvconn.Step([kvconn.Load("request", grant, blocks)]))
        rank.start_loads()
        rank.clear()
        (result,) = rank.poll(timeout=30)
        consumer.release("request")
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
