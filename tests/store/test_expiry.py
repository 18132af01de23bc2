"""Engines with the option `store_ttl`: an expired entry is never loaded, and is saved afresh."""

import tempfile
from pathlib import Path

import pytest

import kvconn
from kvconn import cli
from kvconn.errors import Cause
from kvconn.store.backends import sweeper
from kvconn.store.backends.file import expiry
from tests.helpers.peers import until
from tests.helpers.store.engines import MLA, Engine, contents, entry_files, prompt, truth, warnings
from tests.helpers.store.places import place
from tests.helpers.store.sealing import (
    EXPIRY_OFFSET,
    HOUR,
    Clock,
    expiry_in,
    sealing,
    with_field,
)

TOKENS = prompt(3 * 256)


@pytest.fixture(autouse=True)
def clock(monkeypatch):
    return Clock(monkeypatch)


@pytest.fixture
def no_sweeps(monkeypatch):
    monkeypatch.setattr(sweeper.Sweeper, "start", lambda _: None)


@pytest.fixture
def root():
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
        yield Path(folder)


@pytest.fixture(params=["plain", "sealed", "pinned"])
def options(request, root, device):
    options = {"store": f"file://{root}", "store_size": "1MiB", "device": device}
    if request.param == "sealed":
        return options | sealing(root)
    return options | {"store_pin": request.param == "pinned"}


def test_an_expired_prompt_is_a_miss_and_is_saved_afresh(start, options, clock, no_sweeps, caplog):
    engine = start(MLA, store_ttl="2h", **options)
    engine.save(TOKENS)
    clock.advance(HOUR)
    assert engine.load(TOKENS) == 768
    engine.save(TOKENS)
    clock.advance(HOUR)  # Neither the hit nor the second save has given it more time.
    assert engine.find(TOKENS) == 0
    assert start(MLA, **options).find(TOKENS) == 0
    engine.save(TOKENS)
    assert engine.load(TOKENS) == 768
    assert not warnings(caplog)


def assert_load_finds_it_evicted(engine):
    """Load what the last lookup found. That must fail, and leave the cache as it was."""
    before = engine.memory_with([], [])
    engine.start(loads=[kvconn.Load("r", engine.prefixes.grant("r"), range(MLA.blocks))])
    (result,) = engine.finish("poll")
    assert result.failure.cause == Cause.EVICTED
    engine.assert_memory(before)


def test_an_entry_that_expires_after_its_lookup_counts_as_evicted(start, options, clock, no_sweeps):
    start(MLA, store_ttl="1h", **options).save(TOKENS)
    engine = start(MLA, **options)
    assert engine.find(TOKENS) == 768
    clock.advance(HOUR)
    assert_load_finds_it_evicted(engine)
    engine.save(TOKENS)
    assert engine.load(TOKENS) == 768


@pytest.mark.slow
@pytest.mark.parametrize("sealed", [False, True], ids=["plain", "sealed"])
def test_s3_loads_no_expired_entry_and_takes_a_fresh_one(sealed, clock, tmp_path, caplog):
    seal = sealing(tmp_path) if sealed else {}
    with (
        place("s3", tmp_path) as (options, relay),
        Engine([MLA], store_ttl="1h", **options, **seal) as writer,
        Engine([MLA], **options, **seal) as reader,
    ):
        writer.save(TOKENS)
        assert reader.find(TOKENS) == 768
        clock.advance(HOUR)
        assert_load_finds_it_evicted(reader)
        assert not relay.server.names(relay.prefix)

        writer.save(TOKENS)
        assert reader.load(TOKENS) == 768
        clock.advance(HOUR)
        assert reader.find(TOKENS) == 0
        writer.save(TOKENS)
        assert reader.load(TOKENS) == 768
    assert not [warning for warning in warnings(caplog) if "evicted" not in warning]


