"""Save a prompt's KV from one cache, and load it into one of another block size, with no engine."""

import tempfile

import torch

import kvconn

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
MODEL = kvconn.model_identity({"layers": 1}, weights="example")
PROMPT = list(range(320))
KV = {"attention": (torch.randn(320, 2, 64), torch.randn(320, 2, 64))}  # Keys, and values.


def make_cache(block_size: int) -> kvconn.KVCache:
    packed = torch.zeros(20, 2, block_size, 128, device=DEVICE)  # [block, head, token, K then V]
    return kvconn.KVCache({"attention": kvconn.Layer.packed_kv(packed)})


def save(store: str) -> None:
    cache = make_cache(block_size=16)
    blocks = range(20)
    with (
        kvconn.Connector(cache, serve=False, store=store) as connector,
        kvconn.Prefixes(MODEL, [connector.endpoint], store=store) as prefixes,
    ):
        # The lookup comes first, so that only what the store lacks is saved.
        prefixes.look_up("request", PROMPT)
        step = kvconn.Step(saves=[prefixes.save("request", blocks, len(PROMPT))])

        connector.bind(step)
        kvconn.put_kv(cache, blocks, KV)  # An engine would run its model here.
        connector.start_saves()
        connector.clear()
        (result,) = connector.poll_saves(timeout=30)

        prefixes.report(result)
        # The blocks must stay as they are until `ended` names the request.
        ((_, error),) = prefixes.ended()
    if error:
        raise SystemExit(error)


def load(store: str) -> None:
    cache = make_cache(block_size=64)
    blocks = [9, 3, 5, 0, 1]
    longer_prompt = [*PROMPT, 7, 7, 7]
    with (
        kvconn.Connector(cache, serve=False, store=store) as connector,
        kvconn.Prefixes(MODEL, [connector.endpoint], store=store) as prefixes,
    ):
        prefixes.look_up("request", longer_prompt)
        grant = prefixes.grant("request")  # It covers the longest prefix that the store has.
        step = kvconn.Step([kvconn.Load("request", grant, blocks)])

        connector.bind(step)
        connector.start_loads()
        connector.clear()
        (result,) = connector.poll(timeout=30)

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
