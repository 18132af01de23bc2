"""Loads and saves whose batches hold several heads of several chunks."""

import random
from dataclasses import replace

import pytest
import torch

import kvconn
from kvconn.cache.groups import BlockTables
from kvconn.cache.spec import Group
from kvconn.cache.tensors import GroupedCache
from kvconn.store.batches import Batching
from kvconn.store.keys import HashChain, head_shards
from tests.helpers.peers import MODEL
from tests.helpers.store.engines import KV, contents, entry_files, key_in_name, prompt

FIVE_HEADS = replace(KV, heads=5)
ENTRY_BYTES = 256 * 96  # A chunk of one head, whose tokens have 96 bytes over both layers.


@pytest.mark.parametrize(
    ("batch_entries", "first_round", "rounds"),
    [(1, [1] * 5, 4), (3, [3, 2], 4), (5, [5], 4), (14, [10], 2), (32, [20], 1)],
)
def test_a_batch_takes_all_heads_before_further_chunks(batch_entries, first_round, rounds):
    cache, _ = FIVE_HEADS.build(0, "cpu")
    shards = head_shards(cache.spec)
    prefix = HashChain(b"root", prompt(1000), (), 0).prefix(1000)

    all_rounds = list(Batching(shards, batch_entries).rounds(prefix, 0, 1000))

    assert [len(batch.entries) for batch in all_rounds[0]] == first_round
    assert len(all_rounds) == rounds
    keys = [ref.key for batches in all_rounds for batch in batches for ref in batch.entries]
    assert sorted(keys) == sorted(prefix.key(n, shard.digest) for n in range(4) for shard in shards)


@pytest.mark.parametrize("batch_entries", [2, 5, 16])
def test_a_save_writes_just_the_entries_that_are_missing(start, device, tmp_path, batch_entries):
    engine = start(FIVE_HEADS, device=device, ring_size=2 * batch_entries * ENTRY_BYTES)
    tokens = prompt(768)
    engine.save(tokens)
    saved = contents(tmp_path)
    assert len(saved) == 15

    # Both of the last chunks lose the same heads in one case, and random ones in the other.
    shards = head_shards(engine.ranks[0].cache.spec)
    engine.find(tokens)
    prefix = engine.prefixes.grant("r").source
    alike = [prefix.key(chunk, shards[head].digest) for chunk in (1, 2) for head in (0, 2, 3)]
    files = entry_files(tmp_path)
    for lost in (
        [file for file in files if key_in_name(file.name) in alike],
        random.Random(batch_entries).sample(files, 7),
    ):
        for file in lost:
            file.unlink()
        (result,) = engine.save(tokens)
        assert result.nbytes == len(lost) * ENTRY_BYTES
        assert contents(tmp_path) == saved
    assert engine.load(tokens, 300) == 768


WINDOWED_TOKENS = 1104
WINDOW = Group(16, window=600)  # Its checkpoint has three entries for each head.
HEADS = {"full": 2, "wider": 3, "window": 5}
BLOCKS = range(1, 1 + WINDOWED_TOKENS // 16)
TABLES = BlockTables([BLOCKS, BLOCKS[::-1]])


def windowed_cache(seed, device):
    """Return a cache whose layers differ in their heads, and each layer's random bytes."""
    generator = torch.Generator().manual_seed(seed)
    tensors = {}
    for name, heads in HEADS.items():
        shape = (BLOCKS.stop, heads, 16, 96)
        tensors[name] = torch.randint(256, shape, dtype=torch.uint8, generator=generator).to(device)
    layers = {name: kvconn.Layer.packed_kv(tensor) for name, tensor in tensors.items()}
    window = {"window": layers.pop("window")}
    return GroupedCache([(Group(16), layers), (WINDOW, window)]), tensors


def run_step(connector, poll, **step):
    connector.bind(kvconn.Step(**step))
    connector.start_loads()
    connector.start_saves()
    connector.clear()
    assert [result.error for result in poll(30)] == [None]


def save_windowed(folder, device, batch_entries):
    cache, tensors = windowed_cache(0, device)
    ring_size = max(2 * batch_entries * ENTRY_BYTES, 64 << 10)
    options = {"store": f"file://{folder}", "backend": "store", "ring_size": ring_size}
    with (
        kvconn.Connector(cache, compress=False, **options) as connector,
        kvconn.Prefixes(MODEL, [connector.endpoint], **options) as prefixes,
    ):
        prefixes.look_up("r", range(WINDOWED_TOKENS))
        chunks = prefixes.save("r", TABLES, WINDOWED_TOKENS, hand_off=True)
        checkpoint = prefixes.save_checkpoint("r", TABLES, WINDOWED_TOKENS, True)
        for save in (chunks, checkpoint):
            run_step(connector, connector.poll_saves, saves=[save])
    return tensors, options


@pytest.mark.parametrize(("batch_entries", "start"), [(2, 0), (3, 784), (11, 784), (32, 272)])
def test_uneven_heads_and_a_long_window_in_batches(device, tmp_path, batch_entries, start):
    source, options = save_windowed(tmp_path / "batched", device, batch_entries)
    save_windowed(tmp_path / "singly", device, 1)
    assert len(contents(tmp_path / "batched")) == 5 * (2 + 3) + 3 * 5
    assert contents(tmp_path / "batched") == contents(tmp_path / "singly")

    cache, dest = windowed_cache(1, device)
    expected = {name: tensor.clone() for name, tensor in dest.items()}
    with (
        kvconn.Connector(cache, **options) as connector,
        kvconn.Prefixes(MODEL, [connector.endpoint], **options) as prefixes,
    ):
        prefixes.look_up("r", range(WINDOWED_TOKENS))
        load = kvconn.Load("r", prefixes.grant("r"), TABLES, start)
        run_step(connector, connector.poll, loads=[load])

    full_table, window_table = TABLES
    window_start = max(start, WINDOW.first(WINDOWED_TOKENS))
    for name in HEADS:
        blocks = (
            window_table[window_start // 16 :] if name == "window" else full_table[start // 16 :]
        )
        expected[name][list(blocks)] = source[name][list(blocks)]
        assert torch.equal(dest[name], expected[name]), name
