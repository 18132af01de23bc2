"""One cache with a full group, a window, packed pages and a state, through every way."""

import hashlib
import shutil
import tempfile

import pytest
import torch

import kvconn
from kvconn.cache.groups import NULL_BLOCK, BlockTables
from kvconn.cache.spec import Group
from kvconn.cache.tensors import GroupedCache, Pages
from kvconn.cli.child import Child
from tests.helpers import SAMPLES
from tests.helpers.caches import vmm_bytes
from tests.helpers.peers import MODEL, Decoder, Prefiller
from tests.helpers.store.engines import entry_files
from tests.helpers.transports import WAYS, released, ways

BLOCKS, PAGE, STATE = 96, 4608, 4100  # every group lies over the same bytes, as in vLLM
TOKENS = 300
FIXTURE = SAMPLES / "store-format-1-groups"


class Mixed:
    def build(self, seed, device="cpu", vmm=False):
        data = hashlib.shake_128(b"%d" % seed).digest(2 * BLOCKS * PAGE)
        raw = torch.frombuffer(bytearray(data), dtype=torch.uint8)
        raw = vmm_bytes(len(raw)).copy_(raw) if vmm else raw.to(device)
        a, b = raw.view(2, BLOCKS, PAGE)

        def kv(memory):
            return kvconn.Layer.packed_kv(memory[:, :512].unflatten(1, (16, 2, 16)).transpose(1, 2))

        groups = [
            (Group(16), {"full": kv(a), "packed": Pages(b[:, :132], 16, "packed")}),
            (Group(16, window=40), {"window": kv(a)}),
            (
                Group(1, state=True),
                {f"state {i}": Pages(m[:, :STATE], 1, "state") for i, m in enumerate((a, b))},
            ),
        ]
        return GroupedCache(groups), raw


def tables(first):
    return BlockTables(
        [
            range(first, first + 19),
            [NULL_BLOCK] * 16 + [first + 22, first + 21, first + 20],
            [first + 30],
        ]
    )


def expect(dest, source, start=0):
    """From `tables(40)` in `source` to `tables(5)`, written out by hand."""
    ours, theirs = dest.view(2, BLOCKS, PAGE), source.view(2, BLOCKS, PAGE)
    for position in range(start, TOKENS):
        block, row = position // 16, slice(position % 16 * 32, position % 16 * 32 + 32)
        ours[0, 5 + block, row] = theirs[0, 40 + block, row]
        ours[1, 5 + block, :132] = theirs[1, 40 + block, :132]
        if position >= 256:
            ours[0, 43 - block, row] = theirs[0, 78 - block, row]
    ours[:, 35, :STATE] = theirs[:, 70, :STATE]


@pytest.mark.parametrize("name", ways(*WAYS))
def test_hand_off(name):
    way = WAYS[name]
    with Child(Prefiller, [Mixed()], way.source, way.options, way.vmm) as prefiller:
        for start in 0, 272:
            with way.decoder(Mixed()) as decoder:
                for _ in range(2):  # the second may take the short way
                    decoder.raw.copy_(Mixed().build(1000)[1])
                    ticket = prefiller.call("offer", "p", TOKENS, tables(40))
                    result = decoder.load("d", ticket, TOKENS, tables(5), start)
                    expect(decoder.expected, Mixed().build(0)[1], start)
                    assert (result.error, result.backend) == (None, way.backend)
                    assert decoder.exact() and released(prefiller, "p")


def test_a_state_is_not_loaded_for_part_of_its_prompt():
    with Prefiller([Mixed()]) as prefiller, Decoder(Mixed()) as decoder:
        load = decoder.claim("d", prefiller.offer("p", TOKENS, tables(40)), TOKENS, tables(5))
        decoder.start(kvconn.Load("d", load.grant, load.blocks, 0, TOKENS - 1))
        assert "recurrent state" in decoder.finish()[0].error and decoder.exact()


def save(root, device="cpu", **options):
    options |= {"store": f"file://{root}", "backend": "store"}
    with (
        kvconn.Connector(Mixed().build(0, device)[0], **options) as rank,
        kvconn.Prefixes(MODEL, [rank.endpoint], **options) as prefixes,
    ):
        prefixes.look_up("r", range(TOKENS))
        chunks = prefixes.save("r", tables(40), TOKENS, hand_off=True)
        for one in chunks, prefixes.save_checkpoint("r", tables(40), TOKENS, True):
            rank.bind(kvconn.Step(saves=[one]))
            rank.start_saves()
            rank.clear()
            assert [result.error for result in rank.poll_saves(30)] == [None]


def loads_whole(root, device, start=0, **options):
    options |= {"store": f"file://{root}"}
    with (
        Decoder(Mixed(), device, **options) as decoder,
        kvconn.Prefixes(MODEL, [decoder.connector.endpoint], **options) as prefixes,
    ):
        prefixes.look_up("r", range(TOKENS))
        grant = prefixes.grant("r")
        decoder.start(kvconn.Load("r", grant, tables(5), start))
        expect(decoder.expected, Mixed().build(0)[1], start)
        return grant.tokens == TOKENS and not decoder.finish()[0].error and decoder.exact()


@pytest.mark.parametrize("pinned", [False, True])
def test_a_store(device, pinned):
    with tempfile.TemporaryDirectory(dir="/dev/shm") as root:
        options = {"store_pin": pinned, "store_size": "32MiB"}
        save(root, device, **options)
        assert loads_whole(root, device, **options) and loads_whole(root, device, 272, **options)


def test_the_fixture_opens_whole_and_is_what_this_release_writes(tmp_path):
    """Never write it anew."""
    shutil.copytree(FIXTURE, tmp_path / "old")
    assert loads_whole(tmp_path / "old", "cpu")
    save(tmp_path / "new")
    old, new = ({f.name: f.read_bytes() for f in entry_files(tmp_path / n)} for n in ("old", "new"))
    assert old == new and len(old) == 9
