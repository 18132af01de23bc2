"""Bad input ends in a miss or a failed load. Any other exception would kill an engine."""

import base64
import gc
import random
import re
import resource
import subprocess
import sys
import time
import zlib
from collections import Counter
from contextlib import closing, suppress
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import msgpack
import numpy as np
import pytest

import kvconn
from kvconn import TransferError
from kvconn.cache.identity import model_digest
from kvconn.cache.sharding import HeadSlice
from kvconn.cache.spec import Group
from kvconn.config.secret import load_secret
from kvconn.copy import checksum
from kvconn.handoff.protocol.claims import Claims, ClaimStatus
from kvconn.handoff.protocol.leases import Leases
from kvconn.handoff.protocol.messages import (
    CLAIM,
    FIND,
    HELD,
    RELEASE,
    EngineDescription,
    LeaseReply,
    LeaseRequest,
)
from kvconn.handoff.protocol.tickets import Table, Ticket, prompt_digest
from kvconn.handoff.session import PeerJob
from kvconn.handoff.transports.base import Handshake, HandshakeReply
from kvconn.handoff.transports.nccl.barrier import Heartbeat
from kvconn.handoff.transports.nccl.transport import FirstChunkReady, Introduction, UniqueId
from kvconn.handoff.transports.nixl import messages as nixl
from kvconn.handoff.transports.ring import ReadRequest
from kvconn.handoff.transports.shm import messages as shm
from kvconn.handoff.transports.tcp.stream import ChunkHeader, ChunkTrailer
from kvconn.net import wire
from kvconn.net.connection import Connection
from kvconn.net.wire import STORE_TICKET_PREFIX, read_signed, write_signed
from kvconn.rank import Endpoint
from kvconn.store import entry
from kvconn.store.ticket import (
    StoreTicket,
    check_store_ticket,
    read_store_ticket,
    write_store_ticket,
)
from tests.helpers import ROOT
from tests.helpers.caches import Geometry
from tests.helpers.mangling import forged, mangled, mutated, mutated_fields, plain, signed
from tests.helpers.peers import MODEL, Decoder, Prefiller, until

SECRET = b"s" * 16
KEY = b"k" * 32
TOKENS = 40
BLOCKS = [5, 1, 9]
GEOMETRY = Geometry(blocks=16)
SMALL = {"ring_size": "64KiB", "tcp_sockets": 1}


def windowed_cache():
    """Describe a cache with one layer of full attention and one with a sliding window."""
    spec = GEOMETRY.build(0)[0].spec
    layers = (spec.layers[0], spec.layers[1]._replace(group=1, page_span=16))
    return spec._replace(layers=layers, groups=(Group(16), Group(16, window=8)))


WINDOWED = windowed_cache()
RANKS = (Endpoint(WINDOWED, addresses={}, absent={"nccl": "no GPU"}),)
ENGINE = EngineDescription(MODEL, RANKS, "lease table")
SLICES = ((HeadSlice("a", 0, 2),),)
TICKET = Ticket(
    address="here",
    engine=b"engine",
    lease=b"lease",
    tokens=TOKENS,
    prompt=b"prompt",
    model=model_digest(MODEL),
    tables=(Table(0, bytes(12)), Table(2, bytes(4))),
    family=b"call",
)
STORE_TICKET = StoreTicket(b"model", b"layout", 1, b"epoch", b"prompt")
MESSAGES = [
    TICKET,
    STORE_TICKET,
    LeaseRequest(CLAIM, b"n", b"lease"),
    LeaseReply(b"n", HELD, 1.0, ENGINE, TICKET),
    Handshake("tcp", SLICES, 4096),
    HandshakeReply(4096),
    ReadRequest(0, bytes(4), 0, 16),
    shm.Hello(True),
    shm.Export((shm.Allocation(0, 1, b"h"),)),
    shm.Descriptor(),
    shm.Filled(),
    shm.RingRequest(SLICES),
    shm.RingShape(4, 4096),
    shm.Drained(),
    ChunkHeader(1, 9),
    ChunkTrailer(1),
    Heartbeat(True),
    Introduction(b"o", True),
    UniqueId(b"id"),
    FirstChunkReady(),
    nixl.StagingOffer(b"m", (nixl.Region(0, 8, None),), nixl.Region(8, 8, 0), b"seed"),
    nixl.ChunkNotice(1, 2),
]


