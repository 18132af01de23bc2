import logging
import os
import signal
import socket
import threading
import time
import traceback
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from urllib.parse import quote, urlencode

import pytest
from redis.crc import key_slot

from kvconn.errors import StoreError
from kvconn.store.backends.base import name_of
from tests.helpers.store.contract import Client, Contract, random_entries
from tests.helpers.store.redis_servers import (
    HOST,
    RedisCluster,
    RedisServer,
    make_certificates,
    wait_until,
)

MARK = "hunter2"
PASSWORD = f"{MARK} p@ss:/?#%41&='\"\\é"
VALUE = b"what a prompt left behind"
ENTRIES = dict.fromkeys(random_entries("redis", *[0] * 12), VALUE)
KEY = next(iter(ENTRIES))
TIMEOUT = 0.5


@pytest.fixture(autouse=True)
def no_secret_is_logged(caplog, monkeypatch):
    monkeypatch.delenv("KVCONN_STORE_PASSWORD", raising=False)
    caplog.set_level(logging.DEBUG)
    yield
    for record in caplog.get_records("call"):
        assert_no_secret(logging.Formatter().format(record))


@pytest.fixture
def server(tmp_path):
    with RedisServer(tmp_path, PASSWORD) as server:
        yield server


@pytest.fixture(scope="module")
def running_cluster(tmp_path_factory):
    with RedisCluster(tmp_path_factory.mktemp("cluster"), PASSWORD) as cluster:
        yield cluster


@pytest.fixture
def cluster(running_cluster):
    for node in running_cluster.nodes:
        node.admin.flushall()
    return running_cluster


@pytest.fixture(scope="module")
def tls_server(tmp_path_factory):
    folder = make_certificates(tmp_path_factory.mktemp("tls"))
    with RedisServer(folder, PASSWORD, tls=folder) as server:
        yield server


@pytest.fixture
def client_of():
    with ExitStack() as stack:

        def client_of(url, **options):
            client = Client(store=url, **options)
            stack.callback(client.store.close)
            return client

        yield client_of


def url_of(server, user="", password=PASSWORD, scheme="redis", host=HOST):
    return f"{scheme}://{user}:{quote(password, safe='')}@{host}:{server.port}"


def assert_no_secret(text):
    assert MARK not in text and VALUE.decode() not in text


def assert_works(client):
    client.put(ENTRIES)
    assert all(client.find(ENTRIES)) and client.get(ENTRIES) == list(ENTRIES.values())
    assert dict(client.store.entries()) == dict.fromkeys(ENTRIES, len(VALUE))


@contextmanager
def fails(message):
    with pytest.raises(StoreError, match=message) as caught:
        yield
    error = caught.value
    assert_no_secret("".join(traceback.format_exception(error)) + repr(error.__context__))


def assert_all_calls_fail(client, message):
    for call in (client.find, client.get, client.put, client.store.delete):
        with fails(message):
            call(ENTRIES)
    with fails(message):
        list(client.store.entries())


@contextmanager
def frozen(*servers):
    for server in servers:
        server.process.send_signal(signal.SIGSTOP)
        os.waitpid(server.process.pid, os.WUNTRACED)
    try:
        yield
    finally:
        for server in servers:
            server.process.send_signal(signal.SIGCONT)


@contextmanager
def one_timeout():
    start = time.monotonic()
    with fails(f"it did not answer within {TIMEOUT} s"):
        yield
    assert time.monotonic() - start < 2 * TIMEOUT


class TestServer(Contract):
    @pytest.fixture
    def place(self, server):
        return {"store": server.url + "/3"}


class TestCluster(Contract):
    @pytest.fixture
    def place(self, cluster):
        return {"store": cluster.url}


class TestTls(Contract):
    @pytest.fixture
    def place(self, tls_server):
        tls_server.admin.flushall()
        return {"store": tls_server.url}


def test_databases_are_apart(server, client_of):
    assert_works(client_of(server.url + "/3"))
    assert not any(client_of(server.url).find(ENTRIES))
    assert_all_calls_fail(client_of(server.url + "/99"), "^it has no such database$")


