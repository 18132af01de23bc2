"""SGLang's real host pools with several tiers, S3, sealed entries and a time to live."""

import os

import pytest
import torch

from tests.helpers.sglang import NEEDS_SGLANG

pytest.importorskip("sglang", reason=NEEDS_SGLANG)

from kvconn.store.backends import sweeper
from tests.helpers.peers import until
from tests.helpers.sglang.pools import fill_randomly, make_pool, page_digests, page_keys, slots
from tests.helpers.store.engines import contents, entry_files, flip, warnings
from tests.helpers.store.places import frozen, place
from tests.helpers.store.sealing import HOUR, OTHER_SECRET, Clock, sealing

KEYS = page_keys(4)


@pytest.fixture
def near(tmpfs):
    return tmpfs / os.urandom(4).hex()


@pytest.fixture
def far(tmp_path):
    return tmp_path / "far"


def store(*tiers):
    """Return the option `store` for folders and URLs."""
    return {"store": [tier if isinstance(tier, str) else f"file://{tier}" for tier in tiers]}


def save(backend, pool, pages=range(4)):
    return backend.batch_set_v1([KEYS[page] for page in pages], slots(pool, pages))


def assert_loads(backend, dest, source):
    """Assert that the four pages arrive exactly, over random bytes, and that no other changes."""
    fill_randomly(dest)
    before = page_digests(dest)
    assert backend.batch_exists([*KEYS, "absent"]) == 4
    assert all(backend.batch_get_v1(KEYS, slots(dest, range(4))))
    assert page_digests(dest) == page_digests(source)[:4] + before[4:]


def store_warnings(caplog):
    return [warning for warning in warnings(caplog) if "is degraded" in warning]


def pools(shape="mla"):
    return make_pool(shape, pages=5), make_pool(shape, pages=5)


@pytest.mark.parametrize(("shape", "entries"), [("mla", 4), ("mha", 4), ("deepseek-v3", 8)])
def test_a_save_reaches_the_far_tier_and_a_far_hit_fills_the_near_one(
    attach, near, far, tmp_path, shape, entries
):
    source, dest = pools(shape)
    assert all(save(attach(source, store(tmp_path / "the writer's", far)), source))
    until(lambda: len(entry_files(far)) == entries)
    assert_loads(attach(dest, store(near, far)), dest, source)
    until(lambda: len(entry_files(near)) == entries)
    assert_loads(attach(dest, store(near)), dest, source)


def test_a_prefix_is_found_across_tiers(attach, near, far):
    source, dest = pools()
    save(attach(source, store(near)), source, [0, 2])
    save(attach(source, store(far)), source, [1, 3])
    assert_loads(attach(dest, store(near, far)), dest, source)


def test_a_damaged_near_page_comes_from_the_far_tier(attach, near, far):
    source, dest = pools()
    for tier in near, far:
        save(attach(source, store(tier)), source)
    flip(entry_files(near)[1], 999)
    assert_loads(attach(dest, store(near, far)), dest, source)
    until(lambda: contents(near) == contents(far))


def test_pages_that_a_full_tier_refuses_go_to_the_next(attach, near, far):
    source, dest = pools("deepseek-v3")
    assert all(save(attach(source, store(near, far) | {"store_size": "1MiB"}), source))
    assert_loads(attach(dest, store(far)), dest, source)


