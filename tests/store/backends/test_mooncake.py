"""The Mooncake backend, against a real master. Closing a client takes a second or two."""

import os
import socket
import subprocess
import sys
import textwrap
import time
from contextlib import ExitStack, closing
from dataclasses import replace

import pytest

from kvconn.config.options import Options
from kvconn.errors import Cause, StoreError
from kvconn.store.backends import open_store
from kvconn.store.backends.base import name_of
from kvconn.store.backends.mooncake.client import address_of
from kvconn.store.backends.mooncake.sockets import open_sockets
from tests.helpers import ROOT
from tests.helpers.store.contract import (
    BLANK_SLOT,
    SLOT_BYTES,
    Client,
    Contract,
    raises_store_error,
    random_entries,
    sizes_of,
)
from tests.helpers.store.mooncake_servers import MooncakeMaster, skip_without_mooncake
from tests.helpers.store.places import frozen

STORE_SIZE = "16MiB"
ENTRY = random_entries("entry", [5000])
(KEY,) = ENTRY
VALUE = ENTRY[KEY]
NO_MEMORY = "no process contributes memory to it; set store_size above 0"
NATIVE_CLOSED = 1  # What the native client's health check returns after it was closed.

CHILD_SCRIPT = """
import sys
from tests.helpers.store.contract import Client
client = Client(**{options})
ENTRY = {entry}
{code}
print("ready", flush=True)
sys.stdin.read()
"""


@pytest.fixture(autouse=True)
def clean_environment():
    """Remove the timeouts that one store sets, which the next would take for the user's own."""
    skip_without_mooncake()
    remove_mooncake_variables()
    yield
    remove_mooncake_variables()


def remove_mooncake_variables():
    for name in list(os.environ):
        if name.startswith("MC_"):
            del os.environ[name]


@pytest.fixture
def stack():
    with ExitStack() as stack:
        yield stack


@pytest.fixture
def start_master(tmp_path, stack):
    return lambda *args: stack.enter_context(MooncakeMaster(tmp_path, *args))


@pytest.fixture
def client_of(stack):
    def client_of(master, **options):
        options = {"store": master.url, "store_size": STORE_SIZE} | options
        return stack.enter_context(closing(Client(**options)))

    return client_of


@pytest.fixture
def run_in_child(stack):
    """Return a function that runs `code` with a `client`, in a process that then waits.

    The process ends when its standard input is closed.
    """

    def run_in_child(master, code, **options):
        options = {"store": master.url, "store_size": STORE_SIZE} | options
        script = CHILD_SCRIPT.format(options=options, entry=ENTRY, code=textwrap.dedent(code))
        process = subprocess.Popen(
            [sys.executable, "-c", script], cwd=ROOT, stdin=subprocess.PIPE, stdout=subprocess.PIPE
        )
        stack.enter_context(process)
        stack.callback(process.kill)
        assert process.stdout.readline() == b"ready\n"
        return process

    return run_in_child


@pytest.fixture(scope="module")
def shared_master(tmp_path_factory):
    folder = tmp_path_factory.mktemp("master")
    with MooncakeMaster(folder, "--put_start_discard_timeout_sec=2") as master:
        yield master


@pytest.fixture(scope="module")
def shared_clients(shared_master):
    """Return two clients that several tests share, because closing a client is slow."""
    clients = [Client(store=shared_master.url, store_size=STORE_SIZE) for _ in range(2)]
    yield clients
    for client in clients:
        client.close()


@pytest.fixture
def shared_client(shared_clients):
    """Return the first shared client, with the store emptied."""
    shared_clients[0].delete_all()
    return shared_clients[0]


def native_of(client):
    return client.store._client._native


def wait_for(attempt):
    """Repeat `attempt` until it returns something true. It may raise StoreError meanwhile."""
    deadline = time.monotonic() + 30
    while True:
        try:
            if attempt():
                return
        except StoreError:
            if time.monotonic() > deadline:
                raise
        assert time.monotonic() < deadline
        time.sleep(0.05)


def round_trips(client):
    client.put(ENTRY)
    return client.get(ENTRY) == [VALUE]


class TestContract(Contract):
    @pytest.fixture
    def connect(self, shared_client, shared_clients):
        unused = iter(shared_clients)
        return lambda: next(unused)


