"""A store of several tiers, through the public API, with real folders and a real Redis."""

import threading
import time
from collections import Counter
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import pytest

import kvconn
from kvconn.config.urls import Location
from kvconn.errors import Cause, StoreError
from kvconn.store import copier, entry, sampling, speeds, staging
from kvconn.store.backends.file import FileStore
from kvconn.store.header import expiry_of
from tests.helpers.peers import until
from tests.helpers.store.engines import (
    KV,
    MLA,
    STORE_KINDS,
    Engine,
    contents,
    entry_files,
    flip,
    prompt,
    small_disk,
    tp,
    warnings,
)
from tests.helpers.store.needs import need_cryptography
from tests.helpers.store.places import frozen, place

TOKENS = prompt(800)
ENTRIES = 4  # MLA has one head shard, and TOKENS has four chunks.
PATIENT = {"timeout": 60}  # With this, no tier is given up while a test holds it.


@pytest.fixture
def near(tmp_path):
    return tmp_path / "near"


@pytest.fixture
def far(tmp_path):
    return tmp_path / "far"


@pytest.fixture
def redis(tmp_path):
    with place("redis", tmp_path) as (_, server):
        yield server


def engine_on(*tiers, ranks=(MLA,), **options):
    """Return an engine whose tiers are these folders, servers or URLs."""
    urls = [
        f"file://{tier}" if isinstance(tier, Path) else getattr(tier, "url", tier) for tier in tiers
    ]
    return Engine(ranks, store=urls, **options)


def store_in(tier, tokens=TOKENS, **options):
    with engine_on(tier, **options) as writer:
        assert not any(result.error for result in writer.save(tokens))


def counts(engine):
    """Return what the engine has counted for its tiers since the last call."""
    total = Counter(engine.prefixes.tiers.take_counts())
    for rank in engine.ranks:
        total.update(rank.take_tier_counts())
    return total


def loaded_from(engine):
    return {tier for name, tier, label in counts(engine) if (name, label) == ("bytes", "load")}


@contextmanager
def before_each(method, folder, action):
    """Run `action` at the start of each call of one method of the store in `folder`."""
    real = getattr(FileStore, method)

    def wrapped(store, *args):
        if store._folder.startswith(f"{folder}/"):
            action()
        return real(store, *args)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(FileStore, method, wrapped)
        yield


@pytest.fixture(autouse=True)
def folders_are_on_disks(request, monkeypatch):
    """kvconn trusts a tmpfs never to hang, and the tests make folders hang."""
    if "pinned" not in request.node.name:
        monkeypatch.setattr("kvconn.store.backends.file._is_tmpfs", lambda _: False)


@contextmanager
def held(method, folder):
    """Make calls of one method hang while the context lasts. Yield an event for the first."""
    began = threading.Event()
    released = threading.Event()

    def hang():
        began.set()
        released.wait(60)

    with before_each(method, folder, hang):
        try:
            yield began
        finally:
            released.set()


def be_slow():
    time.sleep(speeds.MIN_LOST_SECONDS + 0.1)


def refuse():
    raise StoreError("it is full", cause=Cause.NO_ROOM)


# Saves, hits and copies.


@pytest.mark.parametrize("kind", [*STORE_KINDS, pytest.param("s3", marks=pytest.mark.slow)])
def test_a_save_reaches_the_far_tier_and_a_hit_there_fills_a_near_one(kind, tmp_path, near):
    with place(kind, tmp_path) as (options, _):
        sizes = {"store_size": ["auto", options.get("store_size")], **PATIENT}
        with (
            engine_on(tmp_path / "other", options["store"], ranks=tp(KV, 2), **sizes) as writer,
            engine_on(near, options["store"], ranks=[KV], **sizes) as reader,
        ):
            writer.save(TOKENS)
            until(lambda: reader.find(TOKENS) == 800, 30)
            assert reader.load(TOKENS) == 800
            assert loaded_from(reader) == {1}
            until(lambda: contents(near) == contents(tmp_path / "other"), 30)
            assert reader.load(TOKENS) == 800
            assert loaded_from(reader) == {0}