@pytest.mark.slow
def test_a_frozen_tier_costs_only_its_own_hits(attach, far, tmp_path, caplog):
    source, dest = pools()
    save(attach(source, store(far)), source, [0, 1])
    with place("redis", tmp_path) as (redis, server), frozen(server.process):
        backend = attach(dest, store(redis["store"], far))
        assert backend.batch_exists(KEYS) == 2
        assert all(save(backend, dest, [2, 3]))
        assert len(entry_files(far)) == 4
        assert backend.batch_get_v1(KEYS[:2], slots(dest, [0, 1])) == [True, True]
        assert page_digests(dest)[:2] == page_digests(source)[:2]
        (warning,) = store_warnings(caplog)
        assert "redis://" in warning


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["redis", "s3"])
def test_a_sealed_far_server_fills_the_near_tier_and_is_cleared(attach, near, tmp_path, kind):
    source, dest = pools("deepseek-v3")
    options = sealing(tmp_path) | {"store_ttl": "1h", "timeout": 60}
    with place(kind, tmp_path) as (server, _):
        only_far = attach(dest, server | options)
        assert all(save(attach(source, store(tmp_path, server["store"]) | options), source))
        until(lambda: only_far.batch_exists(KEYS) == 4, 60)
        backend = attach(dest, store(near, server["store"]) | options)
        assert_loads(backend, dest, source)
        until(lambda: len(entry_files(near)) == 8, 60)
        assert backend.clear()
        assert not entry_files(near)
        assert only_far.batch_exists(KEYS) == 0


@pytest.mark.slow
def test_a_lookup_in_s3_takes_far_fewer_requests_than_it_has_pages(attach, tmp_path):
    pool = make_pool("mla", pages=200)
    keys = page_keys(250)
    with place("s3", tmp_path) as (options, relay):
        backend = attach(pool, options)
        assert all(backend.batch_set_v1(keys[:200], slots(pool, range(200))))
        relay.requests.clear()
        assert backend.batch_exists(keys) == 200
        assert len(relay.requests) < 60


def test_sealed_pages_show_nothing_and_need_their_secret(attach, near, tmp_path):
    source, dest = pools()
    known = source.get_data_page(0).view(torch.uint8)[:32].numpy().tobytes()
    options = store(near) | sealing(tmp_path)
    save(attach(source, options), source)
    assert known not in b"".join(contents(near).values())
    assert_loads(attach(dest, options), dest, source)
    for others in sealing(tmp_path, OTHER_SECRET), {}:
        backend = attach(source, store(near) | others)
        assert not backend.exists(KEYS[0])
        save(backend, source)
    assert known in b"".join(contents(near).values())


def test_a_tampered_page_is_a_miss_that_writes_nothing(attach, near, tmp_path):
    source, dest = pools()
    options = store(near) | sealing(tmp_path)
    save(attach(source, options), source)
    last_page = entry_files(near)[0]
    flip(last_page, 999)
    before = page_digests(dest)
    assert attach(dest, options).batch_get_v1(KEYS, slots(dest, range(4))) == [True] * 3 + [False]
    assert page_digests(dest)[3:] == before[3:]
    assert not last_page.exists()


def test_clearing_a_sealed_store_spares_other_models_and_secrets(attach, pool, tmp_path):
    others = [
        attach(pool, sealing(tmp_path), model_name="other"),
        attach(pool, sealing(tmp_path, OTHER_SECRET)),
        attach(pool),
    ]
    backend = attach(pool, sealing(tmp_path))
    for writer in backend, *others:
        assert all(save(writer, pool))
    assert backend.clear()
    assert len(entry_files(tmp_path)) == 12
    assert [other.batch_exists(KEYS) for other in others] == [4, 4, 4]


@pytest.mark.parametrize("path", ["in place", "through a slot", "sealed"])
def test_expired_pages_are_quiet_misses_and_are_saved_afresh(
    attach, near, tmp_path, monkeypatch, caplog, path
):
    clock = Clock(monkeypatch)
    monkeypatch.setattr(sweeper.Sweeper, "start", lambda _: None)
    source, dest = pools("mha" if path == "through a slot" else "mla")
    options = store(near) | (sealing(tmp_path) if path == "sealed" else {})
    writer = attach(source, options | {"store_ttl": "1h"})
    reader = attach(dest, options)
    save(writer, source)
    assert_loads(reader, dest, source)

    clock.advance(HOUR)
    assert reader.batch_exists(KEYS) == 0
    assert not any(reader.batch_get_v1(KEYS[:2], slots(dest, [0, 1])))
    assert len(entry_files(near)) == 2
    assert all(save(writer, source))
    assert_loads(reader, dest, source)
    assert not store_warnings(caplog)
