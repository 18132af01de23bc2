"""Bad input ends in a miss or a failed load. Any other exception would kill an engine."""

import base64
import contextlib
import random
import re
import resource
import subprocess
import sys
import time
import zlib
from collections import Counter
from pathlib import Path

import msgpack
import numpy as np
import pytest

import kvconn
from kvconn import TransferError
from kvconn.cache.identity import model_digest
from kvconn.cache.sharding import HeadSlice
from kvconn.cache.spec import CacheSpec, Group
from kvconn.config.secret import load_secret
from kvconn.copy import checksum
from kvconn.handoff.protocol.claims import Claims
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
from kvconn.handoff.transports import base, ring, tcp
from kvconn.handoff.transports.nccl import barrier, transport
from kvconn.handoff.transports.shm import messages as shm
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

wire.message("CacheSpec")(CacheSpec)  # One test sends a description of a cache by itself.

SECRET, KEY, TOKENS, BLOCKS = b"s" * 16, b"k" * 32, 40, [5, 1, 9]
GEOMETRY, SMALL = Geometry(blocks=16), {"ring_size": "64KiB", "tcp_sockets": 1}
_SPEC = GEOMETRY.build(0)[0].spec
_WINDOWED = _SPEC._replace(
    layers=(_SPEC.layers[0], _SPEC.layers[1]._replace(group=1, page_span=16)),
    groups=(Group(16), Group(16, window=8)),
)
RANKS = (Endpoint(_WINDOWED, {}, {"nccl": "no GPU"}),)
ENGINE, LEGS = EngineDescription(MODEL, RANKS, "board"), ((HeadSlice("a", 0, 2),),)
TABLES = Table(0, bytes(12)), Table(2, bytes(4))
TICKET = Ticket("here", b"engine", b"lease", TOKENS, b"prompt", model_digest(MODEL), TABLES, b"kin")
VOUCHER = StoreTicket(b"model", b"layout", 1, b"epoch", b"prompt")
MESSAGES = [
    *(
        TICKET,
        VOUCHER,
        LeaseRequest(CLAIM, b"n", b"lease"),
        LeaseReply(b"n", HELD, 1.0, ENGINE, TICKET),
    ),
    *(
        base.Handshake("tcp", LEGS, 4096),
        base.HandshakeReply(4096),
        ring.ReadRequest(0, bytes(4), 0, 16),
    ),
    *(shm.Hello(True), shm.Export((shm.Allocation(0, 1, b"h"),)), shm.Descriptor(), shm.Filled()),
    *(
        shm.RingRequest(LEGS),
        shm.RingShape(4, 4096),
        shm.Drained(),
        tcp.ChunkTrailer(1),
        barrier.Heartbeat(True),
    ),
    *(
        transport.Introduction(b"o", True),
        transport.UniqueId(b"id"),
        transport.FirstChunkReady(),
        tcp.ChunkHeader(1, 9),
    ),
]


@pytest.fixture
def rng():
    return random.Random(0)


@pytest.fixture
def no_tracebacks(caplog):
    """Threads catch everything, and log a traceback for what they did not expect."""
    caplog.set_level("DEBUG", "kvconn")
    yield
    assert not [record.exc_info for record in caplog.get_records("call") if record.exc_info]


def parsed(kind, fields):
    with contextlib.suppress(TransferError):
        return wire.unseal(SECRET, kind, wire.seal(SECRET, forged(kind, fields)))


def claims_with(ticket, prompt=TICKET.prompt):
    claims = Claims(MODEL, RANKS, timeout=4)
    claims.open("d", b"n", ticket, prompt, TOKENS, False, 0)
    return claims


def attempt(decoder, ticket):
    """As an engine would: it knows its own prompt, and catches only a miss."""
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
    """Whether it loaded. If it says so, the bytes must be right."""
    decoder.raw.zero_()
    decoder.expected.zero_()
    if attempt(decoder, ticket) != "loaded":
        return False
    decoder.expect([GEOMETRY], BLOCKS, BLOCKS, TOKENS)
    assert decoder.exact()
    return True