def test_a_load_deletes_an_expired_entry_that_lookups_report(start, clock, no_sweeps, tmp_path):
    start(MLA, store_ttl="1h").save(TOKENS)
    (tmp_path / "kvconn-store/expiry").unlink()
    clock.advance(HOUR)
    engine = start(MLA)
    assert engine.failed_load(TOKENS).cause == Cause.EVICTED
    assert not entry_files(tmp_path)


def test_a_sealed_entry_cannot_be_given_more_time(start, clock, no_sweeps, tmp_path):
    engine = start(MLA, store_ttl="1h", **sealing(tmp_path))
    engine.save(TOKENS)
    for file in entry_files(tmp_path):
        file.write_bytes(with_field(file.read_bytes(), EXPIRY_OFFSET, bytes(8)))
    clock.advance(HOUR)
    assert engine.failed_load(TOKENS).cause == Cause.DAMAGED


def test_the_writer_alone_decides_when_an_entry_expires(start, clock):
    start(MLA).save(TOKENS[:256])
    start(MLA, store_ttl="7d").save(TOKENS)
    clock.advance(2 * HOUR)
    assert start(MLA, store_ttl="1h").load(TOKENS) == 768


def test_a_prompt_whose_head_expires_first_is_whole_again_after_a_save(start, clock, no_sweeps):
    engine = start(MLA, store_ttl="2h")
    engine.save(TOKENS[:256])
    clock.advance(HOUR)
    engine.save(TOKENS)
    clock.advance(HOUR)
    assert engine.find(TOKENS) == 0
    engine.save(TOKENS)
    assert engine.load(TOKENS) == 768
    clock.advance(HOUR)
    assert engine.load(TOKENS) == 256


def test_a_copy_in_another_tier_keeps_its_time(start, options, root, tmp_path, clock, no_sweeps):
    far_options = {"store": f"file://{tmp_path}", "store_pin": False, "store_ttl": "1h"}
    start(MLA, **options | far_options).save(TOKENS)
    tiers = [options["store"], far_options["store"]]
    engine = start(MLA, **options | {"store": tiers, "store_ttl": "7d"})
    assert engine.load(TOKENS) == 768
    until(lambda: len(entry_files(root)) == 3)
    far_times = {name: expiry_in(data) for name, data in contents(tmp_path).items()}
    assert {name: expiry_in(data) for name, data in contents(root).items()} == far_times
    clock.advance(HOUR)
    assert engine.find(TOKENS) == 0


def test_a_sweep_erases_the_pinned_files_of_expired_entries(
    start, root, device, clock, monkeypatch
):
    def pool_holds(tokens):
        kv = truth(tokens, "a", 0, 144)[300].numpy().tobytes()
        return any(kv in file.read_bytes() for file in root.glob("kvconn-store/pool-*/*"))

    monkeypatch.setattr(sweeper, "SWEEP_SECONDS", 0.02)
    monkeypatch.setattr(expiry, "REST_FACTOR", 0)
    options = {"store": f"file://{root}", "store_size": "1MiB", "store_pin": True, "device": device}
    lasting = prompt(768, seed=1)
    evicted = prompt(768, seed=2)
    engine = start(MLA, store_ttl="1h", **options)
    engine.save(evicted)
    engine.save(TOKENS)
    start(MLA, **options).save(lasting)
    for file in entry_files(root)[:3]:
        file.unlink()
    assert pool_holds(TOKENS)
    assert pool_holds(evicted)

    clock.advance(HOUR)
    until(lambda: not pool_holds(TOKENS) and not pool_holds(evicted))
    assert engine.load(lasting) == 768
    engine.save(TOKENS)
    assert engine.load(TOKENS) == 768


def test_clearing_ends_the_sweeps_unless_a_pool_is_in_use(start, root, device):
    def is_swept_after_clearing():
        assert cli.main(["store", "clear", f"file://{root}"]) == 0
        return (root / "kvconn-store/expiry").exists()

    options = {"store": f"file://{root}", "store_size": "1MiB", "store_pin": True, "device": device}
    with start(MLA, store_ttl="1h", **options) as engine:
        engine.save(TOKENS)
        assert is_swept_after_clearing()
    assert not is_swept_after_clearing()
