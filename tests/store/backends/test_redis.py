"""The Redis backend, against real servers: one alone, a cluster, and one with TLS."""

import logging
import socket
import threading
import time
import traceback
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager, suppress
from urllib.parse import quote, urlencode

import pytest

from tests.helpers.store.needs import need_redis_library

# ruff: noqa: E402
need_redis_library()

from redis.crc import REDIS_CLUSTER_HASH_SLOTS, key_slot

from kvconn.errors import Cause, StoreError
from kvconn.store.backends.base import name_of
from tests.helpers.peers import until
from tests.helpers.store.contract import Client, Contract, random_entries, random_keys, sizes_of
from tests.helpers.store.places import frozen
from tests.helpers.store.redis_servers import (
    HOST,
    PRIMARIES,
    WAIT_SECONDS,
    RedisCluster,
    RedisServer,
    make_certificates,
    wait_for_cluster_state,
)

SECRET_WORD = "hunter2"  # Every password contains this, and no message may.
PASSWORD = f"{SECRET_WORD} p@ss:/?#%41&='\"\\é"
VALUE = b"what a prompt left behind"
KEYS = random_keys("redis", 12)
KEY = KEYS[0]
ENTRIES = dict.fromkeys(KEYS, VALUE)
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
def shared_cluster(tmp_path_factory):
    with RedisCluster(tmp_path_factory.mktemp("cluster"), PASSWORD) as cluster:
        yield cluster


@pytest.fixture
def cluster(shared_cluster):
    """Return the shared cluster, emptied."""
    for node in shared_cluster.nodes:
        node.admin.flushall()
    return shared_cluster


@pytest.fixture(scope="module")
def tls_server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tls")
    make_certificates(folder)
    with RedisServer(folder, PASSWORD, tls=folder) as server:
        yield server


@pytest.fixture
def client_of():
    with ExitStack() as stack:

        def client_of(url, **options):
            return stack.enter_context(closing(Client(store=url, **options)))

        yield client_of


def url_of(server, user="", password=PASSWORD, scheme="redis"):
    return f"{scheme}://{user}:{quote(password, safe='')}@{HOST}:{server.port}"


def slot_of(key):
    return key_slot(name_of(key).encode())


def assert_no_secret(text):
    assert SECRET_WORD not in text
    assert VALUE.decode() not in text


def assert_works(client):
    client.put(ENTRIES)
    assert all(client.find(KEYS))
    assert client.get(KEYS) == list(ENTRIES.values())
    assert client.sizes() == sizes_of(ENTRIES)


@contextmanager
def fails(pattern, causes=(Cause.OTHER,)):
    """Expect a StoreError with one of `causes` that gives away no password and no value."""
    with pytest.raises(StoreError, match=pattern) as caught:
        yield
    error = caught.value
    assert error.cause in causes
    assert_no_secret("".join(traceback.format_exception(error)))
    assert_no_secret(repr(error.__context__))


def assert_all_calls_fail(client, pattern, cause=Cause.OTHER):
    for call in (client.find, client.get, client.put, client.store.delete):
        with fails(pattern, [cause]):
            call(ENTRIES)
    with fails(pattern, [cause]):
        client.sizes()


@contextmanager
def fails_after_one_timeout():
    began = time.monotonic()
    with fails(f"it did not answer within {TIMEOUT} s", [Cause.TIMEOUT]):
        yield
    assert time.monotonic() - began < 2 * TIMEOUT


class TestServer(Contract):
    @pytest.fixture
    def place(self, server):
        return {"store": server.url + "/3"}


@pytest.mark.slow
class TestCluster(Contract):
    @pytest.fixture
    def place(self, cluster):
        return {"store": cluster.url}


@pytest.mark.slow
class TestTls(Contract):
    @pytest.fixture
    def place(self, tls_server):
        tls_server.admin.flushall()
        return {"store": tls_server.url}


def test_databases_are_separate(server, client_of):
    assert_works(client_of(server.url + "/3"))
    assert not any(client_of(server.url).find(KEYS))
    assert_all_calls_fail(client_of(server.url + "/99"), "^it has no such database$")