@pytest.mark.slow
def test_a_master_that_starts_late_and_then_restarts(start_master, client_of):
    master = start_master()
    master.stop()
    client = client_of(master)
    with raises_store_error("^its master refuses connections; start it$", Cause.CONNECTION):
        client.find(ENTRY)
    master.start()
    assert round_trips(client)

    master.stop()
    with raises_store_error("^the connection to its master broke$", Cause.CONNECTION):
        client.get(ENTRY)
    with raises_store_error("refuses connections", Cause.CONNECTION):
        client.put(ENTRY)
    master.start()
    wait_for(lambda: client.find(ENTRY) == [False])
    wait_for(lambda: round_trips(client))


@pytest.mark.slow
def test_a_frozen_master_is_never_waited_for_with_the_gil(start_master, client_of):
    master = start_master()
    client = client_of(master, timeout=1)
    newcomer = client_of(master, timeout=0.1)
    assert round_trips(client)
    with frozen(master.process):
        # If the newcomer had called `setup`, its error would have another message.
        for caller in (client, newcomer):
            with raises_store_error("^its master does not answer$", Cause.TIMEOUT):
                caller.find(ENTRY)
    wait_for(lambda: client.get(ENTRY) == [VALUE])

    native = native_of(client)
    with frozen(master.process):
        client.close()
        assert native.health_check() != NATIVE_CLOSED
    with raises_store_error("^it is closed$", Cause.OTHER):
        client.find(ENTRY)
    native.close()


@pytest.mark.slow
def test_the_holder_of_an_entry_freezes_and_then_dies(start_master, client_of, run_in_child):
    master = start_master("--client_ttl=4")
    holder = run_in_child(master, "client.put(ENTRY)")
    client = client_of(master, store_size=0, timeout=1)
    assert client.get(ENTRY) == [VALUE]
    lost = "^a process that contributes memory to it is dead, frozen or unreachable$"
    with frozen(holder), raises_store_error(lost, Cause.OTHER):
        client.get(ENTRY)
    wait_for(lambda: client.get(ENTRY, first_slot=1) == [VALUE])
    assert client.slots[0] == BLANK_SLOT  # The late answer to the failed read was not written.

    holder.kill()
    holder.wait()
    with raises_store_error(lost, Cause.OTHER):
        client.get(ENTRY)
    wait_for(lambda: client.get(ENTRY) == [None])
    with raises_store_error(NO_MEMORY, Cause.NO_ROOM):
        client.put(ENTRY)
    run_in_child(master, "client.find(ENTRY)")
    assert round_trips(client)


@pytest.mark.slow
def test_a_killed_writer_blocks_its_key_for_a_while(shared_master, shared_client, run_in_child):
    begin_a_write = f"""
        client.find(ENTRY)
        native = client.store._client._native
        assert native.batch_put_session_start([{name_of(KEY)!r}], [9]) == [0]
    """
    run_in_child(shared_master, begin_a_write, store_size=0).kill()
    shared_client.store.delete([KEY])
    shared_client.put(ENTRY)
    assert shared_client.find(ENTRY) == [False]
    assert shared_client.get(ENTRY) == [None]
    assert not shared_client.sizes()
    wait_for(lambda: round_trips(shared_client))


@pytest.mark.slow
def test_a_full_store_evicts_what_is_not_in_use(start_master, client_of):
    client = client_of(start_master("--default_kv_lease_ttl=1h"))
    entries = random_entries("full", [SLOT_BYTES] * 60)
    keys = list(entries)
    for start in range(0, 40, 10):
        client.put({key: entries[key] for key in keys[start : start + 10]})
    assert client.get([keys[0], keys[39]]) == [None, entries[keys[39]]]

    with raises_store_error("^it is full, .*; raise store_size$", Cause.NO_ROOM):
        for key in keys[40:]:
            client.put({key: entries[key]})
            client.find([key])  # The master now keeps this entry for an hour.
    client.store.delete(keys)
    assert round_trips(client)


