"""One encrypted connection: its bytes, its handshake, and that it is TLS 1.3 as others speak it."""

import gc
import random
import select
import shutil
import socket
import ssl
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress

import pytest

from kvconn.config.options import Options
from kvconn.errors import Cause, TransferError
from kvconn.handoff.protocol.streams import Follow
from kvconn.net import openssl, sockets, tls
from kvconn.net.authentication import WrongSecret
from kvconn.net.connection import Connection, HungUp, split_address
from kvconn.net.listener import Listener
from tests.helpers.transports import run_both_ends

SECRET = b"secret"
RECORD = tls.RECORD_BYTES
SIZES = [1, 5, 4096, 4097, RECORD - 1, RECORD, RECORD + 1, 3 * RECORD, tls.SEND_BYTES + 1]

needs_openssl = pytest.mark.skipif(not shutil.which("openssl"), reason="needs the openssl command")


def encrypted(first, second, **arguments):
    return run_both_ends(first, second, **{"encrypt": (True, True), "timeout": 20} | arguments)


def cut(rng, size):
    """Return slices of awkward lengths that cover `size` bytes."""
    slices = []
    start = 0
    while start < size:
        stop = min(start + rng.choice([*SIZES, rng.randrange(1, 100_000)]), size)
        slices.append(slice(start, stop))
        start = stop
    return slices


def is_readable(connection):
    """Poll the bare socket, as a listener does."""
    poll = select.poll()
    poll.register(connection.fileno(), select.POLLIN)
    return bool(poll.poll(0))


def echo(connection):
    connection.send(connection.receive(Follow))
    connection.wait()


@pytest.fixture
def listener():
    with closing(Listener(echo, SECRET, Options(encrypt=True), tcp=True)) as listener:
        yield listener


@pytest.mark.parametrize("seed", range(4))
def test_bytes_arrive_however_the_two_ends_cut_them(seed, monkeypatch):
    monkeypatch.setattr(tls, "RECORDS_PER_KEY", 7)
    rng = random.Random(seed)
    data = rng.randbytes(tls.RECEIVE_BYTES + 1_000_003)
    writes = cut(rng, len(data))
    reads = cut(rng, len(data)) if seed else [slice(None)]

    def send(connection):
        for part in writes:
            connection.write(data[part])

    def receive(connection):
        received = bytearray(len(data))
        for part in reads:
            connection.read_into(memoryview(received)[part])
        return received == data

    assert encrypted(send, receive) == [None, True]


def test_a_write_that_stalls_goes_on_after_its_thread_has_served_another(listener):
    data = memoryview(random.Random(0).randbytes(5 << 20))
    stalled = threading.Event()

    def send(connection):
        sent = connection.write_some(data)
        assert 0 < sent < len(data)
        with closing(Connection.dial(listener.address, SECRET, 20, encrypt=True)) as other:
            other.send(Follow(bytes(1 << 20)))
            other.receive(Follow)
        connection.refuse("A refusal must not go into the middle of a record.")
        stalled.set()
        with ThreadPoolExecutor(1) as thread:
            thread.submit(connection.write, data[sent:]).result()

    def receive(connection):
        assert stalled.wait(20)
        received = bytearray(len(data))
        connection.read_into(received)
        return received == data

    assert encrypted(receive, send) == [True, None]


@pytest.mark.parametrize("size", [1, RECORD - 1, RECORD, RECORD + 1, 5 * RECORD, 5 * RECORD + 1])
def test_a_read_leaves_the_next_message_whole_in_the_socket(size):
    sent = threading.Event()
    checked = threading.Event()
    message = Follow(b"lease")

    def send(connection):
        connection.write(bytes(size))
        connection.send(message)
        sent.set()
        checked.wait(20)

    def receive(connection):
        assert sent.wait(20)
        connection.read_into(bytearray(size))
        before = is_readable(connection), connection._tls._wanted
        received = connection.receive(Follow)
        after = is_readable(connection) or connection.ready(select.POLLIN, 0)
        checked.set()
        return before, received, after

    assert encrypted(send, receive) == [None, ((True, tls.HEADER_BYTES), message, False)]


def test_the_rest_of_a_record_counts_as_data():
    checked = threading.Event()

    def send(connection):
        connection.write(b"ab")
        checked.wait(20)

    def receive(connection):
        connection.read_into(bytearray(1))
        seen = [connection.ready(select.POLLIN, 0), connection.wait(), is_readable(connection)]
        checked.set()
        return seen

    assert encrypted(send, receive) == [None, [True, True, False]]


def test_one_thread_sends_while_another_receives(monkeypatch):
    monkeypatch.setattr(tls, "RECORDS_PER_KEY", 50)
    messages = [Follow(bytes([i % 256]) * (i * 97 % 40_000)) for i in range(300)]

    def talk(connection):
        with ThreadPoolExecutor(1) as thread:
            sent = thread.submit(lambda: [connection.send(message) for message in messages])
            received = [connection.receive(Follow) for _ in messages]
            sent.result()
        return received == messages

    assert encrypted(talk, talk) == [True, True]


def test_a_key_is_replaced_after_so_many_records(monkeypatch):
    monkeypatch.setattr(tls, "RECORDS_PER_KEY", 3)

    def count_ciphertext(connection):
        return [len(connection._tls.encrypt(memoryview(b"x"))) for _ in range(7)]

    sizes, _ = encrypted(count_ciphertext, lambda connection: None)
    one_record = 1 + tls.RECORD_OVERHEAD
    with_key_update = one_record + 5 + tls.RECORD_OVERHEAD
    assert sizes == [*[one_record] * 3, with_key_update, one_record, one_record, with_key_update]