def test_keys_of_other_programs_are_never_listed(server, client_of):
    name = name_of(bytes(32))
    others = ["other", "kvconn-", name[:-1], name + "0", name[:-8] + "0" * 8, b"kvconn-\xff"]
    others += [f"kvconn-{number}" for number in range(3000)]
    server.admin.mset(dict.fromkeys(others, "x"))
    server.admin.rpush(name, "x")
    assert_works(client_of(server.url))


def test_a_lookup_counts_as_a_use_and_a_listing_does_not(server, client_of):
    client = client_of(server.url)
    used, unused = KEYS[:2]
    for key in (used, unused):
        server.admin.set(name_of(key), VALUE)
        dump = server.admin.dump(name_of(key))
        server.admin.restore(name_of(key), 0, dump, replace=True, idletime=1000)
    has_no_touch = b"NO-TOUCH" in b"".join(server.call("CLIENT", "HELP"))
    if has_no_touch:
        assert len(client.sizes()) == 2
    client.find([used])
    assert server.admin.object("idletime", name_of(used)) < 500
    assert server.admin.object("idletime", name_of(unused)) > 500


def test_a_lookup_takes_tails_first(server, client_of):
    server.admin.config_set("slowlog-log-slower-than", 0)
    client_of(server.url).find(KEYS)
    newest_first = [record[3] for record in server.call("SLOWLOG", "GET", 100)]
    looked_up = [command[1].decode() for command in newest_first if command[0] == b"STRLEN"]
    assert looked_up == [name_of(key) for key in KEYS]


def test_a_large_entry_that_does_not_fit_leaves_the_next_whole(server, client_of):
    store = client_of(server.url).store
    size = 20 << 20
    entries = random_entries("large", [size, size])
    keys = list(entries)
    store.put(keys, [memoryview(value) for value in entries.values()], [2, 1])
    too_small = bytearray(10)
    large_enough = bytearray(size)
    assert store.get(keys, [memoryview(too_small), memoryview(large_enough)]) == [size, size]
    assert large_enough == entries[keys[1]]


def test_a_server_that_is_down_and_comes_back(server, client_of):
    early = client_of(server.url)
    assert_works(early)
    server.stop()
    late = client_of(server.url)
    refusal = "^it refuses connections; check that it is running$"
    for client in (early, late):
        assert_all_calls_fail(client, refusal, Cause.CONNECTION)
    server.start()
    assert_works(early)
    assert_works(late)


def test_connections_that_died_while_idle_go_unnoticed(server, client_of):
    client = client_of(server.url)
    with ThreadPoolExecutor(8) as threads:
        list(threads.map(client.find, [KEYS] * 64))
    assert server.admin.client_kill_filter(_type="normal", skipme=True)
    assert client.get([KEY]) == [None]
    server.stop()
    server.start()
    assert_works(client)


@pytest.mark.slow
def test_a_frozen_server_costs_one_timeout(server, client_of):
    reader = client_of(server.url, timeout=TIMEOUT)
    writer = client_of(server.url, timeout=TIMEOUT)
    unconnected = client_of(server.url, timeout=TIMEOUT)
    assert_works(reader)
    assert_works(writer)
    with frozen(server.process):
        with fails_after_one_timeout():
            reader.get(KEYS)
        with fails_after_one_timeout():
            writer.store.put([bytes(32)], [memoryview(bytes(64 << 20))], [1])
        with fails_after_one_timeout():
            unconnected.find(KEYS)
    for client in (reader, writer, unconnected):
        assert_works(client)


def test_close_waits_for_no_call_and_leaves_no_connection(server, client_of):
    client = client_of(server.url, timeout=30)
    with ThreadPoolExecutor(1) as thread:
        server.call("CLIENT", "PAUSE", 30_000, "WRITE")
        put = thread.submit(client.put, {KEY: VALUE})
        until(lambda: server.admin.info()["blocked_clients"], WAIT_SECONDS)
        client.close()
        assert not put.done()
        server.call("CLIENT", "UNPAUSE")
        put.result()
    until(lambda: len(server.admin.client_list()) == 1, WAIT_SECONDS)