@pytest.mark.parametrize("message", MESSAGES, ids=lambda message: type(message).__name__)
def test_a_damaged_message_is_refused_or_has_the_right_types(message, rng):
    kind, data, body = type(message), wire.seal(SECRET, message), msgpack.packb(message)
    assert wire.unseal(SECRET, kind, data) == message
    for _ in range(500):
        with pytest.raises(TransferError):
            wire.unseal(SECRET, kind, mangled(rng, data))
        for bad in mangled(rng, body), msgpack.packb(mutated(rng, plain(message))):
            with contextlib.suppress(TransferError):
                found = wire.unseal(SECRET, kind, signed(SECRET, kind, bad))
                for ours, theirs in zip(message, found, strict=True):
                    assert type(theirs) is type(ours) or (kind is LeaseReply and theirs is None)


def test_damaged_text_never_passes_for_another_ticket_or_voucher(rng):
    for text, read, right in (
        (write_signed(SECRET, TICKET), lambda text: read_signed(SECRET, Ticket, text), TICKET),
        (
            write_store_ticket(SECRET, VOUCHER),
            lambda text: read_store_ticket(SECRET, text),
            VOUCHER,
        ),
    ):
        for _ in range(3000):
            for bad in mangled(rng, text.encode()).decode("latin-1"), mutated(rng, text):
                with contextlib.suppress(TransferError):
                    assert read(bad) == right


def test_a_signed_voucher_fits_only_if_its_fields_do(rng):
    for _ in range(1000):
        text = STORE_TICKET_PREFIX + write_signed(
            SECRET, forged(StoreTicket, mutated_fields(rng, VOUCHER))
        )
        with contextlib.suppress(TransferError):
            check_store_ticket(theirs := read_store_ticket(SECRET, text), VOUCHER)
            assert theirs._replace(epoch=VOUCHER.epoch) == VOUCHER


def test_odd_requests_end_a_lease_once(rng):
    class Notices:
        post = withdraw = staticmethod(lambda *_: None)

    for _ in range(1000):
        leases = Leases(ENGINE, 30, Notices())
        leases.grant(TICKET, "p", lambda: True, 0)
        for op in rng.choices([CLAIM, FIND, RELEASE], k=4):
            sound = LeaseRequest(op, b"n", b"lease", True, *rng.choice([(), (b"kin", b"prompt")]))
            request = parsed(LeaseRequest, mutated_fields(rng, sound))
            if request and (reply := leases.handle(request, 1)):
                assert parsed(LeaseReply, reply).nonce == request.nonce
        assert leases.take_ended(31) == ["p"]


def test_odd_tickets_and_replies_end_in_a_miss_or_in_a_job(rng):
    tally = Counter()
    for _ in range(5000):
        ticket, answer, prompt = TICKET, LeaseReply(b"n", HELD, 30.0, ENGINE), TICKET.prompt
        replies, target = [answer], rng.randrange(5)
        if target == 0:
            ticket = parsed(Ticket, mutated_fields(rng, TICKET))
        elif target == 1:
            ticket = TICKET._replace(prompt=b"a sibling's")
            replies.insert(
                0, parsed(LeaseReply, [b"n", HELD, 0.0, None, mutated_fields(rng, TICKET)])
            )
        elif target == 2:
            replies = [parsed(LeaseReply, mutated_fields(rng, answer))]
        else:
            rank = [mutated_fields(rng, _WINDOWED), {}, {}]
            replies = [parsed(LeaseReply, [b"n", HELD, 30.0, [MODEL, [rank], ""]])]
        if not (ticket and all(replies)):
            continue
        claims = claims_with(ticket, prompt)
        for reply in replies:
            claims.receive(reply, 0)
        claim = claims.get("d")
        if claim.grant:
            assert len(make_job(kvconn.Load("d", claim.grant, BLOCKS, 0, TOKENS), None).source) > 1
        for now in 1, 5, 10:
            claims.tick(now)
        tally["granted" if claim.grant else "missed" if claim.miss else "stuck"] += 1
    assert tally["granted"] > 500 and tally["missed"] > 500 and not tally["stuck"]


