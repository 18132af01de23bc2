"""A hybrid cache, handed off over every transport and passed through a store."""

import shutil
import tempfile

import pytest

import kvconn
from kvconn.cli.child import Child
from kvconn.errors import Cause
from tests.helpers import SAMPLES
from tests.helpers.hybrid import (
    DEST_TABLES,
    SOURCE_TABLES,
    TOKENS,
    Hybrid,
    expect_load,
)
from tests.helpers.peers import MODEL, Decoder, Prefiller
from tests.helpers.store.engines import entry_files
from tests.helpers.transports import WAYS, released, ways

RELEASED_STORE = SAMPLES / "store-format-1-groups"


def check_hand_off(way):
    _, before_load = Hybrid().build(1000)
    with Child(Prefiller, [Hybrid()], way.source, way.options, way.vmm) as prefiller:
        for start in (0, 272):
            with way.decoder(Hybrid()) as decoder:
                for _ in range(2):  # The second load finds the transport open, and may be direct.
                    decoder.raw.copy_(before_load)
                    ticket = prefiller.call("offer", "p", TOKENS, SOURCE_TABLES)
                    result = decoder.load("d", ticket, TOKENS, DEST_TABLES, start)
                    assert result.error is None
                    assert result.backend == way.backend
                    expect_load(decoder, start)
                    assert decoder.exact()
                    assert released(prefiller, "p")


def test_hand_off_through_host_memory():
    check_hand_off(WAYS["cpu"])


@pytest.mark.slow
@pytest.mark.parametrize("name", ways(*[name for name in WAYS if name != "cpu"]))
def test_hand_off_in_every_other_way(name):
    check_hand_off(WAYS[name])


def test_a_state_is_not_loaded_for_part_of_its_prompt():
    with Prefiller([Hybrid()]) as prefiller, Decoder(Hybrid()) as decoder:
        ticket = prefiller.offer("p", TOKENS, SOURCE_TABLES)
        load = decoder.claim("d", ticket, TOKENS, DEST_TABLES)
        decoder.start(kvconn.Load("d", load.grant, load.blocks, stop=TOKENS - 1))
        (result,) = decoder.finish()
        assert "recurrent state" in result.error
        assert result.cause == Cause.OTHER
        assert decoder.exact()


def save_prompt(folder, device="cpu", **options):
    options |= {"store": f"file://{folder}", "backend": "store"}
    cache, _ = Hybrid().build(0, device)
    with (
        kvconn.Connector(cache, **options) as connector,
        kvconn.Prefixes(MODEL, [connector.endpoint], **options) as prefixes,
    ):
        prefixes.look_up("r", range(TOKENS))
        chunks = prefixes.save("r", SOURCE_TABLES, TOKENS, hand_off=True)
        checkpoint = prefixes.save_checkpoint("r", SOURCE_TABLES, TOKENS, True)
        for save in (chunks, checkpoint):
            connector.bind(kvconn.Step(saves=[save]))
            connector.start_saves()
            connector.clear()
            assert [result.error for result in connector.poll_saves(30)] == [None]


def check_prompt_loads(folder, device, start=0, **options):
    options |= {"store": f"file://{folder}"}
    with (
        Decoder(Hybrid(), device, **options) as decoder,
        kvconn.Prefixes(MODEL, [decoder.connector.endpoint], **options) as prefixes,
    ):
        prefixes.look_up("r", range(TOKENS))
        grant = prefixes.grant("r")
        assert grant.tokens == TOKENS
        decoder.start(kvconn.Load("r", grant, DEST_TABLES, start))
        (result,) = decoder.finish()
        assert not result.error
        expect_load(decoder, start)
        assert decoder.exact()


@pytest.mark.parametrize("pinned", [False, True])
def test_save_and_load(device, pinned):
    options = {"store_pin": pinned, "store_size": "32MiB"}
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
        save_prompt(folder, device, **options)
        check_prompt_loads(folder, device, **options)
        check_prompt_loads(folder, device, start=272, **options)


def read_entries(folder):
    return {file.name: file.read_bytes() for file in entry_files(folder)}


def test_the_released_store_loads_and_is_what_this_version_writes(tmp_path):
    """Users have stores like RELEASED_STORE, so never regenerate it to make this test pass."""
    shutil.copytree(RELEASED_STORE, tmp_path / "old")
    check_prompt_loads(tmp_path / "old", "cpu")
    save_prompt(tmp_path / "new")
    old_entries = read_entries(tmp_path / "old")
    assert old_entries == read_entries(tmp_path / "new")
    assert len(old_entries) == 9
