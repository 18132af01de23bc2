"""What a lookup costs in S3, where each key takes a request, and each request takes 30 ms."""

from contextlib import ExitStack
from types import SimpleNamespace

import pytest

from kvconn import Load
from kvconn.errors import Cause
from kvconn.store.backends.base import name_of
from kvconn.store.keys import CHUNK_TOKENS, head_shards
from tests.helpers.caches import Geometry
from tests.helpers.store.engines import Engine, prompt
from tests.helpers.store.s3_servers import BUCKET, S3Relay, store_url

pytestmark = pytest.mark.slow

TOKENS = 32768
SHARDS = 8
PROMPT = prompt(TOKENS)
CACHE = Geometry(heads=SHARDS, widths=(2, 2), layers=("a",), block_size=16, blocks=TOKENS // 16)
OPTIONS = {"backend": "store", "timeout": "1min", "lease": "5min"}


def save(engine, tokens):
    """Save whatever the cache holds as the KV of a prompt that has been looked up."""
    saved = engine.prefixes.save("r", range(CACHE.blocks), tokens)
    engine.start(saves=[saved])
    (result,) = engine.ranks[0].poll_saves(300)
    assert not result.failure
    engine.prefixes.report(result)
    engine.prefixes.ended()
    return saved


@pytest.fixture(scope="module")
def stored():
    """A store with all 1,024 entries of PROMPT, and an engine that reaches it through a relay."""
    with ExitStack() as stack:
        relay = stack.enter_context(S3Relay(latency=0.03))
        with Engine([CACHE], store=store_url(relay.server.port, relay.prefix), **OPTIONS) as writer:
            writer.find(PROMPT)
            prefix = save(writer, TOKENS).prefix
        engine = stack.enter_context(Engine([CACHE], store=relay.url, **OPTIONS))
        assert engine.find(PROMPT[:CHUNK_TOKENS]) == CHUNK_TOKENS  # It has now connected.
        yield SimpleNamespace(relay=relay, engine=engine, prefix=prefix)


@pytest.mark.parametrize(
    ("shared_tokens", "max_rounds", "max_requests"),
    [(TOKENS, 2, 65), (77 * CHUNK_TOKENS + 100, 4, 120), (0, 1, 25)],
)
def test_a_long_prompt_takes_few_rounds_and_few_requests(
    stored, monkeypatch, shared_tokens, max_rounds, max_requests
):
    from kvconn.store.backends.s3 import PARALLEL_REQUESTS, S3Store

    rounds = []
    find = S3Store.find

    def counting_find(self, keys, access_times):
        rounds.extend(range(0, len(keys), PARALLEL_REQUESTS))
        return find(self, keys, access_times)

    monkeypatch.setattr(S3Store, "find", counting_find)
    stored.relay.requests.clear()
    tokens = PROMPT[:shared_tokens] + prompt(TOKENS - shared_tokens, seed=1)
    assert stored.engine.find(tokens) == shared_tokens - shared_tokens % CHUNK_TOKENS
    assert 0 < len(rounds) <= max_rounds
    assert 0 < len(stored.relay.requests) <= max_requests


def test_a_gap_that_a_lookup_overlooks_fails_one_load_and_is_then_filled(stored):
    relay = stored.relay
    engine = stored.engine
    tokens = 8 * CHUNK_TOKENS
    shard = head_shards(CACHE.build(0, "cpu")[0].spec)[3]
    name = f"{relay.prefix}/{name_of(stored.prefix.key(5, shard.digest))}"
    relay.server.admin.delete_object(Bucket=BUCKET, Key=name)

    def load():
        assert engine.find(PROMPT[:tokens]) == tokens
        engine.start(loads=[Load("r", engine.prefixes.grant("r"), range(CACHE.blocks))])
        (result,) = engine.finish("poll")
        return result

    assert load().failure.cause == Cause.EVICTED
    relay.requests.clear()
    save(engine, tokens)
    assert relay.count("PUT") == 1
    assert not load().failure