@pytest.mark.usefixtures("no_tracebacks")
def test_an_engine_survives_odd_signed_tickets(rng):
    secret, tally = load_secret(None), Counter()
    with Prefiller([GEOMETRY], options=SMALL) as prefiller, Decoder(GEOMETRY, **SMALL) as decoder:
        for name in map(str, range(300)):
            ticket = read_signed(secret, Ticket, prefiller.offer(name, TOKENS, BLOCKS))
            fields = plain(ticket)
            # The address stays, so that nothing else is dialled.
            at = rng.choice([1, 3, 4, 5, 6, 6, 6, 6, 6])
            fields[at] = mutated(rng, fields[at])
            tally[attempt(decoder, write_signed(secret, forged(Ticket, fields)))] += 1
        assert loads_exactly(decoder, prefiller.offer("sound", TOKENS, BLOCKS))
    assert len(tally) == 3


@pytest.mark.parametrize("address", ["", "nonsense", "\0", "é" * 5000], ids=range(4))
def test_an_address_that_cannot_be_dialled_is_a_miss(address):
    with Decoder(GEOMETRY, timeout=0.1) as decoder:
        prompt = prompt_digest(range(TOKENS), b"")
        ticket = TICKET._replace(address=address, prompt=prompt)
        assert attempt(decoder, write_signed(load_secret(None), ticket)) == "missed"


def test_renewals_outlast_a_board_whose_address_makes_no_sense():
    with kvconn.Consumer(MODEL, RANKS) as consumer:
        for _ in range(2):  # only a thread that survived the first takes the second
            with consumer._lock:
                consumer._boards_wanted[b"engine"] = "name@no port"
            until(lambda: not consumer._boards_wanted, 5)


def test_an_engine_survives_a_prefiller_that_describes_its_cache_oddly(rng):
    tally = Counter()
    with Prefiller([GEOMETRY], options=SMALL) as prefiller, Decoder(GEOMETRY, **SMALL) as decoder:
        producer = prefiller.producer
        sound = producer._leases._engine
        for name in map(str, range(30)):
            (rank,), cache = sound.ranks, None
            while not cache:
                cache = parsed(type(rank.cache), mutated_fields(rng, rank.cache))
            producer._engine = name.encode()
            producer._leases._engine = sound._replace(ranks=(rank._replace(cache=cache),))
            tally[attempt(decoder, prefiller.offer(name, TOKENS, BLOCKS))] += 1
    assert len(tally) == 3


@pytest.mark.usefixtures("no_tracebacks")
@pytest.mark.parametrize("backend", ["shm", "tcp"])
@pytest.mark.parametrize("damage", ["bytes", "signed"])
def test_both_ends_survive_a_damaged_link(backend, damage, rng, monkeypatch):
    """Each hand-off has one write or message damaged, whichever end sends it."""
    options, turns, failures = {"backend": backend, **SMALL}, iter(()), 0
    write, send = Connection.write, Connection.send

    def bad_write(link, data):
        write(link, mangled(rng, bytes(data)) if next(turns, 1) == 0 else data)

    def bad_send(link, message, fd=None):
        if next(turns, 1) == 0:
            message = forged(type(message), mutated_fields(rng, message))
        send(link, message, fd)

    monkeypatch.setattr(
        Connection, *(("write", bad_write) if damage == "bytes" else ("send", bad_send))
    )
    with Prefiller([GEOMETRY], options=options) as prefiller:
        with Decoder(GEOMETRY, timeout=0.1, **options) as decoder:
            for index in range(20 if damage == "bytes" else 40):
                ticket = prefiller.offer(str(index), TOKENS, BLOCKS)
                turns = iter(range(-rng.randrange(10 if damage == "bytes" else 7), 1))
                if damage == "bytes":
                    failures += not loads_exactly(decoder, ticket)
                else:  # a peer that holds the secret can ask for the wrong blocks
                    failures += attempt(decoder, ticket) != "loaded"
                decoder.connector.suspend()  # so that the next begins with a new link
                decoder.connector.resume()
        monkeypatch.undo()
        with Decoder(GEOMETRY, **options) as decoder:
            assert failures > 3 and loads_exactly(decoder, prefiller.offer("", TOKENS, BLOCKS))


