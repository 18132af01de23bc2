"""The tests that every storage backend must pass.

A test module inherits `Contract`, and supplies either the fixture `place`, which is the options of
a store without entries, or a fixture `connect` of its own. This module imports no torch, so that a
child process can use `Client` and still start quickly.
"""

import mmap
import random
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager

import pytest

from kvconn.config.options import Options
from kvconn.errors import StoreError
from kvconn.store.backends import open_store

SLOT_BYTES = 1 << 20
SLOT_COUNT = 16
BLANK_SLOT = b"\xa5" * SLOT_BYTES
ABSENT_KEY = bytes(32)


class Client:
    """A storage backend and the registered memory that its calls need, as slots of 1 MiB."""

    def __init__(self, **options):
        self.store = open_store(Options.parse(options), moves_kv=True)
        memory = memoryview(mmap.mmap(-1, SLOT_BYTES * SLOT_COUNT))
        self.store.pin(memory)
        starts = range(0, len(memory), SLOT_BYTES)
        self.slots = [memory[start : start + SLOT_BYTES] for start in starts]

    def put(self, entries, first_slot=0, access_time=None):
        values = []
        for number, value in enumerate(entries.values(), start=first_slot):
            view = self.slots[number][: len(value)]
            view[:] = value
            values.append(view)
        self.store.put(list(entries), values, falling_times(len(entries), access_time))

    def get(self, keys, first_slot=0):
        """Return each key's value, or None if it is absent."""
        buffers = self.slots[first_slot : first_slot + len(keys)]
        for buffer in buffers:
            buffer[:] = BLANK_SLOT
        sizes = self.store.get(list(keys), buffers)
        found = zip(sizes, buffers, strict=True)
        return [None if size is None else bytes(buffer[:size]) for size, buffer in found]

    def find(self, keys, access_time=None):
        return self.store.find(list(keys), falling_times(len(keys), access_time))

    def sizes(self):
        """Return the size of every entry in the store, by key. No key may be listed twice."""
        listed = list(self.store.entries())
        sizes = dict(listed)
        assert len(sizes) == len(listed)
        return sizes

    def delete_all(self):
        self.store.delete(list(self.sizes()))

    def close(self):
        self.store.close()


def falling_times(count, first=None):
    """Return the access times of one prompt's entries, from its head to its tail."""
    first = first or time.time_ns()
    return [first - 1000 * position for position in range(count)]


def random_entries(seed, sizes):
    rng = random.Random(seed)
    return {rng.randbytes(32): rng.randbytes(size) for size in sizes}


def random_keys(seed, count):
    return list(random_entries(seed, [0] * count))


def sizes_of(entries):
    return {key: len(value) for key, value in entries.items()}


@contextmanager
def raises_store_error(pattern, cause):
    with pytest.raises(StoreError, match=pattern) as caught:
        yield caught
    assert caught.value.cause == cause


class Contract:
    @pytest.fixture
    def connect(self, place):
        """Return a function that makes another client of the store."""
        with ExitStack() as stack:
            yield lambda: stack.enter_context(closing(Client(**place)))

    def test_another_client_gets_what_one_put(self, connect):
        writer = connect()
        reader = connect()
        entries = random_entries("plain", [1, 129, 4096, 70001, SLOT_BYTES])
        assert reader.find(entries) == [False] * 5
        writer.put(entries)
        assert reader.find([ABSENT_KEY, *entries]) == [False] + [True] * 5
        assert reader.get([*entries, ABSENT_KEY]) == [*entries.values(), None]
        assert reader.sizes() == sizes_of(entries)

    def test_every_call_accepts_an_empty_list_of_keys(self, connect):
        client = connect()
        client.put({})
        client.store.delete([])
        assert client.find([]) == []
        assert client.get([]) == []
        assert client.sizes() == {}

    def test_an_entry_that_does_not_fit_stays_within_its_buffer(self, connect):
        client = connect()
        entries = random_entries("large", [5000])
        client.put(entries)
        slot = client.slots[1]
        slot[:] = bytes(SLOT_BYTES)
        (size,) = client.store.get(list(entries), [slot[:100]])
        assert size > 100
        assert not any(slot[100:])

    def test_an_entry_in_use_can_be_deleted_and_put_again(self, connect):
        client = connect()
        entries = random_entries("deleted", [300, 400])
        first, second = entries
        client.put(entries)
        assert client.find(entries) == [True, True]
        assert all(client.get(entries))
        client.store.delete([first, ABSENT_KEY])
        assert client.find(entries) == [False, True]
        client.put({first: b"new"})
        assert client.get([first, second]) == [b"new", entries[second]]

    def test_writers_that_race_leave_whole_entries(self, connect):
        clients = [connect(), connect()]
        keys = random_keys("race", 20)
        values = [bytes([writer]) * (200_000 + writer) for writer in range(8)]

        def write_and_read(writer):
            client = clients[writer % 2]
            for key in keys:
                client.put({key: values[writer]}, first_slot=writer)
                (found,) = client.get([key], first_slot=writer)
                assert found is None or found in values

        with ThreadPoolExecutor(8) as threads:
            list(threads.map(write_and_read, range(8)))
        for key in keys:
            assert clients[0].get([key])[0] in values
        assert len(clients[1].sizes()) == 20

    def test_a_lookup_of_a_thousand_keys(self, connect):
        client = connect()
        keys = random_keys("many", 1000)
        client.put(dict.fromkeys(keys[::100], b"x"))
        assert client.find(keys) == [number % 100 == 0 for number in range(1000)]
