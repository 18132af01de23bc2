"""Choosing a transport, on one host and between two, and what start-up refuses."""

import logging
import socket
import threading
import time
from contextlib import ExitStack

import pytest

import kvconn
from kvconn.cli.child import Child
from kvconn.config import options
from kvconn.errors import Cause
from kvconn.handoff.transports import registry
from tests.helpers.caches import Geometry
from tests.helpers.hosts import two_hosts
from tests.helpers.peers import Decoder, Prefiller, until

SHAPE = Geometry(heads=4, widths=(128, 128), blocks=128)
TOKENS = 2000
BLOCKS = range(125)


def test_the_options_name_the_same_transports_in_the_same_order():
    assert tuple(transport.name for transport in registry.TRANSPORT_CLASSES) == options.TRANSPORTS


def test_the_latest_choices_are_kept_and_a_repeated_one_is_not_logged(monkeypatch, caplog):
    caplog.set_level(logging.INFO, "kvconn")
    monkeypatch.setattr(registry, "MAX_CHOICES", 2)
    with Prefiller([SHAPE]) as prefiller, Decoder(SHAPE, backend="tcp") as decoder:
        for name in "abc":
            assert not decoder.load("d", prefiller.offer(name, 9, [0]), 9, [0]).error
            decoder.connector.suspend()  # The next load then connects again.
            decoder.connector.resume()
        _, choice = decoder.connector.transports.choices
    assert choice.transport == "tcp"
    assert choice.passed_over == dict.fromkeys(
        ["shm", "nixl", "nccl"], "at the decoder, backend is tcp"
    )
    assert not choice.slow
    assert caplog.messages == [f"kvconn: loading from {choice.peer} over {choice.describe()}"]


@pytest.mark.slow
def test_across_hosts_with_a_cable_that_is_pulled(device, caplog):
    caplog.set_level(logging.INFO, "kvconn")
    with two_hosts() as (there, here), ExitStack() as stack:
        with there.entered():
            listening = {"host": "10.77.0.0/24", "ports": "9000-9001"}
            prefiller = stack.enter_context(Child(Prefiller, [SHAPE], device, listening))
        stack.enter_context(here.entered())
        decoder = stack.enter_context(Decoder(SHAPE, device, timeout=1))

        def claim(name):
            ticket = prefiller.call("offer", name, TOKENS, BLOCKS)
            return decoder.claim(name, ticket, TOKENS, BLOCKS)

        def finish(load):
            decoder.start(load)
            (result,) = decoder.finish()
            return result

        def works_again():
            try:
                return not finish(claim(str(time.monotonic()))).error
            except kvconn.TransferError:
                return False

        result = finish(claim("first"))
        decoder.expect([SHAPE], BLOCKS, BLOCKS, TOKENS)
        assert result.error is None
        assert result.backend == "tcp"
        assert decoder.exact()
        (line,) = caplog.messages
        assert (
            f"tcp://{there.address}:9001 over tcp: up to 8 sockets to {there.address}:9000" in line
        )
        assert "not shm: the prefiller is on another host" in line
        assert "not nccl: at the" in line

        load = claim("cut")
        there.cable("down")
        result = finish(load)
        assert "did not answer within 1 s" in result.error
        assert result.cause == Cause.TIMEOUT
        there.cable("up")
        until(works_again)


def test_a_prefiller_that_sets_no_host_is_a_miss_that_says_so():
    with two_hosts() as (there, here), ExitStack() as stack:
        with there.entered():
            prefiller = stack.enter_context(Prefiller([SHAPE]))
        with here.entered(), Decoder(SHAPE, timeout=0.2) as decoder:
            ticket = prefiller.offer("p", 9, [0])
            with pytest.raises(kvconn.TransferError, match="set its option host") as raised:
                decoder.claim("d", ticket, 9, [0])
    assert raised.value.cause == Cause.TIMEOUT


def test_start_up_errors_name_the_fix_and_leave_nothing():
    cache, _ = SHAPE.build(0)
    threads_before = set(threading.enumerate())
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        for bad_options, message in [
            ({"ports": port}, f"ports={port}-{port}: too many of these are in use"),
            ({"host": "203.0.113.77"}, "this machine has no address 203.0.113.77"),
            ({"host": "198.51.100.0/24"}, "no address in that subnet"),
            ({"host": "0.0.0.0"}, "cannot be dialled"),
            ({"backend": "nccl"}, "NCCL needs a cache on a GPU"),
        ]:
            with pytest.raises(ValueError, match=message):
                kvconn.Connector(cache, **bad_options)
    assert set(threading.enumerate()) <= threads_before


def test_engines_with_no_transport_in_common_miss():
    with (
        Prefiller([SHAPE], options={"backend": "shm"}) as prefiller,
        Decoder(SHAPE, backend="tcp") as decoder,
    ):
        ticket = prefiller.offer("p", 9, [0])
        reason = "not tcp: at the prefiller, backend is shm"
        with pytest.raises(kvconn.TransferError, match=reason) as raised:
            decoder.claim("d", ticket, 9, [0])
    assert raised.value.cause == Cause.NO_TRANSPORT


def test_a_transport_that_the_prefiller_never_heard_of_is_passed_over(caplog):
    caplog.set_level(logging.INFO, "kvconn")
    with Prefiller([SHAPE]) as prefiller, Decoder(SHAPE) as decoder:
        del prefiller.connectors[0].endpoint.addresses["shm"]
        result = decoder.load("d", prefiller.offer("p", 9, [0]), 9, [0])
    assert result.backend == "tcp"
    assert "not shm: the prefiller does not serve it" in caplog.text


def test_a_forced_transport_that_the_prefiller_never_heard_of_is_a_miss():
    with Prefiller([SHAPE]) as prefiller, Decoder(SHAPE, backend="tcp") as decoder:
        del prefiller.connectors[0].endpoint.addresses["tcp"]
        with pytest.raises(kvconn.TransferError, match="not tcp: the prefiller does not serve it"):
            decoder.claim("d", prefiller.offer("p", 9, [0]), 9, [0])


@pytest.mark.parametrize("backend", ["auto", "shm", "tcp"])
def test_an_endpoint_accounts_for_each_transport_that_the_first_release_knows(backend):
    """A decoder of that release raises KeyError for one that is neither served nor absent."""
    with Prefiller([SHAPE], options={"backend": backend}) as prefiller:
        endpoint = prefiller.connectors[0].endpoint
    assert {"shm", "nccl", "tcp"} <= endpoint.addresses.keys() ^ endpoint.absent.keys()


def test_a_forced_transport_does_not_fall_back():
    with two_hosts() as (there, here), ExitStack() as stack:
        with there.entered():
            prefiller = stack.enter_context(Prefiller([SHAPE], options={"host": there.address}))
        with here.entered(), Decoder(SHAPE, backend="shm") as decoder:
            result = decoder.load("d", prefiller.offer("p", 9, [0]), 9, [0])
    assert "not shm: the prefiller is on another host" in result.error
    assert result.cause == Cause.NO_TRANSPORT
    assert decoder.exact()


def test_another_listener_on_the_prefillers_port_counts_as_a_wrong_secret():
    with Prefiller([SHAPE]) as prefiller, Decoder(SHAPE, backend="tcp") as decoder:
        addresses = prefiller.connectors[0].endpoint.addresses
        addresses["tcp"] = "earlier-" + addresses["tcp"]
        result = decoder.load("d", prefiller.offer("p", 9, [0]), 9, [0])
    assert "not tcp: what answers there is another engine" in result.error
    assert result.cause == Cause.SECRET
