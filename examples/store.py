"""Save a prompt's KV from one cache, and load it into one of another block size, with no engine."""

import tempfile

import torch

import kvconn

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
MODEL = kvconn.model_identity({"layers": 1}, weights="example")
PROMPT = list(range(320))
KV = {"attention": (torch.randn(320, 2, 64), torch.randn(320, 2, 64))}


def make_cache(block_size: int) -> kvconn.KVCache:
    packed = torch.zeros(20, 2, block_size, 128, device=DEVICE)
    return kvconn.KVCache({"attention": kvconn.Layer.packed_kv(packed)})


def save(store: str) -> None:
    cache, blocks = make_cache(16), range(20)
    with (
        kvconn.Connector(cache, serve=False, store=store) as rank,
        kvconn.Prefixes(MODEL, [rank.endpoint], store=store) as prefixes,
    ):
        prefixes.look_up("request", PROMPT)
        rank.bind(kvconn.Step(saves=[prefixes.save("request", blocks, len(PROMPT))]))
        kvconn.put_kv(cache, blocks, KV)  # where an engine would run its model
        rank.start_saves()
        rank.clear()
        prefixes.report(*rank.poll_saves(timeout=30))
        ((_, error),) = prefixes.ended()  # until now, the blocks had to stay as they were
    if error:
        raise SystemExit(error)


def load(store: str) -> None:
    cache, blocks = make_cache(64), [9, 3, 5, 0, 1]
    with (
        kvconn.Connector(cache, serve=False, store=store) as rank,
        kvconn.Prefixes(MODEL, [rank.endpoint], store=store) as prefixes,
    ):
        prefixes.look_up("request", [*PROMPT, 7, 7, 7])
        grant = prefixes.grant("request")
        rank.bind(kvconn.Step([kvconn.Load("request", grant, blocks)]))
        rank.start_loads()
        rank.clear()
        (result,) = rank.poll(timeout=30)
        prefixes.report(result)
    if result.error:
        raise SystemExit(result.error)
    loaded = kvconn.get_kv(cache, blocks, grant.tokens)
    torch.testing.assert_close(loaded, KV, rtol=0, atol=0, check_device=False)
    print(f"{result.nbytes} bytes arrived exactly, over {result.backend}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        save(f"file://{folder}")
        load(f"file://{folder}")