@pytest.fixture
def rng():
    return random.Random(0)


@pytest.fixture
def no_tracebacks(caplog):
    """Fail if a thread met an exception that it did not expect, which it only logs."""
    caplog.set_level("DEBUG", "kvconn")
    yield
    assert not [record.exc_info for record in caplog.get_records("call") if record.exc_info]


def parsed(kind, fields):
    """Return the message that a peer would read from these fields, or None if it refuses them."""
    try:
        return wire.unseal(SECRET, kind, wire.seal(SECRET, forged(kind, fields)))
    except TransferError:
        return None


def reply_that_describes(cache_fields):
    """Return a prefiller's reply with these fields for its cache, or None if it is refused."""
    endpoint = [cache_fields, {}, {}]
    engine = [MODEL, [endpoint], ""]
    return parsed(LeaseReply, [b"n", HELD, 30.0, engine])


def attempt(decoder, ticket):
    """Try a hand-off as an engine would, which knows its own prompt and catches only a miss."""
    decoder.consumer.claim("d", ticket, range(TOKENS))
    try:
        grant = decoder.consumer.grant("d")
    except TransferError:
        decoder.consumer.release("d")
        return "missed"
    decoder.start(kvconn.Load("d", grant, BLOCKS, 0, TOKENS))
    (result,) = decoder.finish()
    return "failed" if result.error else "loaded"


def loads_exactly(decoder, ticket):
    """Return whether the hand-off says that it loaded, in which case the bytes must be right."""
    decoder.raw.zero_()
    decoder.expected.zero_()
    if attempt(decoder, ticket) != "loaded":
        return False
    decoder.expect([GEOMETRY], BLOCKS, BLOCKS, TOKENS)
    assert decoder.exact()
    return True


# Messages and tickets.


@pytest.mark.parametrize("message", MESSAGES, ids=lambda message: type(message).__name__)
def test_a_damaged_message_is_refused_or_has_the_right_types(message, rng):
    kind = type(message)
    sealed = wire.seal(SECRET, message)
    body = msgpack.packb(message)
    assert wire.unseal(SECRET, kind, sealed) == message
    for _ in range(500):
        with pytest.raises(TransferError):
            wire.unseal(SECRET, kind, mangled(rng, sealed))
        for bad_body in mangled(rng, body), msgpack.packb(mutated(rng, plain(message))):
            with suppress(TransferError):
                found = wire.unseal(SECRET, kind, signed(SECRET, kind, bad_body))
                for ours, theirs in zip(message, found, strict=True):
                    may_be_none = kind in (LeaseReply, nixl.ChunkNotice) and theirs is None
                    assert type(theirs) is type(ours) or may_be_none


@pytest.mark.parametrize(
    ("ticket", "write", "read"),
    [
        (TICKET, write_signed, partial(read_signed, SECRET, Ticket)),
        (STORE_TICKET, write_store_ticket, partial(read_store_ticket, SECRET)),
    ],
    ids=["ticket", "store ticket"],
)
def test_damaged_text_never_passes_for_another_ticket(ticket, write, read, rng):
    text = write(SECRET, ticket)
    for _ in range(3000):
        for bad in mangled(rng, text.encode()).decode("latin-1"), mutated(rng, text):
            with suppress(TransferError):
                assert read(bad) == ticket


def test_a_signed_store_ticket_fits_only_if_its_fields_do(rng):
    for _ in range(1000):
        odd = forged(StoreTicket, mutated_fields(rng, STORE_TICKET))
        text = STORE_TICKET_PREFIX + write_signed(SECRET, odd)
        with suppress(TransferError):
            theirs = read_store_ticket(SECRET, text)
            check_store_ticket(theirs, STORE_TICKET)
            assert theirs._replace(epoch=STORE_TICKET.epoch) == STORE_TICKET


# The protocol's rules.


def test_odd_requests_end_a_lease_once(rng):
    no_table = SimpleNamespace(publish=lambda *_: None, remove=lambda *_: None)
    for _ in range(1000):
        leases = Leases(ENGINE, 30, no_table)
        leases.offer(TICKET, "p", lambda: True, now=0)
        for op in rng.choices([CLAIM, FIND, RELEASE], k=4):
            by_lease = LeaseRequest(op, b"n", TICKET.lease, describe=True)
            by_prompt = by_lease._replace(family=TICKET.family, prompt=TICKET.prompt)
            request = parsed(LeaseRequest, mutated_fields(rng, rng.choice([by_lease, by_prompt])))
            if request is None:
                continue
            reply = leases.handle(request, now=1)
            if reply:
                assert parsed(LeaseReply, reply).nonce == request.nonce
        assert leases.take_ended(now=31) == ["p"]


