"""Loads and saves whose batches hold several heads of several chunks."""

import random
from dataclasses import replace

import pytest

from kvconn.store.batches import Batching
from kvconn.store.keys import HashChain, head_shards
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