def test_a_wrong_a_missing_and_a_needless_password(server, client_of):
    wrong = client_of(url_of(server, password=SECRET_WORD))
    missing = client_of(url_of(server, password=""))
    assert_all_calls_fail(wrong, "^it refuses the user or the password$")
    assert_all_calls_fail(
        missing, "^it needs a password; put it in the URL or in KVCONN_STORE_PASS"
    )
    assert_no_secret(repr(wrong.store))
    assert_no_secret(repr(vars(wrong.store)))
    server.admin.config_set("requirepass", SECRET_WORD)
    assert_works(wrong)
    server.admin.config_set("requirepass", "")
    assert_works(missing)
    assert_all_calls_fail(client_of(server.url), "^it takes no password; leave it out$")


@pytest.mark.parametrize(
    ("command", "password"), [("AUTH", SECRET_WORD * 30), ("SET", "")], ids=["AUTH", "SET"]
)
def test_what_a_server_quotes_is_left_out(tmp_path, client_of, command, password):
    with RedisServer(tmp_path, None, "--rename-command", command, "") as server:
        client = client_of(url_of(server, password=password))
        with fails('^it answered "unknown command"$'):
            client.put(ENTRIES)


@pytest.mark.parametrize("kind", ["server", pytest.param("cluster", marks=pytest.mark.slow)])
def test_a_user_with_the_fewest_rights(request, client_of, kind):
    rights = ["~kvconn-*", "+get", "+set", "+strlen", "+del", "+scan"]
    if kind == "cluster":
        nodes = request.getfixturevalue("cluster").nodes
        rights.append("+cluster|slots")
    else:
        nodes = [request.getfixturevalue("server")]
    for node in nodes:
        node.call("ACL", "SETUSER", "engine", "reset", "on", ">" + PASSWORD)
    client = client_of(url_of(nodes[0], user="engine"))
    assert_all_calls_fail(client, r"^its ACL refuses the user; allow ~kvconn-\* \+get")
    for node in nodes:
        node.call("ACL", "SETUSER", "engine", *rights)
    assert_works(client)


def test_a_full_server(server, client_of):
    client = client_of(server.url)
    entries = random_entries("full", [1 << 20] * 16)
    server.admin.config_set("maxmemory", "8mb")
    with fails("^it is full; set its maxmemory-policy to allkeys-lru$", [Cause.NO_ROOM]):
        client.put(entries)
    assert client.find(entries)[0]
    server.admin.config_set("maxmemory-policy", "allkeys-lru")
    client.put(entries)
    assert 0 < sum(client.find(entries)) < 16


@pytest.mark.parametrize("limit", ["proto-max-bulk-len", "client-query-buffer-limit"])
@pytest.mark.parametrize("size", [2 << 20, 32 << 20])
@pytest.mark.parametrize("tls", [False, True])
def test_a_value_over_the_size_limit(tmp_path, client_of, limit, size, tls):
    if tls:
        make_certificates(tmp_path)
    with RedisServer(tmp_path, None, f"--{limit}", "1mb", tls=tls and tmp_path) as server:
        client = client_of(server.url)
        with fails(f"^it hung up on an entry of {size:,} bytes, .* size limit; raise .*{limit}"):
            client.store.put([KEY], [memoryview(bytes(size))], [1])
        assert_works(client)


def test_a_server_with_too_many_clients(server, client_of):
    client = client_of(server.url)
    server.admin.config_set("maxclients", 1)
    with fails("^it has too many clients; raise its maxclients$"):
        client.find(KEYS)
    server.admin.config_set("maxclients", 10)
    assert_works(client)