def test_a_prefix_is_found_across_three_tiers(near, far, redis):
    for tier in near, far, redis:
        store_in(tier, ranks=[KV])
    for file in entry_files(near)[::2]:  # Each chunk loses some of its shards.
        file.unlink()
    for file in entry_files(far)[:8]:
        file.unlink()
    redis.admin.delete(*contents(near), *contents(far))
    with engine_on(near, far, redis, ranks=[KV], **PATIENT) as engine:
        assert engine.load([*TOKENS, *prompt(100, 1)]) == 800
        assert loaded_from(engine) == {0, 1, 2}
    assert len(contents(near)) == len(contents(far)) == redis.admin.dbsize() == 16


def test_a_miss_costs_the_far_tier_one_call_and_a_whole_near_hit_none(near, far):
    store_in(near)
    calls = []
    with (
        before_each("find", far, lambda: calls.append(1)),
        engine_on(near, far, **PATIENT) as engine,
    ):
        until(lambda: len(calls) == 2, 30)  # The scheduler and the rank each connect.
        assert engine.find([*TOKENS, 1, 2, 3]) == 800
        assert len(calls) == 2
        assert engine.find([*TOKENS, *prompt(600, 1)]) == 800
        assert len(calls) == 3


def test_a_copy_holds_no_blocks(near, far):
    with engine_on(near, far, **PATIENT) as engine, held("find", far):
        engine.prefixes.look_up("r", TOKENS)
        engine.start(saves=[engine.prefixes.save("r", engine.compute(TOKENS), 800)])
        (result,) = engine.finish("poll_saves")
        assert not result.error and len(engine.prefixes.ended()) == 1
        engine.raws[0].random_()
        assert not contents(far)
    with engine_on(far) as reader:
        assert reader.load(TOKENS) == 800


def test_close_waits_for_the_copies(near, far):
    with before_each("put", far, be_slow), engine_on(near, far, **PATIENT) as engine:
        engine.save(TOKENS)
    assert len(contents(far)) == ENTRIES


def test_a_copy_keeps_the_expiry_time(near, far):
    store_in(far, store_ttl="1h")
    with engine_on(near, far, store_ttl="7d", **PATIENT) as engine:
        assert engine.load(TOKENS) == 800
    assert contents(near) == contents(far)
    assert all(expiry_of(value) for value in contents(near).values())


def test_sealed_tiers(near, far):
    need_cryptography()
    with engine_on(near / "other", far, encrypt=True, **PATIENT) as writer:
        writer.save(TOKENS)
    with engine_on(near, far, encrypt=True, **PATIENT) as engine:
        assert engine.load(TOKENS) == 800
    with engine_on(near, encrypt=True) as engine:
        assert engine.load(TOKENS) == 800


def test_a_pinned_tier_is_filled_in_place_and_its_padding_is_not_copied(near, far, tmp_path):
    other = prompt(300, 1)
    store_in(far, other)
    store_in(tmp_path / "plain")
    store_in(tmp_path / "plain", other)
    pinned = {"store_pin": True, "store_size": "2MiB", **PATIENT}
    with small_disk(near, "8m"), engine_on(near, far, **pinned) as engine:
        engine.save(TOKENS)
        assert engine.load(other) == 288
        until(lambda: contents(far) == contents(tmp_path / "plain"))
        until(lambda: contents(near).keys() == contents(far).keys())
        assert all(file.stat().st_nlink == 2 for file in entry_files(near))
        counts(engine)
        with before_each("get", near, refuse):
            assert engine.load(other) == 288
        assert loaded_from(engine) == {0}


def test_a_compressed_entry_is_copied_without_being_decoded(near, far, monkeypatch):
    with engine_on(near, far, compress=True, **PATIENT) as engine:
        monkeypatch.setattr(entry, "_decompress", None)
        engine.find(TOKENS)
        engine.raws[0].bitwise_and_(0x81)  # Few exponents are left, so the KV shrinks.
        engine.start(saves=[engine.prefixes.save("r", range(80), 800)])
        (result,) = engine.finish("poll_saves")
    assert 0 < sum(map(len, contents(far).values())) < result.nbytes
    assert contents(far) == contents(near)


@pytest.mark.parametrize("use", ["load", "save more"])
def test_what_a_far_tier_missed_gets_there_at_the_next_use(near, far, use):
    store_in(near)
    with engine_on(near, far, **PATIENT) as engine:
        if use == "load":
            assert engine.load(TOKENS) == 800
        else:
            engine.save([*TOKENS, *prompt(100, 1)])
    with engine_on(far) as reader:
        assert reader.find([*TOKENS, *prompt(100, 1)]) == (800 if use == "load" else 896)