def test_a_peer_that_stops_within_a_record_costs_one_timeout():
    given_up = threading.Event()

    def send(connection):
        record = connection._tls.encrypt(memoryview(bytes(100)))
        connection._socket.sendall(record[:-1])
        given_up.wait(20)

    def receive(connection):
        connection._timeout = 0.1
        assert connection.receive_without_waiting(Follow) is None
        try:
            connection.read_into(bytearray(100))
        finally:
            given_up.set()

    _, error = encrypted(send, receive, timeout=4)
    assert isinstance(error, TimeoutError)


def test_damage_and_freed_connections_do_not_touch_others_on_the_same_thread(listener):
    damaged, sound, freed = (Connection.dial(listener.address, SECRET, 20, True) for _ in range(3))
    damaged.send(Follow(bytes(5 * RECORD)))

    def receive_noise(room):
        room[:] = b"\x17\x03\x03\x00\x20".ljust(len(room), b"\0")
        return len(room)

    with pytest.raises(TransferError, match="damaged on the way") as raised:
        damaged._tls.receive_some(memoryview(bytearray(5 * RECORD)), receive_noise)
    assert raised.value.cause == Cause.DAMAGED
    freed.close()
    del freed
    gc.collect(0)
    assert openssl.take_error() is None

    openssl.load().SSL_CTX_new(None)  # This leaves an error, as another user of OpenSSL may.
    sound.send(Follow(b"lease"))
    openssl.load().SSL_CTX_new(None)
    assert sound.receive(Follow) == Follow(b"lease")
    sound.close()
    damaged.close()


@pytest.mark.parametrize(("prefix", "secret"), [("", b"another"), ("earlier-", SECRET)])
def test_a_wrong_secret_or_listener_is_named(listener, prefix, secret):
    with pytest.raises(WrongSecret, match="has another secret"):
        Connection.dial(prefix + listener.address, secret, 20, encrypt=True)


@pytest.mark.parametrize("encrypt", [(True, False), (False, True)])
def test_neither_end_goes_on_in_the_clear(encrypt):
    def fail(connection):
        pytest.fail("the connection was made")

    for error in run_both_ends(fail, fail, encrypt=encrypt):
        assert isinstance(error, WrongSecret | HungUp | TimeoutError)


@pytest.mark.parametrize(
    ("start", "reason"),
    [(b"\x16\3\1\x40\0", "too long"), (b"\x16\3\1\0\4\1\2\0\0", "not one message")],
)
def test_a_stranger_cannot_announce_a_large_handshake(start, reason):
    server = tls.Tls("test", SECRET, dialled=False)
    with pytest.raises(WrongSecret, match=reason):
        for byte in start:
            server.take(bytes([byte]))


def test_a_stranger_cannot_stay_by_sending_slowly():
    options = Options(encrypt=True, timeout=0.1)
    with (
        closing(Listener(echo, SECRET, options, tcp=True)) as listener,
        sockets.dial(split_address(listener.address)[1], 20) as stranger,
        pytest.raises(ConnectionError),
    ):
        stranger.sendall(b"\x16\3\1\x10\0")
        for _ in range(1000):
            time.sleep(0.01)
            stranger.sendall(b"\0")


def test_a_recording_of_a_client_is_of_no_use(listener, monkeypatch):
    recording = bytearray()
    send = Connection._send_on_socket

    def record(connection, data):
        count = send(connection, data)
        if type(connection) is Connection:
            recording.extend(data[:count])
        return count

    monkeypatch.setattr(Connection, "_send_on_socket", record)
    served = []
    monkeypatch.setattr(listener, "_serve", lambda end: served.append(end.receive(Follow)))
    with closing(Connection.dial(listener.address, SECRET, 20, encrypt=True)) as connection:
        connection.send(Follow(b"lease"))
        assert not connection.wait()

    with sockets.dial(split_address(listener.address)[1], 20) as replay, suppress(ConnectionError):
        replay.sendall(recording)
        while replay.recv(4096):
            pass
    assert served == [Follow(b"lease")]


@needs_openssl
@pytest.mark.parametrize("version", ["-tls1_3", "-tls1_2"])
def test_openssls_own_client_gets_tls_1_3_with_a_key_exchange_or_nothing(listener, version):
    key = tls.pre_shared_key(SECRET, listener.address)
    command = ["openssl", "s_client", "-connect", split_address(listener.address)[1], version]
    command += ["-psk", key.hex(), "-psk_identity", "kvconn", "-allow_no_dhe_kex"]
    result = subprocess.run(command, input="", capture_output=True, text=True, timeout=60)
    if version == "-tls1_2":
        assert result.returncode
        assert "protocol version" in result.stderr
    else:
        assert "TLSv1.3, Cipher is TLS_AES_128_GCM_SHA256" in result.stdout
        assert "Temp Key: ECDH, prime256v1" in result.stdout


@needs_openssl
def test_a_server_with_a_certificate_in_place_of_the_secret_is_refused(tmp_path):
    pem = tmp_path / "server.pem"
    command = ["openssl", "req", "-x509", "-newkey", "ed25519", "-nodes", "-subj", "/CN=kvconn"]
    subprocess.run([*command, "-keyout", pem, "-out", pem], check=True, capture_output=True)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(pem)
    ours, theirs = socket.socketpair()
    with ThreadPoolExecutor(1) as thread, theirs, ours:
        thread.submit(context.wrap_socket, theirs, server_side=True)
        with pytest.raises(WrongSecret, match="certificate verify failed"):
            Connection(ours, "test", SECRET, 20, dialled=True, encrypt=True)
