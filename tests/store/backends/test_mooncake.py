"""The Mooncake store, against a real master. Closing a client takes a second or two."""

import os
import signal
import socket
import subprocess
import sys
import time
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace

import pytest

from kvconn.config.options import Options
from kvconn.errors import StoreError
from kvconn.store.backends import mooncake, open_store
from kvconn.store.backends.base import name_of
from tests.helpers import ROOT
from tests.helpers.store.contract import SLOT, Client, Contract, random_entries
from tests.helpers.store.mooncake_servers import MooncakeMaster

SIZE = "16MiB"
ENTRY = random_entries("entry", 5000)
(KEY,), (VALUE,) = ENTRY.keys(), ENTRY.values()


@pytest.fixture(autouse=True)
def environment():
    """A store leaves its timeouts in the environment, where the next would take them as given."""

    def clear():
        for name in [name for name in os.environ if name.startswith("MC_")]:
            del os.environ[name]

    clear()
    yield
    clear()


@pytest.fixture
def stack():
    with ExitStack() as stack:
        yield stack


@pytest.fixture
def serve(tmp_path, stack):
    return lambda *args: stack.enter_context(MooncakeMaster(tmp_path, *args))


@pytest.fixture
def join(stack):
    def join(master, **options):
        client = Client(**{"store": master.url, "store_size": SIZE} | options)
        stack.callback(client.store.close)
        return client

    return join


@pytest.fixture
def spawn(stack):
    """Runs `code` with a `client`, in a process that lives until its input ends."""

    def spawn(master, code, **options):
        options = {"store": master.url, "store_size": SIZE} | options
        script = (
            "import sys, types\n"
            "sys.modules['kvconn'] = package = types.ModuleType('kvconn')  # spares us torch\n"
            "package.__path__ = ['kvconn']\n"
            "from tests.helpers.store.contract import Client\n"
            f"client, KEY, ENTRY = Client(**{options}), {KEY}, {ENTRY}\n"
            f"{code}\n"
            "print('ready', flush=True)\n"
            "sys.stdin.read()"
        )
        process = subprocess.Popen(
            [sys.executable, "-c", script],
            cwd=ROOT,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
        )
        stack.enter_context(process)
        stack.callback(process.kill)
        assert process.stdout.readline() == b"ready\n"
        return process

    return spawn


@contextmanager
def frozen(process):
    process.send_signal(signal.SIGSTOP)
    os.waitpid(process.pid, os.WUNTRACED)
    try:
        yield
    finally:
        process.send_signal(signal.SIGCONT)


def eventually(attempt):
    deadline = time.monotonic() + 30
    while True:
        try:
            if attempt():
                return True
        except StoreError:
            if time.monotonic() > deadline:
                raise
        assert time.monotonic() < deadline
        time.sleep(0.05)


def round_trip(client):
    client.put(ENTRY)
    return client.get(ENTRY) == [VALUE]


@pytest.fixture(scope="module")
def lasting(tmp_path_factory):
    """A master and two clients, which outlast a test because closing them is slow."""
    folder = tmp_path_factory.mktemp("master")
    with MooncakeMaster(folder, "--put_start_discard_timeout_sec=2") as master:
        clients = [Client(store=master.url, store_size=SIZE) for _ in range(2)]
        yield master, clients
        for client in clients:
            client.store.close()


@pytest.fixture
def shared(lasting):
    _, (client, _) = lasting
    client.store.delete([key for key, _ in client.store.entries()])
    return lasting


class TestContract(Contract):
    @pytest.fixture
    def connect(self, shared):
        return iter(shared[1]).__next__


def test_a_master_that_starts_late_and_then_restarts(serve, join):
    master = serve()
    master.stop()
    client = join(master)
    with pytest.raises(StoreError, match=r"^its master refuses connections; start it$"):
        client.find(ENTRY)
    master.start()
    assert round_trip(client)

    master.stop()
    with pytest.raises(StoreError, match=r"^the connection to its master broke$"):
        client.get(ENTRY)
    with pytest.raises(StoreError, match="refuses connections"):
        client.put(ENTRY)
    master.start()
    assert eventually(lambda: client.find(ENTRY) == [False])
    assert eventually(lambda: round_trip(client))