def test_copies_beyond_the_queues_limit_are_dropped_and_counted(near, far, monkeypatch):
    monkeypatch.setattr(copier, "MAX_QUEUED_ENTRIES", 3)
    with engine_on(near, far, **PATIENT) as engine:
        engine.save(TOKENS)
        assert counts(engine)["dropped_copies", 1, ""] == 1
    with engine_on(far) as reader:
        assert reader.load(TOKENS) == 768  # The tail is what goes.


# Hand-offs.


@pytest.mark.parametrize("already_near", [False, True])
def test_a_hand_off_between_engines_that_share_only_a_far_tier(near, tmp_path, redis, already_near):
    tokens = prompt(777)
    options = {"backend": "store", **PATIENT}
    if already_near:
        with engine_on(near, **options) as earlier:
            earlier.save(tokens, hand_off=True)
    with (
        engine_on(near, redis, **options) as prefiller,
        engine_on(tmp_path / "other", redis, **options) as decoder,
    ):
        prefiller.save(tokens, hand_off=True)
        assert decoder.load(tokens, ticket=prefiller.prefixes.offer("r")) == 777


def test_a_hand_offs_copies_go_ahead_of_others(near, far, monkeypatch):
    monkeypatch.setattr(copier, "BATCH_ENTRIES", 1)
    with engine_on(near, far, backend="store", **PATIENT) as engine:
        with held("put", far) as began:
            engine.save(TOKENS)
            assert began.wait(30)
            earlier = contents(near)
            engine.save(prompt(10, 1), hand_off=True)
            (urgent,) = contents(near).keys() - earlier.keys()
            seen = []
            real_find = FileStore.find

            def find(store, *args):
                seen.append(urgent in contents(far))
                return real_find(store, *args)

            monkeypatch.setattr(FileStore, "find", find)
        until(lambda: len(contents(far)) == ENTRIES + 1)
    assert seen == [False, True, True, True]


# Faults.


def test_a_damaged_near_entry_does_not_hide_the_far_one(near, far):
    store_in(near)
    store_in(far)
    flip(entry_files(near)[-1], 1000)
    with engine_on(near, far, **PATIENT) as engine:
        assert engine.failed_load(TOKENS).cause == Cause.DAMAGED
        assert engine.load(TOKENS) == 800
    assert contents(near) == contents(far)


def test_a_damaged_entry_is_not_copied(near, far):
    store_in(near)
    head = entry_files(near)[-1]
    flip(head, 1000)
    with engine_on(near, far, **PATIENT) as engine:
        assert engine.load(TOKENS, start=256) == 800
    assert len(contents(far)) == ENTRIES - 1
    assert head.name not in contents(far) | contents(near)


def test_a_gap_that_sampling_overlooks_is_found_by_the_next_lookup(far, monkeypatch):
    monkeypatch.setattr(Location, "request_per_key", True)
    monkeypatch.setattr(sampling, "SAMPLES_PER_ROUND", 1)
    tokens = prompt(1280)
    store_in(far, tokens)
    entry_files(far)[2].unlink()
    with engine_on(far, **PATIENT) as engine:
        assert engine.failed_load(tokens).cause == Cause.EVICTED
        assert engine.load(tokens) == 512


def test_a_tier_that_cannot_be_read_does_not_hide_the_next(near, far, monkeypatch):
    monkeypatch.setattr("kvconn.store.client.PROBE_SECONDS", 60)
    store_in(near)
    store_in(far)
    with engine_on(near, far, **PATIENT) as engine, before_each("get", near, refuse):
        engine.failed_load(TOKENS)
        assert engine.load(TOKENS) == 800
        assert loaded_from(engine) == {1}