def odd_ticket_and_replies(rng):
    """Return a ticket and a prefiller's replies, of which one is changed, or None if refused."""
    held = LeaseReply(b"n", HELD, 30.0, ENGINE)
    match rng.choice(["ticket", "found ticket", "reply", "cache", "cache"]):
        case "ticket":
            return parsed(Ticket, mutated_fields(rng, TICKET)), [held]
        case "found ticket":
            found = parsed(LeaseReply, [b"n", HELD, 0.0, None, mutated_fields(rng, TICKET)])
            return TICKET._replace(prompt=b"another of the call"), [found, held]
        case "reply":
            return TICKET, [parsed(LeaseReply, mutated_fields(rng, held))]
        case "cache":
            return TICKET, [reply_that_describes(mutated_fields(rng, WINDOWED))]


def test_odd_tickets_and_replies_end_in_a_miss_or_in_a_job(rng):
    final_states = Counter()
    for _ in range(5000):
        ticket, replies = odd_ticket_and_replies(rng)
        if ticket is None or None in replies:
            continue
        claims = Claims(MODEL, RANKS, timeout=4)
        claims.open(
            "d",
            ticket,
            nonce=b"n",
            prompt=TICKET.prompt,
            tokens=TOKENS,
            in_lease_table=False,
            now=0,
        )
        for reply in replies:
            claims.receive(reply, now=0)
        claim = claims.get("d")
        if claim.grant:
            load = kvconn.Load("d", claim.grant, BLOCKS, 0, TOKENS)
            job = PeerJob(load, fence=None, ticket=claim.grant.source)
            assert len(job.source) > 1
        for now in 1, 5, 10:
            claims.tick(now)
        final_states[claim.state] += 1
    assert final_states.keys() == {ClaimStatus.GRANTED, ClaimStatus.MISSED}
    assert min(final_states.values()) > 500


# Whole engines.


@pytest.mark.slow
@pytest.mark.usefixtures("no_tracebacks")
def test_an_engine_survives_odd_signed_tickets(rng):
    secret = load_secret(None)
    outcomes = set()
    # The address is never changed, so that the decoder connects to nothing else.
    targets = ["engine", "tokens", "prompt", "model"] + ["tables"] * 5
    with Prefiller([GEOMETRY], options=SMALL) as prefiller, Decoder(GEOMETRY, **SMALL) as decoder:
        for index in range(300):
            ticket = read_signed(secret, Ticket, prefiller.offer(str(index), TOKENS, BLOCKS))
            fields = plain(ticket)
            at = Ticket._fields.index(rng.choice(targets))
            fields[at] = mutated(rng, fields[at])
            outcomes.add(attempt(decoder, write_signed(secret, forged(Ticket, fields))))
        assert loads_exactly(decoder, prefiller.offer("sound", TOKENS, BLOCKS))
    assert outcomes == {"missed", "failed", "loaded"}


@pytest.mark.parametrize("address", ["", "nonsense", "\0", "é" * 5000], ids=range(4))
def test_a_ticket_whose_address_makes_no_sense_is_a_miss(address):
    ticket = TICKET._replace(address=address, prompt=prompt_digest(range(TOKENS), b""))
    with Decoder(GEOMETRY, timeout=0.1) as decoder:
        assert attempt(decoder, write_signed(load_secret(None), ticket)) == "missed"


def test_renewals_outlast_a_lease_table_whose_address_makes_no_sense():
    with kvconn.Consumer(MODEL, RANKS) as consumer:
        for _ in range(2):  # Only a thread that survived the first address takes the second.
            with consumer._lock:
                consumer._tables_to_open[b"engine"] = "name@no port"
            until(lambda: not consumer._tables_to_open, 5)


def odd_cache(rng, cache):
    """Return a changed description of `cache` that still gets through the wire's checks."""
    while True:
        reply = reply_that_describes(mutated_fields(rng, cache))
        if reply:
            return reply.engine.ranks[0].cache