def sound_entry(kv):
    total = checksum.of_bytes(np.frombuffer(kv, np.uint8))
    return entry.pack_header(entry.Header(1, KEY, len(kv), len(kv), total)) + kv


def test_a_damaged_entry_is_refused(rng):
    kv = rng.randbytes(300)
    data, tally = sound_entry(kv), Counter()
    entry.verify(memoryview(data), len(data), KEY)
    for _ in range(3000):
        fields = mangled(rng, data[:124]).ljust(124, b"\0")[:124]
        rechecked = fields + zlib.crc32(fields).to_bytes(4, "little") + kv
        for bad in mangled(rng, data), rechecked:
            try:
                entry.verify(memoryview(bad), rng.choice([len(bad)] * 5 + [0, -1, 2**64]), KEY)
            except (entry.Damaged, entry.Foreign) as error:
                tally[type(error)] += 1
            else:
                assert bad[entry.HEADER_BYTES :].startswith(kv)
    assert tally[entry.Damaged] and tally[entry.Foreign]


def test_oversized_input_is_refused_quickly_under_a_memory_cap():
    code = "from tests.test_fuzz import refuse_oversized_input as run; run()"
    subprocess.run([sys.executable, "-c", code], cwd=ROOT, check=True)


@contextlib.contextmanager
def refused(kind=TransferError):
    began = time.thread_time()
    with pytest.raises(kind):
        yield
    assert time.thread_time() - began < 2


def refuse_oversized_input():
    with Prefiller([GEOMETRY], options=SMALL) as prefiller, Decoder(GEOMETRY, **SMALL) as decoder:
        secret, sound = load_secret(None), prefiller.offer("sound", TOKENS, BLOCKS)
        assert loads_exactly(decoder, sound)
        used = int(re.search(r"VmData:\s*(\d+)", Path("/proc/self/status").read_text())[1]) << 10
        resource.setrlimit(resource.RLIMIT_DATA, (used + (256 << 20),) * 2)

        tickets = ["A" * (64 << 20), STORE_TICKET_PREFIX + "A" * (2 << 20)]
        for size in 700_000, wire.MAX_BYTES - 6000:
            claimed = [kind + b"\xff" * 4 for kind in (b"\xc6", b"\xc9", b"\xdb", b"\xdd", b"\xdf")]
            nested = (b"\xdd" + size.to_bytes(4, "big")) * 1000  # each alone would fit
            for head in *claimed, nested, b"\x91" * 5000:
                data = signed(secret, Ticket, head + bytes(size))
                with refused():
                    wire.unseal(secret, Ticket, data)
                if size < 1 << 20:
                    tickets.append(base64.urlsafe_b64encode(data).decode())
        for index, change in enumerate(
            (
                {"tables": (Table(1 << 40, b""),)},
                {"tables": (Table(1 << 31, b""),), "tokens": 1 << 40},
                {"tables": (Table(TOKENS, b""),) * 150_000},
            )
        ):
            ticket = read_signed(secret, Ticket, prefiller.offer(str(index), TOKENS, BLOCKS))
            tickets.append(write_signed(secret, ticket._replace(**change)))
        for ticket in tickets:
            with refused():
                decoder.claim("d", ticket, TOKENS, BLOCKS)
            decoder.consumer.release("d")
        with refused():
            read_store_ticket(secret, tickets[1])

        for address in prefiller.connectors[0].endpoint.addresses.values():
            with contextlib.closing(Connection.dial(address, secret, timeout=2)) as link, refused():
                link.write(b"\xff" * 4)
                link.receive(
                    base.HandshakeReply
                )  # a TimeoutError if the prefiller waits for it all

        for size in 1 << 32, 1 << 63, (1 << 64) - 1:
            data = entry.pack_header(entry.Header(1, KEY, size, size, 0)) + bytes(100)
            for stored in len(data), size + entry.HEADER_BYTES:
                with refused(entry.Damaged):
                    entry.verify(memoryview(data), stored, KEY)
        assert loads_exactly(decoder, prefiller.offer("after", TOKENS, BLOCKS))
