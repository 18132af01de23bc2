"""Wire version 1, byte for byte. Released engines speak it, so never write the sample anew."""

import json
import socket

import msgpack
import pytest

from kvconn.cache.identity import model_digest
from kvconn.cache.sharding import HeadSlice
from kvconn.cache.spec import CacheSpec, Field, Group, LayerSpec
from kvconn.cli.doctor.remote import PrefillerInfo, TicketReply, TicketRequest
from kvconn.handoff.protocol.messages import EngineDescription, LeaseReply, LeaseRequest
from kvconn.handoff.protocol.tickets import Table, Ticket, prompt_digest
from kvconn.handoff.transports.base import Handshake, HandshakeReply
from kvconn.handoff.transports.nccl.barrier import Heartbeat
from kvconn.handoff.transports.nccl.transport import FirstChunkReady, Introduction, UniqueId
from kvconn.handoff.transports.ring import ReadRequest
from kvconn.handoff.transports.shm.messages import (
    Allocation,
    Descriptor,
    Drained,
    Export,
    Filled,
    Hello,
    RingRequest,
    RingShape,
)
from kvconn.handoff.transports.tcp.stream import ChunkHeader, ChunkTrailer
from kvconn.net import wire
from kvconn.net.connection import Connection
from kvconn.net.registration import Notice, sign
from kvconn.net.wire import write_signed
from kvconn.rank import Endpoint
from kvconn.store.ticket import StoreTicket, read_store_ticket, write_store_ticket
from tests.helpers import SAMPLES

SAMPLE = json.loads((SAMPLES / "wire-1.json").read_text())
SECRET = b"0123456789abcdef"
BODY_OFFSET = 33  # The version and the signature come first.

LAYER = LayerSpec("a", "kv", "bfloat16", (0.5,), 1, 2, 4, 16, (Field(4096, 8, 512, 256, 16),), 1, 3)
CACHE = CacheSpec("cuda", 9, 16, (LAYER,), 1, (Group(16), Group(32, 64, 128, True, False)))
ENDPOINT = Endpoint(CACHE, {"tcp": "name@127.0.0.1:1"}, {"nccl": "why"}, "machine", True, b"rank")
ENGINE = EngineDescription({"weights": "w"}, (ENDPOINT,), "leases")
TICKET = Ticket("tcp://127.0.0.1:2", b"e", b"l", 17, b"p", b"m", (Table(1, b"\5\0\0\0"),), b"f")
STORE_TICKET = StoreTicket(b"model", b"layout", 2, b"epoch", b"prompt")
SLICES = ((HeadSlice("a", 1, 2),),)

MESSAGES = {
    "ticket": TICKET,
    "store ticket": STORE_TICKET,
    "lease request": LeaseRequest("claim", b"nonce", b"lease", True, b"family", b"prompt"),
    "lease reply": LeaseReply(b"nonce", "held", 30.0, ENGINE, TICKET),
    "handshake": Handshake("tcp", SLICES, 1024, 512, "cpu"),
    "handshake reply": HandshakeReply(1024, "no", 512, "cuda", True, False),
    "read": ReadRequest(1, b"\5\0\0\0", 2, 3, True),
    "tcp chunk trailer": ChunkTrailer(2**63),
    "tcp chunk header": ChunkHeader(2**63, 77),
    "shm hello": Hello(True),
    "shm export": Export((Allocation(4096, 8192, b"ipc"),), "no"),
    "shm descriptor": Descriptor(),
    "shm ring request": RingRequest(SLICES),
    "shm ring shape": RingShape(4, 1024),
    "shm slot filled": Filled(),
    "shm slot drained": Drained(),
    "nccl introduction": Introduction(b"order", True),
    "nccl id": UniqueId(b"id"),
    "nccl first chunk ready": FirstChunkReady(),
    "nccl heartbeat": Heartbeat(False, "error"),
    "doctor welcome": PrefillerInfo("network", ("127.0.0.1:3",), b"digest"),
    "doctor ticket request": TicketRequest(),
    "doctor ticket": TicketReply("ticket"),
}


def without_appended_fields(value, ours, released):
    """Return `ours`, the unpacked form of `value`, with each record cut to its released length."""
    if not isinstance(value, tuple):
        return ours
    assert len(ours) >= len(released) if hasattr(value, "_fields") else len(ours) == len(released)
    return [without_appended_fields(*items) for items in zip(value, ours, released, strict=False)]


@pytest.mark.parametrize("name", MESSAGES)
def test_a_message_has_its_released_bytes(name):
    message = MESSAGES[name]
    released = bytes.fromhex(SAMPLE["messages"][name])
    assert wire.unseal(SECRET, type(message), released) == message
    body = released[BODY_OFFSET:]
    ours = msgpack.unpackb(wire.seal(SECRET, message)[BODY_OFFSET:])
    assert msgpack.packb(without_appended_fields(message, ours, msgpack.unpackb(body))) == body


def test_tickets_have_their_released_text():
    released_fields = tuple.__new__(Ticket, TICKET[: Ticket._fields.index("family") + 1])
    assert write_signed(SECRET, released_fields) == SAMPLE["ticket text"]
    released_fields = tuple.__new__(
        StoreTicket, STORE_TICKET[: StoreTicket._fields.index("sealed")]
    )
    assert write_store_ticket(SECRET, released_fields) == SAMPLE["store ticket text"]
    assert read_store_ticket(SECRET, SAMPLE["store ticket text"]) == STORE_TICKET


def test_the_digests_in_a_ticket_are_the_released_ones():
    assert prompt_digest([1, 2, 70000], b"context").hex() == SAMPLE["prompt digest"]
    assert model_digest({"b": "2", "a": "1"}).hex() == SAMPLE["model digest"]


def test_a_proxy_registration_has_its_released_bytes():
    notice = Notice("join", "decode", "http://127.0.0.1:4", "member")
    assert sign(SECRET, "challenge", notice).decode() == SAMPLE["registration"]


def test_a_connection_opens_and_signs_as_released(monkeypatch):
    monkeypatch.setattr("os.urandom", lambda size: b"c" * size)
    client, server = socket.socketpair()
    with client, server:
        server.sendall(bytes.fromhex(SAMPLE["connection from the server"]))
        connection = Connection(client, "address", SECRET, 1, True)
        connection.send(tuple.__new__(Hello, [True]))  # This has only the released field.
        assert connection.receive(RingShape) == RingShape(4, 1024)
        assert server.recv(4096).hex() == SAMPLE["connection from the client"]