def test_a_frozen_far_tier_holds_up_nothing_that_the_near_one_has(near, redis):
    other = prompt(300, 1)
    store_in(near)
    store_in(redis, other)
    with engine_on(near, redis, timeout=600, lease=600) as engine:
        assert engine.find(other) == 288
        stuck = kvconn.Load("stuck", engine.prefixes.grant("r"), range(60, 80))
        with frozen(redis.process):
            engine.start(loads=[stuck])
            for number in range(20):
                engine.prefixes.look_up(f"miss {number}", prompt(300, f"miss {number}"))
            engine.prefixes.look_up("r", TOKENS)
            assert engine.prefixes.grant("r", 30).tokens == 800
            assert engine.load(TOKENS) == 800
            assert engine.prefixes.grant("miss 0", 0) is None
        (result,) = engine.finish("poll")
        assert (result.request_id, result.error) == ("stuck", None)


@pytest.mark.parametrize("redis_tier", [0, 1])
@pytest.mark.parametrize("fault", ["frozen", "killed"])
@pytest.mark.slow
def test_a_dead_tier_costs_only_its_own_hits(near, redis, caplog, fault, redis_tier):
    @contextmanager
    def killed(_):
        redis.stop()
        yield
        redis.start()

    store_in(near)
    other = prompt(300, 1)
    with engine_on(*([near, redis] if redis_tier else [redis, near]), timeout=6) as engine:
        with {"frozen": frozen, "killed": killed}[fault](redis.process):
            for seed in range(3):
                assert engine.load([*TOKENS, *prompt(100, seed)]) == 800
            # Only the first lookup called the tier.
            assert sum(engine.prefixes.tiers.take_counts().values()) <= 2
            assert list(engine.prefixes.tiers.outages()) == [redis_tier]
            assert [result.error for result in engine.save(other)] == [None]
            assert engine.load(other) == 288
        assert warnings(caplog) and all("redis://" in line for line in warnings(caplog))

        def reaches_redis():
            assert engine.load(other) == 288
            return redis.admin.dbsize() >= 2

        until(reaches_redis, 30)
        until(lambda: not engine.prefixes.tiers.outages(), 30)


def test_a_save_that_the_near_tier_refuses_goes_to_the_next(near, far, redis):
    with before_each("put", near, refuse), engine_on(near, far, redis, **PATIENT) as engine:
        assert [result.error for result in engine.save(TOKENS)] == [None]
        assert counts(engine)["failures", 0, "no_room"] == 1
    assert (len(contents(near)), len(contents(far)), redis.admin.dbsize()) == (0, ENTRIES, ENTRIES)


@pytest.mark.slow
def test_saves_pass_over_a_tier_that_is_slow_to_write(near, far, monkeypatch):
    def saved_to(seed):
        counts(engine)
        assert [result.error for result in engine.save(prompt(256, seed))] == [None]
        return {tier for _, tier, label in counts(engine) if label == "save"}

    with engine_on(near, far, **PATIENT) as engine:
        with before_each("put", near, be_slow):
            for seed in range(speeds.SLOW_IN_A_ROW):
                assert saved_to(seed) == {0}
            assert saved_to("passed over") == {1}
        until(lambda: len(contents(near)) == speeds.SLOW_IN_A_ROW + 1, 30)  # It gets a copy.
        monkeypatch.setattr(speeds, "RETRY_SECONDS", 0)
        assert saved_to("tried again") == {0}


def test_a_long_save_at_a_good_speed_does_not_make_a_tier_slow():
    writes = speeds.WriteSpeeds(2)
    for _ in range(speeds.SLOW_IN_A_ROW):
        writes.note(0, nbytes=1 << 30, seconds=1)
        writes.note(1, nbytes=1 << 20, seconds=1)
    assert writes.in_order([1, 0]) == [0, 1]


@pytest.mark.slow
def test_reads_that_hang_in_one_tier_are_not_blamed_on_another(near, far, monkeypatch):
    monkeypatch.setattr(staging, "MAX_THREADS", 1)
    store_in(near, TOKENS[:256])
    store_in(far)
    with engine_on(near, far, timeout=3) as engine, held("get", far):
        for _ in range(2):  # The second load meets the first one's call, which still hangs.
            until(lambda: engine.find(TOKENS) == 800, 30)
            engine.start(loads=[kvconn.Load("r", engine.prefixes.grant("r"), range(80))])
            (result,) = engine.finish("poll")
            assert (result.cause, result.tier) == (Cause.TIMEOUT, 1)


