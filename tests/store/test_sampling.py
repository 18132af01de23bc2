"""The search for the end of a prompt's stored keys, against a set that counts its questions."""

import random

import pytest

from kvconn.store.sampling import find_by_sampling


def search(stored, count, shards):
    """Return how many leading keys were found, and the number of keys in each round."""
    rounds = []

    def find(keys, access_times):
        assert list(access_times) == [-key for key in keys]
        rounds.append(len(keys))
        return [key in stored for key in keys]

    found = find_by_sampling(find, range(count), range(0, -count, -1), shards)
    assert found == sorted(found, reverse=True)
    assert len(found) == count
    return sum(found), rounds


@pytest.mark.parametrize(("count", "shards"), [(0, 8), (1, 1), (5, 8), (128, 1), (1024, 8)])
def test_every_length_of_run_is_found_in_few_rounds(count, shards):
    for length in range(count + 1):
        found, rounds = search(range(length), count, shards)
        assert found == length
        assert len(rounds) <= (1 if length == count else 2)
        assert sum(rounds) <= 80


@pytest.mark.parametrize("shards", [2, 3, 8, 40])
def test_the_run_ends_where_the_slowest_rank_stopped(shards):
    rng = random.Random(shards)
    for _ in range(100):
        chunks_saved = [rng.choice([128, rng.randrange(128)]) for _ in range(shards)]
        keys = range(128 * shards)
        stored = {key for key in keys if key // shards < chunks_saved[key % shards]}
        found, rounds = search(stored, len(keys), shards)
        assert found // shards == min(chunks_saved)
        assert len(rounds) <= 20
