"""The wrapper that seals entries: the backends' contract through it, and what it lets out."""

import importlib.metadata
import random
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing

import pytest

pytest.importorskip("cryptography", minversion="50")

from cryptography.exceptions import InvalidTag

from kvconn.config.options import Options
from kvconn.store.backends import check_store
from kvconn.store.backends.buffers import BufferPool
from kvconn.store.backends.sealed import cipher
from tests.helpers.store import places
from tests.helpers.store.contract import Client, Contract, random_entries, random_keys
from tests.helpers.store.engines import STORE_KINDS, entry_files, warnings
from tests.helpers.store.sealing import (
    CRC_OFFSET,
    HEADER_BYTES,
    SALT_OFFSET,
    SECRET,
    sealing,
    with_field,
    with_flipped_bit,
)

SEAL_BYTES = 144
keys_by_stored_key = {}  # Every key that a SealedClient has put.


class SealedClient(Client):
    """A client that translates a listing, which has the store's own keys and sizes."""

    def put(self, entries, *args, **kwargs):
        for key in entries:
            keys_by_stored_key[cipher.Cipher(SECRET).stored_key(key)] = key
        super().put(entries, *args, **kwargs)

    def sizes(self):
        listed = super().sizes().items()
        return {keys_by_stored_key[key]: size - SEAL_BYTES for key, size in listed}


@pytest.fixture(scope="module", params=STORE_KINDS)
def clients(request, tmp_path_factory):
    """Return two clients of one store. Tests share them, since Mooncake's are slow to close."""
    folder = tmp_path_factory.mktemp("sealed")
    with places.place(request.param, folder) as (options, _), ExitStack() as stack:
        options |= sealing(folder)
        yield [stack.enter_context(closing(SealedClient(**options))) for _ in range(2)]


class TestContract(Contract):
    @pytest.fixture
    def connect(self, clients):
        store = clients[0].store
        store.delete([key for key, _ in store.entries()])  # Listed keys work in other calls.
        return iter(clients).__next__


@pytest.fixture
def client(tmp_path):
    with closing(Client(store=f"file://{tmp_path}", **sealing(tmp_path))) as client:
        yield client


def test_no_change_to_a_sealed_entry_opens_or_leaves_any_of_its_value(client, tmp_path):
    entries = random_entries("changed", [200])
    (value,) = entries.values()
    client.put(entries)
    (file,) = entry_files(tmp_path)
    sealed = file.read_bytes()
    changes = [sealed + b"\0", value]
    for offset in range(len(sealed)):
        flipped = with_flipped_bit(sealed, offset)
        changes += [flipped, sealed[:offset]]
        if offset < CRC_OFFSET:
            changes.append(with_field(sealed, offset, flipped[offset : offset + 1]))
    for changed in changes:
        file.write_bytes(changed)
        assert client.get(entries) == [b""]
        left = bytes(client.slots[0][:300])
        assert value[:16] not in left
        assert value[-16:] not in left
    file.write_bytes(sealed)
    assert client.get(entries) == [value]


def test_entries_that_have_changed_places_do_not_open(client, tmp_path):
    entries = random_entries("swapped", [200, 200])
    client.put(entries)
    files = entry_files(tmp_path)
    sealed = [file.read_bytes() for file in files]
    for file, data in zip(files, reversed(sealed), strict=True):
        file.write_bytes(data)
    assert client.get(entries) == [b"", b""]


def test_a_library_that_leaves_what_it_decrypted_is_cleaned_up_after(client, monkeypatch):
    """cryptography 50 does that after a failed check, and later versions do not."""
    real_cipher = cipher.AESGCM

    class FailsAfterDecrypting:
        def __init__(self, key):
            self._cipher = real_cipher(key)

        def decrypt_into(self, *args):
            self._cipher.decrypt_into(*args)
            raise InvalidTag

    entries = random_entries("left", [5000])
    client.put(entries)
    monkeypatch.setattr(cipher, "AESGCM", FailsAfterDecrypting)
    assert client.get(entries) == [b""]
    assert not any(client.slots[0][:5000])


def test_an_entry_that_is_too_long_leaves_no_earlier_value_in_its_buffer(client):
    entries = random_entries("long", [5000])
    client.put(entries)  # This leaves the value in the first slot.
    buffer = client.slots[0][:1000]
    assert client.store.get(list(entries), [buffer])[0] > 1000
    assert not any(buffer)


def test_a_put_leaves_its_value_as_it_was_and_never_repeats_a_salt(client, tmp_path):
    value = random.Random(0).randbytes(1000)
    (key,) = random_keys("salt", 1)
    sealed = []
    for _ in range(3):
        client.put({key: value})
        assert client.slots[0][:1000] == value
        sealed.append(entry_files(tmp_path)[0].read_bytes())
        client.store.delete([key])
    assert len({data[SALT_OFFSET : SALT_OFFSET + 32] for data in sealed}) == 3
    assert len({data[HEADER_BYTES : HEADER_BYTES + 16] for data in sealed}) == 3


def test_stored_keys_hide_that_keys_begin_alike():
    keys = [b"8 bytes!" + key[8:] for key in random_keys("alike", 50)]
    ours = cipher.Cipher(SECRET)
    stored_keys = [ours.stored_key(key) for key in keys]
    for start in range(0, 32, 8):
        assert len({key[start : start + 8] for key in stored_keys}) == 50
    assert all(ours.has_prefix(key, b"8 bytes!") for key in stored_keys)
    assert not any(ours.has_prefix(key, b"8 others") for key in stored_keys)


def test_buffers_are_used_again_and_never_by_two_calls_at_once():
    made = []
    pool = BufferPool(made.append)

    def use(thread):
        rng = random.Random(thread)
        for _ in range(100):
            sizes = [rng.randrange(1, 1 << 20) for _ in range(2)]
            with pool.take(sizes) as parts:
                assert [len(part) for part in parts] == sizes
                fills = [bytes([2 * thread + number]) * sizes[number] for number in range(2)]
                parts[0][:] = fills[0]
                parts[1][:] = fills[1]
                assert [bytes(part) for part in parts] == fills

    with ThreadPoolExecutor(4) as threads:
        list(threads.map(use, range(4)))
    assert len(made) <= 2 * 4  # There are two sizes and four threads.


def test_an_old_cryptography_fails_at_start_up_and_only_a_store_needs_it(monkeypatch):
    monkeypatch.setattr(importlib.metadata, "version", lambda _: "49.0.0")
    with pytest.raises(ImportError, match=r"cryptography 50 or later.*\[encrypt\]"):
        check_store(Options.parse({"store": "file:///kv", "encrypt": True}))
    check_store(Options.parse({"store": "file:///kv"}))
    check_store(Options.parse({"encrypt": True}))


def test_the_default_secret_gets_a_warning_where_other_hosts_may_share(tmp_path, caplog):
    with places.place("redis", tmp_path) as (options, _):
        Client(**options, **sealing(tmp_path)).close()
        Client(store=f"file://{tmp_path}", encrypt=True).close()
        assert not warnings(caplog)
        Client(**options, encrypt=True).close()
    (warning,) = warnings(caplog)
    assert "other hosts will find none" in warning
    assert places.PASSWORD not in warning