def test_an_engine_survives_a_prefiller_that_describes_its_cache_oddly(rng):
    outcomes = set()
    with Prefiller([GEOMETRY], options=SMALL) as prefiller, Decoder(GEOMETRY, **SMALL) as decoder:
        producer = prefiller.producer
        sound = producer._leases._engine
        (endpoint,) = sound.ranks
        for name in map(str, range(30)):
            odd_endpoint = endpoint._replace(cache=odd_cache(rng, endpoint.cache))
            producer._leases._engine = sound._replace(ranks=(odd_endpoint,))
            producer._engine_id = name.encode()  # A decoder asks each engine to describe itself.
            outcomes.add(attempt(decoder, prefiller.offer(name, TOKENS, BLOCKS)))
    assert outcomes == {"missed", "failed", "loaded"}


class Damage:
    """Damages one of the coming writes or messages in this process, whichever end sends it."""

    def __init__(self, rng, monkeypatch, what):
        self._turns_left = -1
        real_write = Connection.write
        real_send = Connection.send

        def write(connection, data):
            if self._is_due():
                data = mangled(rng, bytes(data))
            real_write(connection, data)

        def send(connection, message, fd=None):
            if self._is_due():
                message = forged(type(message), mutated_fields(rng, message))
            real_send(connection, message, fd)

        if what == "bytes":
            monkeypatch.setattr(Connection, "write", write)
        else:
            monkeypatch.setattr(Connection, "send", send)

    def strike_after(self, turns):
        self._turns_left = turns

    def _is_due(self):
        self._turns_left -= 1
        return self._turns_left == -1


@pytest.mark.usefixtures("no_tracebacks")
@pytest.mark.parametrize(
    "backend", ["shm", *(pytest.param(name, marks=pytest.mark.slow) for name in ("tcp", "nixl"))]
)
@pytest.mark.parametrize("what", ["bytes", "signed message"])
def test_both_ends_survive_a_damaged_connection(backend, what, rng, monkeypatch):
    options = {"backend": backend, **SMALL}
    hand_offs = 20 if what == "bytes" else 40
    turns = 10 if what == "bytes" else 7  # About as many as a hand-off has.
    damage = Damage(rng, monkeypatch, what)
    failures = 0
    with Prefiller([GEOMETRY], options=options) as prefiller:
        with Decoder(GEOMETRY, timeout=0.1, **options) as decoder:
            for index in range(hand_offs):
                ticket = prefiller.offer(str(index), TOKENS, BLOCKS)
                damage.strike_after(rng.randrange(turns))
                if what == "bytes":
                    loaded = loads_exactly(decoder, ticket)
                else:  # A peer that holds the secret can ask for the wrong blocks.
                    loaded = attempt(decoder, ticket) == "loaded"
                if not loaded:
                    failures += 1
                decoder.connector.suspend()  # The next hand-off then makes a new connection.
                decoder.connector.resume()
        assert failures > 3
        monkeypatch.undo()
        with Decoder(GEOMETRY, **options) as decoder:
            assert loads_exactly(decoder, prefiller.offer("", TOKENS, BLOCKS))


# A store's entries.


def entry_header(size, total):
    header = entry.Header(tokens=1, key=KEY, size=size, stored_size=size, checksum=total)
    return entry.pack_header(header)


def test_a_damaged_entry_is_refused(rng):
    kv = rng.randbytes(300)
    sound = entry_header(len(kv), checksum.of_bytes(np.frombuffer(kv, np.uint8))) + kv
    entry.verify(memoryview(sound), len(sound), KEY)
    field_bytes = entry.HEADER_BYTES - 4  # The header ends with a CRC-32 of its fields.
    refusals = set()
    for _ in range(3000):
        fields = mangled(rng, sound[:field_bytes]).ljust(field_bytes, b"\0")[:field_bytes]
        with_right_crc = fields + zlib.crc32(fields).to_bytes(4, "little") + kv
        for bad in mangled(rng, sound), with_right_crc:
            reported_size = rng.choice([len(bad)] * 5 + [0, -1, 2**64])
            try:
                entry.verify(memoryview(bad), reported_size, KEY)
            except entry.BadEntry as error:
                refusals.add(type(error))
            else:
                assert bad[entry.HEADER_BYTES :].startswith(kv)
    assert refusals >= {entry.Damaged, entry.Foreign, entry.Expired}


# Oversized input. All but the test itself runs in a process of its own, whose memory is capped.