def test_foreign_keys_are_never_listed(server, client_of):
    name = name_of(bytes(32))
    names = ["other", "kvconn-", name[:-1], name + "0", name[:-8] + "0" * 8, b"kvconn-\xff"]
    server.admin.mset(dict.fromkeys([*names, *(f"kvconn-{i}" for i in range(3000))], "x"))
    server.admin.rpush(name, "x")
    assert_works(client_of(server.url))


def test_a_lookup_counts_as_a_use_and_a_listing_does_not(server, client_of):
    client, (used, unused, *_) = client_of(server.url), ENTRIES
    for key in (used, unused):
        server.admin.set(name_of(key), VALUE)
        dump = server.admin.dump(name_of(key))
        server.admin.restore(name_of(key), 0, dump, replace=True, idletime=1000)
    if b"NO-TOUCH" in b"".join(server.call("CLIENT", "HELP")):
        assert len(list(client.store.entries())) == 2
    client.find([used])
    assert server.admin.object("idletime", name_of(used)) < 500
    assert server.admin.object("idletime", name_of(unused)) > 500


def test_a_lookup_takes_tails_first(server, client_of):
    server.admin.config_set("slowlog-log-slower-than", 0)
    client_of(server.url).find(ENTRIES)
    newest_first = [entry[3] for entry in server.call("SLOWLOG", "GET", 100)]
    assert [c[1].decode() for c in newest_first if c[0] == b"STRLEN"] == [*map(name_of, ENTRIES)]


def test_a_large_entry_that_does_not_fit_leaves_the_next_whole(server, client_of):
    store, entries = client_of(server.url).store, random_entries("large", 20 << 20, 20 << 20)
    store.put(list(entries), [memoryview(value) for value in entries.values()], [2, 1])
    buffers = [bytearray(10), bytearray(20 << 20)]
    assert store.get(list(entries), [memoryview(b) for b in buffers]) == [20 << 20] * 2
    assert buffers[1] == list(entries.values())[1]


def test_a_server_that_is_down_and_comes_back(server, client_of):
    early = client_of(server.url)
    assert_works(early)
    server.stop()
    late = client_of(server.url)
    for client in (early, late):
        assert_all_calls_fail(client, "^it refuses connections; check that it is running$")
    server.start()
    assert_works(early)
    assert_works(late)


def test_connections_that_died_while_idle_go_unnoticed(server, client_of):
    client = client_of(server.url)
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(client.find, [ENTRIES] * 64))
    assert server.admin.client_kill_filter(_type="normal", skipme=True)
    assert client.get([KEY]) == [None]
    server.stop()
    server.start()
    assert_works(client)


def test_a_frozen_server_costs_one_timeout(server, client_of):
    reader, writer, new = (client_of(server.url, timeout=TIMEOUT) for _ in range(3))
    assert_works(reader)
    assert_works(writer)
    with frozen(server):
        with one_timeout():
            reader.get(ENTRIES)
        with one_timeout():
            writer.store.put([bytes(32)], [memoryview(bytes(64 << 20))], [1])
        with one_timeout():
            new.find(ENTRIES)
    for client in (reader, writer, new):
        assert_works(client)


def test_close_waits_for_no_call_and_leaves_no_connection(server, client_of):
    client = client_of(server.url, timeout=30)
    with ThreadPoolExecutor(1) as pool:
        server.call("CLIENT", "PAUSE", 30_000, "WRITE")
        call = pool.submit(client.put, {KEY: VALUE})
        wait_until(lambda: server.admin.info()["blocked_clients"])
        client.store.close()
        assert not call.done()
        server.call("CLIENT", "UNPAUSE")
        call.result()
    wait_until(lambda: len(server.admin.client_list()) == 1)


def test_passwords_that_do_not_fit(server, client_of):
    wrong, none = client_of(url_of(server, password=MARK)), client_of(url_of(server, password=""))
    assert_all_calls_fail(wrong, "^it refuses the user or the password$")
    assert_all_calls_fail(none, "^it needs a password; put it in the URL or in KVCONN_STORE_PASS")
    assert_no_secret(repr(wrong.store) + repr(vars(wrong.store)))
    server.admin.config_set("requirepass", MARK)
    assert_works(wrong)
    server.admin.config_set("requirepass", "")
    assert_works(none)
    assert_all_calls_fail(client_of(server.url), "^it takes no password; leave it out$")