@pytest.mark.slow
def test_a_copys_source_that_hangs_is_not_blamed_on_its_destination(near, far, monkeypatch):
    monkeypatch.setattr(copier, "MAX_THREADS", 1)
    with engine_on(near, far, timeout=3) as engine:
        work = engine.ranks[0]._store
        tiers = work.tiers
        seen = Counter()

        def has_dropped(count):
            seen.update(tiers.take_counts())
            return seen["dropped_copies", 0, ""] == count

        with held("get", far):
            for count in 1, 2:  # The second copy meets the first one's call, which still hangs.
                until(lambda: not tiers.outages(), 30)
                work._copier.loaded(1, [copier.StoredEntry(bytes(32), 0)])
                until(partial(has_dropped, count), 30)
    assert {tier for name, tier, _ in seen if name == "failures"} == {1}


@pytest.mark.slow
def test_close_gives_up_on_a_tier_that_hangs(near, far):
    with held("put", far) as began:
        with engine_on(near, far, timeout=3) as engine:
            engine.save(TOKENS)
            assert began.wait(30)
        assert not contents(far)


def test_lookups_wait_for_a_far_tier_side_by_side(near, far):
    together = threading.Barrier(4)
    with engine_on(near, far, **PATIENT) as engine:
        engine.find(TOKENS)
        with before_each("find", far, lambda: together.wait(20)):
            for number in range(4):
                engine.prefixes.look_up(str(number), prompt(300, number))
            assert [engine.prefixes.grant(str(number)).tokens for number in range(4)] == [0] * 4
            assert not together.broken


# Load or compute.


@pytest.mark.parametrize(("prefill_seconds", "found"), [(0.001, 256), (60, 800), (None, 800)])
@pytest.mark.slow
def test_a_hit_is_cut_where_computing_is_clearly_quicker(near, far, prefill_seconds, found):
    store_in(near, TOKENS[:256])
    store_in(far)
    with before_each("put", near, refuse), engine_on(near, far, **PATIENT) as engine:
        if prefill_seconds:
            engine.prefixes.speeds.note_prefill(800, prefill_seconds)
        with before_each("get", far, lambda: time.sleep(0.6)):
            for _ in range(speeds.SLOW_IN_A_ROW):
                assert engine.load(TOKENS) == 800
        assert engine.find(TOKENS) == found
        assert counts(engine)["skips", 1, ""] == (found < 800)


@pytest.mark.slow
def test_a_slow_tier_still_serves_hand_offs_and_is_tried_again(far, monkeypatch):
    store_in(far)
    with engine_on(far, backend="store", **PATIENT) as engine:
        engine.prefixes.speeds.note_prefill(800, 0.001)
        with before_each("get", far, lambda: time.sleep(0.6)):
            for _ in range(speeds.SLOW_IN_A_ROW):
                assert engine.load(TOKENS) == 800
            assert engine.find(TOKENS) == 0
            engine.save(TOKENS, hand_off=True)
            monkeypatch.setattr(speeds, "RETRY_SECONDS", 0)
            monkeypatch.setattr(speeds, "TRIAL_GAP_SECONDS", 600)
            assert engine.load(TOKENS, ticket=engine.prefixes.offer("r")) == 800
        assert engine.load(TOKENS) == 800  # This is the trial.
        assert engine.find(TOKENS) == 800


@pytest.mark.slow
def test_loads_that_time_out_show_that_a_tier_is_slow(far):
    store_in(far)
    with engine_on(far, timeout=8, lease=1) as engine, held("get", far):
        engine.prefixes.speeds.note_prefill(800, 0.001)
        for _ in range(speeds.SLOW_IN_A_ROW):
            assert engine.failed_load(TOKENS).cause == Cause.STORE_SLOW
        assert engine.find(TOKENS) == 0


@pytest.mark.parametrize(("skip_slow", "skips"), [(True, 2), (False, 0)])
@pytest.mark.slow
def test_a_tier_whose_misses_are_slow_is_passed_over(near, far, skip_slow, skips):
    store_in(near)
    options = {"store_skip_slow": skip_slow, **PATIENT}
    with engine_on(near, far, **options) as engine, before_each("find", far, be_slow):
        for seed in range(speeds.SLOW_IN_A_ROW + 2):
            assert engine.find([*TOKENS, *prompt(100, seed)]) == 800
        assert counts(engine)["skips", 1, ""] == skips