def test_a_read_only_replica(server, tmp_path, client_of):
    with RedisServer(tmp_path / "replica", None, "--replicaof", HOST, server.port) as replica:
        client = client_of(replica.url)
        assert not any(client.find(KEYS))
        with fails("^it is a read-only replica; give the primary's address$"):
            client.put(ENTRIES)
        replica.call("REPLICAOF", "NO", "ONE")
        assert_works(client)


def test_a_key_that_holds_another_type(server, client_of):
    client = client_of(server.url)
    server.admin.rpush(name_of(KEY), VALUE)
    for call in (client.find, client.get):
        with fails(f"^its key {name_of(KEY)} is not a string; delete that key$"):
            call(KEYS)
    client.store.delete([KEY])
    assert_works(client)


@contextmanager
def server_that_answers(answer):
    """Yield the port of a server that sends `answer` to every client, whatever the client says."""

    def serve():
        with suppress(OSError):
            while True:
                peer, _ = listener.accept()
                with peer, suppress(OSError):
                    peer.sendall(answer)
                    while peer.recv(4096):
                        pass

    with socket.create_server((HOST, 0)) as listener:
        threading.Thread(target=serve, daemon=True).start()
        yield listener.getsockname()[1]
        listener.shutdown(socket.SHUT_RDWR)


@pytest.mark.parametrize(
    ("scheme", "answer", "pattern"),
    [
        ("redis", b"HTTP/1.1 400 Bad Request\r\n\r\n", "^it does not speak the Redis protocol"),
        ("redis", b"+OK a mail server\r\n" * 9, "^it does not speak the Redis protocol"),
        ("rediss", b"HTTP/1.1 400 Bad Request\r\n\r\n", "^it does not speak TLS"),
    ],
    ids=["http", "mail", "http for tls"],
)
def test_a_port_that_speaks_something_else(client_of, scheme, answer, pattern):
    with server_that_answers(answer) as port:
        assert_all_calls_fail(client_of(f"{scheme}://{HOST}:{port}"), pattern)


@pytest.mark.parametrize(
    ("reply", "pattern"),
    [
        (b"-DENIED in any words\r\n", "^it is in protected mode"),
        (b"-MISCONF in any words\r\n", "^it cannot save to its disk"),
    ],
    ids=["DENIED", "MISCONF"],
)
def test_an_error_is_known_by_its_code(client_of, reply, pattern):
    with server_that_answers(reply * 20) as port, fails(pattern):
        client_of(f"redis://:{SECRET_WORD}@{HOST}:{port}").put({KEY: VALUE})


@pytest.mark.parametrize(
    ("changes", "pattern", "cause"),
    [
        ({"ssl_ca_certs": None}, r"^its certificate is not trusted \(self.signed", Cause.OTHER),
        ({"ssl_ca_certs": __file__}, "^cannot load ssl_ca_certs", Cause.OTHER),
        ({"ssl_keyfile": __file__}, "^cannot load ssl_certfile and ssl_keyfile", Cause.OTHER),
        ({"ssl_certfile": None}, "^cannot load ssl_certfile and ssl_keyfile", Cause.OTHER),
        (
            {"ssl_certfile": None, "ssl_keyfile": None},
            "if it needs a client certificate",
            Cause.CONNECTION,
        ),
    ],
    ids=["no authority", "bad authority", "bad key", "only a key", "no certificate"],
)
def test_wrong_or_missing_certificates(tls_server, client_of, changes, pattern, cause):
    files = {name: path for name, path in (tls_server.tls_files | changes).items() if path}
    url = url_of(tls_server, scheme="rediss") + "?" + urlencode(files, quote_via=quote)
    assert_all_calls_fail(client_of(url), pattern, cause)


def test_a_certificate_file_that_comes_late(tls_server, tmp_path, client_of):
    tls_server.admin.flushall()
    late = tmp_path / "authority.pem"
    client = client_of(f"{tls_server.url}&ssl_ca_certs={quote(str(late))}")
    assert_all_calls_fail(client, "^cannot load ssl_ca_certs; give a readable PEM file$")
    late.symlink_to(tls_server.tls_files["ssl_ca_certs"])
    assert_works(client)