def test_a_frozen_master_is_never_waited_for_with_the_gil(serve, join):
    master = serve()
    client, newcomer = join(master, timeout=1), join(master, timeout=0.1)
    assert round_trip(client)
    with frozen(master.process):
        for caller in client, newcomer:  # a `setup` that timed out would have another message
            with pytest.raises(StoreError, match=r"^its master does not answer$"):
                caller.find(ENTRY)
    assert eventually(lambda: client.get(ENTRY) == [VALUE])

    native = client.store._client._native
    with frozen(master.process):
        client.store.close()
        assert native.health_check() != 1  # 1 is closed
    with pytest.raises(StoreError, match=r"^it is closed$"):
        client.find(ENTRY)
    native.close()


def test_a_lender_that_freezes_and_then_dies(serve, join, spawn):
    master = serve("--client_ttl=4")
    lender = spawn(master, "client.put(ENTRY)")
    client = join(master, store_size=0, timeout=1)
    assert client.get(ENTRY) == [VALUE]
    lost = r"^a process that contributes memory to it is dead, frozen or unreachable$"
    with frozen(lender), pytest.raises(StoreError, match=lost):
        client.get(ENTRY)
    assert eventually(lambda: client.get(ENTRY, first_slot=1) == [VALUE])
    assert client.slots[0] == b"\xa5" * SLOT  # the answer to the failed get went nowhere

    lender.kill()
    lender.wait()
    with pytest.raises(StoreError, match=lost):
        client.get(ENTRY)
    assert eventually(lambda: client.get(ENTRY) == [None])
    with pytest.raises(StoreError, match="nobody lends it memory; set store_size above 0"):
        client.put(ENTRY)
    spawn(master, "client.find(ENTRY)")
    assert round_trip(client)


def test_a_writer_that_is_killed_blocks_its_key_for_a_while(shared, spawn):
    master, (client, _) = shared
    begin = f"assert client.store._client._native.batch_put_session_start([{name_of(KEY)!r}], [9]) == [0]"
    spawn(master, f"client.find(ENTRY); {begin}", store_size=0).kill()
    client.store.delete([KEY])
    client.put(ENTRY)
    assert (client.find(ENTRY), client.get(ENTRY)) == ([False], [None])
    assert not list(client.store.entries())
    assert eventually(lambda: round_trip(client))


def test_a_full_store_evicts_what_is_not_in_use(serve, join):
    client = join(serve("--default_kv_lease_ttl=1h"))
    entries = random_entries("full", *[SLOT] * 60)
    keys = list(entries)
    for start in range(0, 40, 10):
        client.put({key: entries[key] for key in keys[start : start + 10]})
    assert client.get([keys[0], keys[39]]) == [None, entries[keys[39]]]

    with pytest.raises(StoreError, match=r"^it is full, .*; raise store_size$"):
        for key in keys[40:]:
            client.put({key: entries[key]})
            client.find([key])  # which leases it
    client.store.delete(keys)
    assert round_trip(client)


def test_only_our_own_keys_on_our_own_master_are_listed(shared, serve, spawn, monkeypatch):
    _, (client, _) = shared
    entries = random_entries("listed", *range(1, 121))
    for key, value in entries.items():
        client.put({key: value})
    for name in "other", "kvconn-" + "0" * 72, name_of(KEY) + "x", f"x\n{name_of(KEY)}":
        address = mooncake.address_of(client.slots[0])
        assert client.store._client._native.batch_put_from([name], [address], [9]) == [0]
    assert dict(client.store.entries()) == {key: len(value) for key, value in entries.items()}

    other = serve()
    spawn(other, "client.put(ENTRY)")
    monkeypatch.setattr(client.store, "_metrics_port", other.metrics_port)
    with pytest.raises(StoreError, match=r"belongs to another master; .*\?metrics_port="):
        list(client.store.entries())
    other.stop()
    with pytest.raises(StoreError, match=r"lists no keys on port .*\?metrics_port="):
        list(client.store.entries())