@pytest.mark.slow
def test_only_our_own_keys_on_our_own_master_are_listed(
    shared_client, start_master, run_in_child, monkeypatch
):
    entries = random_entries("listed", range(1, 121))
    for key, value in entries.items():
        shared_client.put({key: value})
    address = address_of(shared_client.slots[0])
    for name in ("other", "kvconn-" + "0" * 72, name_of(KEY) + "x", f"x\n{name_of(KEY)}"):
        assert native_of(shared_client).batch_put_from([name], [address], [9]) == [0]
    assert shared_client.sizes() == sizes_of(entries)

    other = start_master()
    run_in_child(other, "client.put(ENTRY)")
    monkeypatch.setattr(shared_client.store, "_metrics_port", other.metrics_port)
    with raises_store_error(r"belongs to another master; .*\?metrics_port=", Cause.OTHER):
        shared_client.sizes()
    other.stop()
    with raises_store_error(r"lists no keys on port .*\?metrics_port=", Cause.OTHER):
        shared_client.sizes()


@pytest.mark.slow
def test_only_a_rank_contributes_memory_and_all_listen_on_loopback(start_master, client_of, stack):
    master = start_master()
    sockets_before = open_sockets()
    options = Options.parse({"store": master.url, "store_size": STORE_SIZE, "host": "127.0.0.0/8"})
    scheduler = stack.enter_context(closing(open_store(options)))
    with raises_store_error(NO_MEMORY, Cause.NO_ROOM):
        scheduler.put([KEY], [memoryview(VALUE)], [0])
    rank = client_of(master)
    rank.put(ENTRY)
    assert rank.get([KEY, KEY]) == [VALUE, VALUE]
    assert scheduler.find([KEY], [0]) == [True]

    devices = []
    for new in open_sockets() - sockets_before:
        with socket.socket(fileno=os.dup(new.fd)) as copy:
            if copy.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN):
                devices.append(copy.getsockopt(socket.SOL_SOCKET, socket.SO_BINDTODEVICE, 16))
    assert devices == [b"lo\0"] * 4


@pytest.mark.slow
def test_a_metadata_server_that_starts_late(start_master, client_of):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    master = start_master()
    client = client_of(master, store=f"{master.url}&metadata=http://127.0.0.1:{port}/metadata")
    with raises_store_error("^its metadata server refuses connections", Cause.CONNECTION):
        client.find(ENTRY)
    start_master(
        "--enable_http_metadata_server",
        "--http_metadata_server_host=127.0.0.1",
        f"--http_metadata_server_port={port}",
    )
    wait_for(lambda: round_trips(client))
    client.close()  # This must come before the metadata server stops.


@pytest.mark.slow
def test_a_process_exits_cleanly_while_a_thread_is_in_a_call(start_master, run_in_child):
    read_in_a_thread = """
        import contextlib, threading
        def read_forever():
            with contextlib.suppress(RuntimeError):
                while True:
                    client.get(ENTRY)
        client.put(ENTRY)
        threading.Thread(target=read_forever, daemon=True).start()
    """
    process = run_in_child(start_master(), read_in_a_thread)
    process.stdin.close()
    assert process.wait(60) == 0


@pytest.mark.slow
def test_a_store_size_beyond_the_memory_is_named(start_master, client_of):
    client = client_of(start_master(), store_size="1024TiB")
    with raises_store_error("cannot start; .* store_size fits in memory$", Cause.OTHER):
        client.find(ENTRY)


@pytest.mark.parametrize(
    ("settings", "size", "message"),
    [
        ({}, 1 << 20, "16MiB or more"),
        ({"protocol": "tpc"}, 0, "protocol is tcp"),
        ({"metadata": "htp://127.0.0.1:1"}, 0, "metadata is P2PHANDSHAKE"),
        ({"metrics_port": "x"}, 0, "metrics_port is a number"),
    ],
)
def test_bad_settings_are_refused_before_any_connection(settings, size, message):
    options = Options.parse({"store": "mooncake://127.0.0.1:1", "store_size": size})
    location = replace(options.store, settings=settings)
    with pytest.raises(ValueError, match=message):
        open_store(replace(options, store=location))


def test_a_library_that_does_not_load_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "mooncake.store", None)
    with pytest.raises(ImportError, match="apt-get install libibverbs1"):
        open_store(Options.parse({"store": "mooncake://127.0.0.1:1"}))


def test_the_users_own_variables_are_kept():
    os.environ["MC_LOG_LEVEL"] = "WARNING"
    open_store(Options.parse({"store": "mooncake://127.0.0.1:1", "timeout": 7})).close()
    assert os.environ["MC_LOG_LEVEL"] == "WARNING"
    assert os.environ["MC_RPC_TIMEOUT_MS"] == "7000"