def test_the_host_name_is_verified(tls_server, client_of):
    client = client_of(tls_server.url.replace(HOST, "localhost"))
    with fails(r"^its certificate is not trusted \(Hostname mismatch"):
        client.find(KEYS)


def test_the_wrong_scheme(server, tls_server, client_of):
    with fails("^it hung up; if it needs TLS, use rediss://$", [Cause.CONNECTION]):
        client_of(url_of(tls_server)).find(KEYS)
    # A server without TLS either waits for more of a command, or answers with an error.
    with fails("use redis://$", [Cause.TIMEOUT, Cause.OTHER]):
        client_of(url_of(server, scheme="rediss"), timeout=TIMEOUT).find(KEYS)


@pytest.mark.slow
def test_a_cluster_has_one_database(cluster, client_of):
    with fails("only database 0|no such database"):
        client_of(cluster.url + "/1").find(KEYS)


@pytest.mark.slow
def test_a_cluster_that_dropped_idle_connections_goes_unnoticed(cluster, client_of):
    client = client_of(cluster.url)
    assert_works(client)
    for node in cluster.nodes:
        assert node.admin.client_kill_filter(_type="normal", skipme=True)
    assert_works(client)


@pytest.mark.slow
def test_a_frozen_cluster_costs_one_timeout(cluster, client_of):
    client = client_of(cluster.url, timeout=TIMEOUT)
    assert_works(client)
    assert all(node.admin.dbsize() for node in cluster.nodes)
    with frozen(*(node.process for node in cluster.nodes)):
        for _ in range(2):  # The second call asks again which node owns each slot.
            with fails_after_one_timeout():
                client.find(KEYS)
    assert_works(client)


@pytest.mark.slow
def test_a_slot_that_moves(cluster, client_of):
    client = client_of(cluster.url)
    assert_works(client)
    slot = slot_of(KEY)
    (old,) = [node for node in cluster.nodes if node.call("CLUSTER", "COUNTKEYSINSLOT", slot)]
    new, bystander = [node for node in cluster.nodes if node is not old]
    new_id = new.call("CLUSTER", "MYID")

    new.call("CLUSTER", "SETSLOT", slot, "IMPORTING", old.call("CLUSTER", "MYID"))
    old.call("CLUSTER", "SETSLOT", slot, "MIGRATING", new_id)
    old.call("MIGRATE", HOST, new.port, name_of(KEY), 0, 5000, "AUTH", PASSWORD)
    client.put({KEY: b"on the move"})
    assert all(client.find(KEYS))
    assert client.get(KEYS) == [b"on the move"] + [VALUE] * 11

    for node in (new, old, bystander):
        node.call("CLUSTER", "SETSLOT", slot, "NODE", new_id)
    assert client.get([KEY]) == [b"on the move"]
    assert_works(client)


@pytest.mark.slow
def test_a_cluster_that_loses_the_node_in_the_url(tmp_path, client_of):
    args = ["--cluster-node-timeout", 500, "--cluster-replica-no-failover", "yes"]
    with RedisCluster(tmp_path, PASSWORD, *args) as cluster:
        replica = cluster.add_replica(cluster.nodes[0])
        first, *survivors = cluster.nodes
        busy = client_of(cluster.url)
        idle = client_of(cluster.url)
        assert_works(busy)
        assert_works(idle)

        first.stop()
        with fails("it refuses connections|the cluster is down", [Cause.CONNECTION, Cause.OTHER]):
            busy.find(KEYS)
        wait_for_cluster_state(survivors, "fail")
        first_surviving_slot = REDIS_CLUSTER_HASH_SLOTS // PRIMARIES
        surviving_keys = [key for key in KEYS if slot_of(key) >= first_surviving_slot]
        with fails(rf"^at its node {HOST}:\d+, the cluster is down$"):
            busy.find(surviving_keys)

        replica.admin.config_set("cluster-replica-no-failover", "no")
        wait_for_cluster_state(survivors, "ok")
        assert_works(busy)
        assert_works(idle)
