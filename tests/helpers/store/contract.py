"""What every store does. A test module inherits `Contract` and supplies the fixture `place`."""

import mmap
import random
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest

from kvconn.config.options import Options
from kvconn.store.backends import open_store

SLOT, SLOTS = 1 << 20, 16


class Client:
    """A store, with the pinned memory that its calls need."""

    def __init__(self, **options):
        self.store = open_store(Options.parse(options), rank=True)
        memory = memoryview(mmap.mmap(-1, SLOT * SLOTS))
        self.store.pin(memory)
        self.slots = [memory[i * SLOT : (i + 1) * SLOT] for i in range(SLOTS)]

    def put(self, entries, first_slot=0, stamp=None):
        views = [
            s[: len(v)] for s, v in zip(self.slots[first_slot:], entries.values(), strict=False)
        ]
        for view, value in zip(views, entries.values(), strict=True):
            view[:] = value
        self.store.put(list(entries), views, stamps(entries, stamp))

    def get(self, keys, first_slot=0):
        buffers = self.slots[first_slot : first_slot + len(keys)]
        for buffer in buffers:
            buffer[:] = b"\xa5" * SLOT
        sizes = self.store.get(list(keys), buffers)
        return [n and bytes(buffer[:n]) for n, buffer in zip(sizes, buffers, strict=True)]

    def find(self, keys, stamp=None):
        return self.store.find(list(keys), stamps(keys, stamp))


def stamps(keys, now=None):
    now = now or time.time_ns()
    return [now - 1000 * i for i in range(len(keys))]


def random_entries(seed, *sizes):
    rng = random.Random(seed)
    return {rng.randbytes(32): rng.randbytes(size) for size in sizes}


class Contract:
    """`place` is the options of a store that holds none of kvconn's entries."""

    @pytest.fixture
    def connect(self, place):
        with ExitStack() as stack:

            def connect(**options):
                client = Client(**place | options)
                stack.callback(client.store.close)
                return client

            yield connect

    def test_another_client_gets_what_one_put(self, connect):
        writer, reader = connect(), connect()
        entries = random_entries("plain", 1, 129, 4096, 70001, SLOT)
        absent = bytes(32)
        assert reader.find(entries) == [False] * 5
        writer.put(entries)
        assert reader.find([absent, *entries]) == [False] + [True] * 5
        assert reader.get([*entries, absent]) == [*entries.values(), None]
        assert dict(reader.store.entries()) == {key: len(v) for key, v in entries.items()}

    def test_no_keys_are_no_work(self, connect):
        client = connect()
        client.put({})
        client.store.delete([])
        assert client.find([]) == client.get([]) == list(client.store.entries()) == []

    def test_an_entry_that_does_not_fit_stays_within_its_buffer(self, connect):
        client, entries = connect(), random_entries("large", 5000)
        client.put(entries)
        client.slots[1][:] = bytes(SLOT)
        (size,) = client.store.get(list(entries), [client.slots[1][:100]])
        assert size > 100 and not any(client.slots[1][100:])

    def test_an_entry_in_use_can_be_deleted_and_put_again(self, connect):
        client, entries = connect(), random_entries("deleted", 300, 400)
        first, second = entries
        client.put(entries)
        assert client.find(entries) == [True, True] and all(client.get(entries))
        client.store.delete([first, bytes(32)])
        assert client.find(entries) == [False, True]
        client.put({first: b"new"})
        assert client.get([first, second]) == [b"new", entries[second]]

    def test_writers_that_race_leave_whole_entries(self, connect):
        clients, keys = [connect(), connect()], list(random_entries("race", *[0] * 20))
        values = [bytes([i]) * (200_000 + i) for i in range(8)]

        def write_and_read(i):
            for key in keys:
                clients[i % 2].put({key: values[i]}, i)
                assert clients[i % 2].get([key], i)[0] in [*values, None]

        with ThreadPoolExecutor(8) as pool:
            list(pool.map(write_and_read, range(8)))
        assert all(clients[0].get([key])[0] in values for key in keys)
        assert len(list(clients[1].store.entries())) == 20

    def test_a_lookup_of_a_thousand_keys(self, connect):
        client, keys = connect(), list(random_entries("many", *[0] * 1000))
        client.put(dict.fromkeys(keys[::100], b"x"))
        assert client.find(keys) == [i % 100 == 0 for i in range(1000)]