def test_a_scheduler_beside_a_rank_lends_nothing_and_both_stay_on_loopback(serve, join, stack):
    master, before = serve(), mooncake.sockets.open_sockets()
    options = Options.parse({"store": master.url, "store_size": SIZE, "host": "127.0.0.0/8"})
    scheduler = stack.enter_context(closing(open_store(options)))
    with pytest.raises(StoreError, match="nobody lends it memory"):
        scheduler.put([KEY], [memoryview(VALUE)], [0])
    rank = join(master)
    rank.put(ENTRY)
    assert rank.get([KEY, KEY]) == [VALUE, VALUE]
    assert scheduler.find([KEY], [0]) == [True]

    devices = []
    for fd, _ in mooncake.sockets.open_sockets() - before:
        with socket.socket(fileno=os.dup(fd)) as found:
            if found.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN):
                devices.append(found.getsockopt(socket.SOL_SOCKET, socket.SO_BINDTODEVICE, 16))
    assert devices == [b"lo\0"] * 4


def test_a_metadata_server_that_starts_late(serve, join):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    master = serve()
    client = join(master, store=f"{master.url}&metadata=http://127.0.0.1:{port}/metadata")
    with pytest.raises(StoreError, match=r"^its metadata server refuses connections"):
        client.find(ENTRY)
    serve(
        "--enable_http_metadata_server",
        "--http_metadata_server_host=127.0.0.1",
        f"--http_metadata_server_port={port}",
    )
    assert eventually(lambda: round_trip(client))
    client.store.close()


def test_a_process_exits_cleanly_while_a_thread_is_in_a_call(serve, spawn):
    code = """
import contextlib, threading
def ask():
    with contextlib.suppress(RuntimeError):
        while True:
            client.get(ENTRY)
client.put(ENTRY)
threading.Thread(target=ask, daemon=True).start()"""
    process = spawn(serve(), code)
    process.stdin.close()
    assert process.wait(60) == 0


def test_more_memory_than_there_is(serve, join):
    with pytest.raises(StoreError, match=r"cannot start; .* store_size fits in memory$"):
        join(serve(), store_size="1024TiB").find(ENTRY)


@pytest.mark.parametrize(
    "settings, size, message",
    [
        ({}, 1 << 20, "16MiB or more"),
        ({"protocol": "tpc"}, 0, "protocol is tcp"),
        ({"metadata": "htp://127.0.0.1:1"}, 0, "metadata is P2PHANDSHAKE"),
        ({"metrics_port": "x"}, 0, "metrics_port is a number"),
    ],
)
def test_bad_settings_are_refused_before_any_connection(settings, size, message):
    options = Options.parse({"store": "mooncake://127.0.0.1:1", "store_size": size})
    with pytest.raises(ValueError, match=message):
        open_store(replace(options, store=replace(options.store, settings=settings)))


def test_a_missing_library_says_what_to_install(monkeypatch):
    options = Options.parse({"store": "mooncake://127.0.0.1:1"})
    monkeypatch.setitem(sys.modules, "mooncake.store", None)
    with pytest.raises(ImportError, match="apt-get install libibverbs1"):
        mooncake.MooncakeStore(options.store, options, contributes_memory=False)


def test_the_users_own_variables_stand():
    os.environ["MC_LOG_LEVEL"] = "WARNING"
    open_store(Options.parse({"store": "mooncake://127.0.0.1:1", "timeout": 7})).close()
    assert (os.environ["MC_LOG_LEVEL"], os.environ["MC_RPC_TIMEOUT_MS"]) == ("WARNING", "7000")
