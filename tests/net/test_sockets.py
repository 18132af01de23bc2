"""The forms that the option `host` may take."""

import socket

import pytest

from tests.helpers.caches import Geometry
from tests.helpers.peers import Decoder, Prefiller

SHAPE = Geometry()


def has_ipv6():
    try:
        socket.create_server(("::1", 0), family=socket.AF_INET6).close()
    except OSError:
        return False
    return True


@pytest.mark.parametrize("host", ["localhost", "::1", "[::1]"])
def test_a_host_may_be_a_name_or_ipv6(host):
    if ":" in host and not has_ipv6():
        pytest.skip("needs IPv6")
    with (
        Prefiller([SHAPE], options={"host": host}) as prefiller,
        Decoder(SHAPE, backend="tcp") as decoder,
    ):
        ticket = prefiller.offer("p", 9, [0])
        assert decoder.load("d", ticket, 9, [0]).backend == "tcp"