@pytest.mark.parametrize(("command", "password"), [("AUTH", MARK * 30), ("SET", "")])
def test_what_a_server_quotes_is_left_out(tmp_path, client_of, command, password):
    with RedisServer(tmp_path, None, "--rename-command", command, "") as server:
        client = client_of(url_of(server, password=password))
        with fails('^it answered "unknown command"$'):
            client.put(ENTRIES)


@pytest.mark.parametrize("kind", ["server", "cluster"])
def test_a_user_with_the_fewest_rights(request, client_of, kind):
    place = request.getfixturevalue(kind)
    nodes = place.nodes if kind == "cluster" else [place]
    for node in nodes:
        node.call("ACL", "SETUSER", "engine", "reset", "on", ">" + PASSWORD)
    client = client_of(url_of(nodes[0], "engine"))
    assert_all_calls_fail(client, r"^its ACL refuses the user; allow ~kvconn-\* \+get")
    rights = "~kvconn-* +get +set +strlen +del +scan" + " +cluster|slots" * (kind == "cluster")
    for node in nodes:
        node.call("ACL", "SETUSER", "engine", *rights.split())
    assert_works(client)


def test_a_full_server(server, client_of):
    client, entries = client_of(server.url), random_entries("full", *[1 << 20] * 16)
    server.admin.config_set("maxmemory", "8mb")
    with fails("^it is full; set its maxmemory-policy to allkeys-lru$"):
        client.put(entries)
    assert client.find(entries)[0]
    server.admin.config_set("maxmemory-policy", "allkeys-lru")
    client.put(entries)
    assert 0 < sum(client.find(entries)) < 16


def test_a_server_with_too_many_clients(server, client_of):
    client = client_of(server.url)
    server.admin.config_set("maxclients", 1)
    with fails("^it has too many clients; raise its maxclients$"):
        client.find(ENTRIES)
    server.admin.config_set("maxclients", 10)
    assert_works(client)


def test_a_read_only_replica(server, tmp_path, client_of):
    with RedisServer(tmp_path / "replica", None, "--replicaof", HOST, server.port) as replica:
        client = client_of(replica.url)
        assert not any(client.find(ENTRIES))
        with fails("^it is a read-only replica; give the primary's address$"):
            client.put(ENTRIES)
        replica.call("REPLICAOF", "NO", "ONE")
        assert_works(client)


def test_a_key_that_holds_another_type(server, client_of):
    client = client_of(server.url)
    server.admin.rpush(name_of(KEY), VALUE)
    for call in (client.find, client.get):
        with fails(f"^its key {name_of(KEY)} is not a string; delete that key$"):
            call(ENTRIES)
    client.store.delete([KEY])
    assert_works(client)


@pytest.mark.parametrize(
    ("scheme", "answer", "message"),
    [
        ("redis", b"HTTP/1.1 400 Bad Request\r\n\r\n", "^it does not speak the Redis protocol"),
        ("redis", b"+OK a mail server\r\n" * 9, "^it does not speak the Redis protocol"),
        ("rediss", b"HTTP/1.1 400 Bad Request\r\n\r\n", "^it does not speak TLS"),
    ],
)
def test_a_port_that_speaks_something_else(client_of, scheme, answer, message):
    def serve():
        with suppress(OSError):
            while True:
                with listener.accept()[0] as peer, suppress(OSError):
                    peer.sendall(answer)
                    while peer.recv(4096):
                        pass

    with socket.create_server((HOST, 0)) as listener:
        threading.Thread(target=serve, daemon=True).start()
        client = client_of(f"{scheme}://{HOST}:{listener.getsockname()[1]}")
        assert_all_calls_fail(client, message)
        listener.shutdown(socket.SHUT_RDWR)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"ssl_ca_certs": None}, r"^its certificate is not trusted \(self.signed"),
        ({"ssl_ca_certs": __file__}, "^cannot load ssl_ca_certs"),
        ({"ssl_keyfile": __file__}, "^cannot load ssl_certfile and ssl_keyfile"),
        ({"ssl_certfile": None}, "^cannot load ssl_certfile and ssl_keyfile"),
        ({"ssl_certfile": None, "ssl_keyfile": None}, "if it needs a client certificate"),
    ],
)
def test_certificates_that_do_not_fit(tls_server, client_of, change, message):
    files = {name: path for name, path in (tls_server.files | change).items() if path}
    url = url_of(tls_server, scheme="rediss") + "?" + urlencode(files, quote_via=quote)
    assert_all_calls_fail(client_of(url), message)


