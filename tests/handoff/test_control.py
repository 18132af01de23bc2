"""Servers and clients share a ZeroMQ context, and yet each closes by itself."""

import gc
import multiprocessing
import queue
import socket
import time
from contextlib import ExitStack, closing

import pytest

from kvconn.config.options import Options
from kvconn.handoff.control import CLOSE_MARGIN_MS, LINGER_MS, ControlClient, ControlServer
from kvconn.handoff.protocol.messages import CHECK, HELD, RELEASE, LeaseReply, LeaseRequest

SECRET = b"s" * 16
A_CHECK = LeaseRequest(CHECK, b"nonce", b"lease")
A_RELEASE = LeaseRequest(RELEASE, b"nonce", b"lease")


def hold_everything(request, sender):
    return LeaseReply(request.nonce, HELD)


def start_server(handle=hold_everything):
    return closing(ControlServer(SECRET, Options(), handle))


def test_closing_one_server_and_client_disturbs_no_other():
    with start_server() as server, closing(ControlClient(SECRET)) as client:
        assert client.ask(server.address, A_CHECK, timeout=10).state == HELD
        with start_server() as other_server, closing(ControlClient(SECRET)) as other_client:
            assert other_client._context is client._context
            assert other_client.ask(other_server.address, A_CHECK, timeout=10).state == HELD
        assert client.ask(server.address, A_CHECK, timeout=10).state == HELD


def test_a_closed_servers_port_is_free_at_once():
    for _ in range(20):
        with start_server() as server:
            port = int(server.address.rpartition(":")[2])
        socket.create_server(("127.0.0.1", port)).close()


def release_and_close(inherited, address):
    inherited.close()
    with closing(ControlClient(SECRET)) as client:
        client.send(address, A_RELEASE)


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_last_release_leaves_a_forked_process_that_exits_at_once(monkeypatch):
    monkeypatch.setattr("kvconn.handoff.control.LINGER_MS", 10_000)  # For a busy machine.
    heard = queue.SimpleQueue()
    listening = start_server(lambda request, sender: heard.put(request))
    with listening as server, closing(ControlClient(SECRET)) as client:
        client.send(server.address, A_CHECK)
        assert heard.get(timeout=10) == A_CHECK
        fork = multiprocessing.get_context("fork")
        child = fork.Process(target=release_and_close, args=(client, server.address), daemon=True)
        child.start()
        child.join(20)
        assert child.exitcode == 0
        assert heard.get(timeout=10) == A_RELEASE

        client.send(server.address, A_CHECK)  # The child has left the parent's sockets alone.
        assert heard.get(timeout=10) == A_CHECK


def test_a_close_that_is_interrupted_holds_up_no_later_one(monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    with socket.create_server(("127.0.0.1", 0)) as frozen, start_server() as server:
        port = int(server.address.rpartition(":")[2])
        client = ControlClient(SECRET)
        client.send(f"tcp://127.0.0.1:{frozen.getsockname()[1]}", A_RELEASE)
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr("zmq.Socket.poll", interrupt)
            client.close()
        gc.collect()
        time.sleep(2 * LINGER_MS / 1000)  # By now ZeroMQ has given up on the release.
        began = time.monotonic()
    assert time.monotonic() - began < CLOSE_MARGIN_MS / 1000
    socket.create_server(("127.0.0.1", port)).close()


def test_a_server_that_is_short_of_descriptors_has_newcomers_close_when_idle(monkeypatch):
    monkeypatch.setattr("kvconn.handoff.control.descriptor_budget", lambda: 16)
    with start_server() as server, ExitStack() as stack:
        clients = [stack.enter_context(closing(ControlClient(SECRET))) for _ in range(4)]
        for _ in range(2):
            for client in clients:
                client.send(server.address, A_CHECK)
                assert client.receive(10)
                client.drop_idle()
            assert [len(client) for client in clients] == [1, 1, 0, 0]
        assert clients[-1].ask(server.address, A_CHECK, timeout=10).crowded
        assert len(clients[-1]) == 0

        monkeypatch.setattr("kvconn.handoff.control.IDLE_SECONDS", 0)
        assert not clients[-1].ask(server.address, A_CHECK, timeout=10).crowded


def test_a_client_closes_its_least_recently_used_socket_unless_it_is_needed(monkeypatch):
    monkeypatch.setattr("kvconn.handoff.control.descriptor_budget", lambda: 48)
    with ExitStack() as stack:
        addresses = [stack.enter_context(start_server()).address for _ in range(5)]
        client = stack.enter_context(closing(ControlClient(SECRET, lambda: addresses[:1])))
        for address in addresses:
            assert client.ask(address, A_CHECK, timeout=10).state == HELD
        assert list(client._peers) == [addresses[0], *addresses[3:]]
