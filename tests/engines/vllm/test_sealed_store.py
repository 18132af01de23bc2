"""A real engine whose store is sealed, and has a time to live."""

import pytest

from tests.helpers.models import random_prompt
from tests.helpers.store.sealing import HOUR, VERSION_OFFSET, sealing
from tests.helpers.vllm.fleets import Fleet, warnings

pytestmark = pytest.mark.engine


def test_an_engine_loads_sealed_entries_from_redis_and_computes_forged_ones(tmp_path):
    prompt = random_prompt(520, "sealed")
    with Fleet("redis", "llama", tmp_path) as fleet:
        redis = fleet.server
        options = sealing(tmp_path) | {"store_ttl": "1h", "store_answers": False}
        engine = fleet.start("engine", "kv_both", **options).wait_ready()
        fleet.ask(engine, prompt, 0)
        fleet.ask(engine, prompt, 512)
        assert not warnings(engine)

        names = redis.call("KEYS", "*")
        assert names
        for name in names:
            assert redis.call("GETRANGE", name, VERSION_OFFSET, VERSION_OFFSET) == b"\x02"
            assert 0 < redis.call("TTL", name) <= HOUR
            redis.call("SETRANGE", name, 1000, b"forged KV")
        fleet.pair(engine, engine).judge(prompt, engine.decode(prompt, None))
        (warning,) = warnings(engine)
        assert "fails authentication" in warning