def test_a_certificate_file_that_comes_late(tls_server, tmp_path, client_of):
    tls_server.admin.flushall()
    late = tmp_path / "authority.pem"
    client = client_of(f"{tls_server.url}&ssl_ca_certs={quote(str(late))}")
    assert_all_calls_fail(client, "^cannot load ssl_ca_certs; give a readable PEM file$")
    late.symlink_to(tls_server.files["ssl_ca_certs"])
    assert_works(client)


def test_the_host_name_is_verified(tls_server, client_of):
    client = client_of(tls_server.url.replace(HOST, "localhost"))
    with fails(r"^its certificate is not trusted \(Hostname mismatch"):
        client.find(ENTRIES)


def test_the_wrong_scheme(server, tls_server, client_of):
    with fails("^it hung up; if it needs TLS, use rediss://$"):
        client_of(url_of(tls_server)).find(ENTRIES)
    with fails("use redis://$"):
        client_of(url_of(server, scheme="rediss"), timeout=TIMEOUT).find(ENTRIES)


def test_a_cluster_has_one_database(cluster, client_of):
    with fails("only database 0|no such database"):
        client_of(cluster.url + "/1").find(ENTRIES)


def test_a_cluster_that_dropped_idle_connections_goes_unnoticed(cluster, client_of):
    client = client_of(cluster.url)
    assert_works(client)
    assert all(node.admin.client_kill_filter(_type="normal", skipme=True) for node in cluster.nodes)
    assert_works(client)


def test_a_frozen_cluster_costs_one_timeout(cluster, client_of):
    client = client_of(cluster.url, timeout=TIMEOUT)
    assert_works(client)
    assert all(node.admin.dbsize() for node in cluster.nodes)
    with frozen(*cluster.nodes):
        for _ in range(2):  # the second asks anew who owns what
            with one_timeout():
                client.find(ENTRIES)
    assert_works(client)


def test_a_slot_that_moves(cluster, client_of):
    client, name = client_of(cluster.url), name_of(KEY)
    assert_works(client)
    slot = key_slot(name.encode())
    old, new, other = sorted(
        cluster.nodes, key=lambda node: -node.call("CLUSTER", "COUNTKEYSINSLOT", slot)
    )
    new.call("CLUSTER", "SETSLOT", slot, "IMPORTING", old.call("CLUSTER", "MYID"))
    old.call("CLUSTER", "SETSLOT", slot, "MIGRATING", new.call("CLUSTER", "MYID"))
    old.call("MIGRATE", HOST, new.port, name, 0, 5000, "AUTH", PASSWORD)
    client.put({KEY: b"on the move"})
    assert all(client.find(ENTRIES)) and client.get(ENTRIES) == [b"on the move"] + [VALUE] * 11
    for node in (new, old, other):
        node.call("CLUSTER", "SETSLOT", slot, "NODE", new.call("CLUSTER", "MYID"))
    assert client.get([KEY]) == [b"on the move"]
    assert_works(client)


def test_a_cluster_that_loses_the_node_in_the_url(tmp_path, client_of):
    args = "--cluster-node-timeout", 500, "--cluster-replica-no-failover", "yes"
    with RedisCluster(tmp_path, PASSWORD, *args) as cluster:
        replica = cluster.add_replica(cluster.nodes[0])
        first, *rest = cluster.nodes
        busy, idle = client_of(cluster.url), client_of(cluster.url)
        assert_works(busy)
        assert_works(idle)
        first.stop()
        with fails("it refuses connections|the cluster is down"):
            busy.find(ENTRIES)
        wait_until(lambda: all(b"state:fail" in node.call("CLUSTER", "INFO") for node in rest))
        elsewhere = [key for key in ENTRIES if key_slot(name_of(key).encode()) >= 16384 // 3]
        with fails(rf"^at its node {HOST}:\d+, the cluster is down$"):
            busy.find(elsewhere)
        replica.admin.config_set("cluster-replica-no-failover", "no")
        cluster.wait_until_up(rest)
        assert_works(busy)
        assert_works(idle)