@pytest.mark.slow
def test_oversized_input_is_refused_quickly_under_a_memory_cap():
    code = f"from {__name__} import refuse_oversized_input as run; run()"
    subprocess.run([sys.executable, "-c", code], cwd=ROOT, check=True)


def refuse_oversized_input():
    secret = load_secret(None)
    with Prefiller([GEOMETRY], options=SMALL) as prefiller, Decoder(GEOMETRY, **SMALL) as decoder:
        assert loads_exactly(decoder, prefiller.offer("before", TOKENS, BLOCKS))
        gc.disable()  # The outcome must not depend on when the collector happens to run.
        cap_memory(spare_bytes=256 << 20)
        refuse_oversized_messages(secret)
        refuse_oversized_tickets(secret, prefiller, decoder)
        refuse_oversized_frames(secret, prefiller)
        refuse_oversized_entries()
        assert loads_exactly(decoder, prefiller.offer("after", TOKENS, BLOCKS))


def cap_memory(spare_bytes):
    status = Path("/proc/self/status").read_text()
    used_bytes = int(re.search(r"VmData:\s*(\d+)", status)[1]) << 10
    limit = used_bytes + spare_bytes
    resource.setrlimit(resource.RLIMIT_DATA, (limit, limit))


def assert_refused_quickly(function, *args, error=TransferError):
    """Call `function` and expect `error`.

    This is no context manager, because from Python 3.12 on contextlib leaves the error in a cycle.
    Each refused input would then stay in memory until a garbage collection, and exceed the cap.
    """
    began = time.thread_time()
    with pytest.raises(error):
        function(*args)
    assert time.thread_time() - began < 2


def tickets_that_claim_too_much(secret, size):
    """Yield sealed tickets of about `size` bytes, whose msgpack claims to hold far more."""
    # These are the markers of bytes, an extension, a string, a list and a map of 32-bit length.
    heads = [marker + b"\xff" * 4 for marker in (b"\xc6", b"\xc9", b"\xdb", b"\xdd", b"\xdf")]
    long_list = b"\xdd" + size.to_bytes(4, "big")
    heads.append(long_list * 1000)  # Each of these nested lists alone would fit.
    heads.append(b"\x91" * 5000)  # These lists are short, but nested very deeply.
    for head in heads:
        yield signed(secret, Ticket, head + bytes(size))


def refuse_oversized_messages(secret):
    for size in 700_000, wire.MAX_BYTES - 6000:
        for data in tickets_that_claim_too_much(secret, size):
            assert_refused_quickly(wire.unseal, secret, Ticket, data)


def refuse_oversized_tickets(secret, prefiller, decoder):
    store_ticket = STORE_TICKET_PREFIX + "A" * (2 << 20)
    assert_refused_quickly(read_store_ticket, secret, store_ticket)

    tickets = ["A" * (64 << 20), store_ticket]
    for data in tickets_that_claim_too_much(secret, 700_000):
        tickets.append(base64.urlsafe_b64encode(data).decode())
    changes = [
        {"tables": (Table(1 << 40, b""),)},
        {"tables": (Table(1 << 31, b""),), "tokens": 1 << 40},
        {"tables": (Table(TOKENS, b""),) * 150_000},
    ]
    for index, change in enumerate(changes):
        sound = read_signed(secret, Ticket, prefiller.offer(str(index), TOKENS, BLOCKS))
        tickets.append(write_signed(secret, sound._replace(**change)))
    for ticket in tickets:
        assert_refused_quickly(decoder.claim, "d", ticket, TOKENS, BLOCKS)
        decoder.consumer.release("d")


def refuse_oversized_frames(secret, prefiller):
    for address in prefiller.connectors[0].endpoint.addresses.values():
        connection = Connection.dial(address, secret, timeout=2)
        with closing(connection):
            connection.write(b"\xff" * 4)
            # This would be a TimeoutError if the prefiller waited for all those bytes.
            assert_refused_quickly(connection.receive, HandshakeReply)


def refuse_oversized_entries():
    for size in 1 << 32, 1 << 63, (1 << 64) - 1:
        data = entry_header(size, total=0) + bytes(100)
        for reported_size in len(data), size + entry.HEADER_BYTES:
            assert_refused_quickly(
                entry.verify, memoryview(data), reported_size, KEY, error=entry.Damaged
            )
