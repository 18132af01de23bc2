"""`kvconn bench --store`, on stores that hold someone's entries."""

import json
from contextlib import ExitStack, closing

import pytest

from kvconn.cli.bench.given_store import measure_given_store, read_stores
from kvconn.cli.bench.sample import SOURCE_SEED, Sample
from kvconn.cli.bench.shapes import SHAPES
from tests.helpers.commands import run_python
from tests.helpers.store.contract import Client, random_entries, sizes_of
from tests.helpers.store.places import place


@pytest.mark.slow
def test_each_store_is_timed_against_plain_reads_and_left_as_it_was(tmp_path):
    entries = random_entries("theirs", [1000, 2000])
    with ExitStack() as stack:
        places = [stack.enter_context(place(kind, tmp_path)) for kind in ("file", "redis", "s3")]
        clients = [stack.enter_context(closing(Client(**options))) for options, _ in places]
        for client in clients:
            client.put(entries)
        files = set(tmp_path.rglob("*"))
        flags = [f"--store={options['store']}" for options, _ in places]
        flags += ["--tokens=64", "--repeat=1", "--json"]
        rows = json.loads(run_python("-m", "kvconn", "bench", *flags))

        assert [client.sizes() for client in clients] == [sizes_of(entries)] * 3
        assert set(tmp_path.rglob("*")) == files
        _, relay = places[-1]
        assert len(relay.server.names(relay.prefix)) == len(entries)

    on_tmpfs = bool(clients[0].store.direct)
    folder_rows = [("tmpfs", "load")] if on_tmpfs else [("disk", "load"), ("disk", "cold load")]
    measured = [(row["backend"], row["measure"]) for row in rows]
    assert measured == [*folder_rows, ("redis", "load"), ("s3", "load")]
    for row in rows:
        assert row["exact"]
        if row["backend"] != "tmpfs":
            assert row["target_gbps"] == pytest.approx(0.7 * row["limit_gbps"], abs=0.001)


def test_a_redis_that_would_evict_is_refused(tmp_path):
    source = Sample(SHAPES["llama-8b"], 64, "cpu", SOURCE_SEED)
    with place("redis", tmp_path) as (options, server):
        server.admin.config_set("maxmemory", "10mb")
        server.admin.config_set("maxmemory-policy", "allkeys-lru")
        (store,) = read_stores([options["store"]])
        with pytest.raises(ValueError, match="would have to evict entries to take 8 MiB"):
            measure_given_store(source, 1, store)
        assert server.admin.dbsize() == 0
