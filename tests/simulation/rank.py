"""A decoder's rank, which drives the real `SessionRules` and confirms through the real `Source`.

It stands where kvconn/handoff/session/ has its threads: it does each action that a load yields,
in simulated time, and decides nothing itself. Each generator here yields the seconds to sleep.
"""

from dataclasses import dataclass
from functools import cache

from kvconn.cache.sharding import assign
from kvconn.errors import TransferError
from kvconn.handoff.protocol.loading import (
    Ask,
    Connect,
    CopyFrom,
    Disconnect,
    Done,
    SessionRules,
    TakeTurn,
)
from kvconn.handoff.protocol.sharing import TurnOrder
from kvconn.handoff.session.source import RankReader, Source
from kvconn.net.connection import HungUp
from tests.simulation.clock import Process, Thread, promise
from tests.simulation.prefiller import endpoints

EVICTION_RATE = 0.05


@cache
def _peers_to_read(prefiller_ranks, decoder_ranks, index):
    caches = [endpoint.cache for endpoint in endpoints(prefiller_ranks)]
    return list(assign(caches, endpoints(decoder_ranks)[index].cache, index))


class _Reader:
    """As much of a transport's reader as `Source` needs in order to confirm and to close."""

    transport = "simulated"

    def __init__(self, peer, one_sided):
        self._peer = peer
        self.one_sided = one_sided

    def alive(self):
        return self._peer.alive

    def close(self):
        pass


class _Source(Source):
    """The real `Source`, which also remembers whose simulated memory it reads."""

    def __init__(self, prefiller, peers, same_host, maps):
        one_sided = same_host and maps
        readers = [_Reader(prefiller.ranks[peer], one_sided) for peer in peers]
        ranks = [RankReader(reader, pairs=None) for reader in readers]
        lease_table = prefiller.table_view if same_host else None
        super().__init__(copier=None, ranks=ranks, lease_table=lease_table)
        self.prefiller = prefiller
        self.peers = peers


class _Session:
    """The real rules for one prefiller, and the loads that take turns."""

    def __init__(self, world):
        self.rules = SessionRules(world.timeout, world.unique)
        self.loads = TurnOrder()
        self.busy = False


@dataclass(eq=False)
class _Load:
    """A load and how far it has come."""

    ticket: object
    report: object
    session: _Session
    steps: object
    action: object
    thread: Thread | None = None
    copied: list | None = None  # What it has read from each of the prefiller's ranks.
    slices: int = 0  # The number that it has copied.
    asked: bool = False  # Whether the prefiller was asked since that copy.


class Rank(Process):
    """One worker process of a decoder, with a session for each prefiller that it has met."""

    def __init__(self, world, decoder, index):
        super().__init__(world.clock)
        self._world = world
        self._decoder = decoder
        self._index = index
        self._sessions = {}

    def load(self, ticket, report):
        """Start a load. `report` gets what it copied, or None if it failed."""
        self.after(0, self._start, ticket, report)

    def _start(self, ticket, report):
        if ticket.engine not in self._sessions:
            self._sessions[ticket.engine] = _Session(self._world)
        session = self._sessions[ticket.engine]
        steps = session.rules.load("", ticket)
        load = _Load(ticket, report, session, steps, action=next(steps))
        if isinstance(load.action, CopyFrom):
            source = load.action.source
            owners = [source.prefiller.ranks[peer] for peer in source.peers]
            promise(all(owner.alive for owner in owners), "a dead rank's memory was read")
        self._run(load, self._on_model_thread)

    def _run(self, load, driver):
        load.thread = Thread(self)
        load.thread.start(driver(load))

    def _on_model_thread(self, load):
        """Drive a load for as long as nothing can wait, beside any number of others."""
        while isinstance(load.action, CopyFrom) and load.action.on_model_thread:
            self._world.counts["copies on the model's thread"] += 1
            yield from self._advance(load)
        if self._report_if_ended(load):
            return
        load.session.loads.add(load, load.ticket.tokens)
        self._next_turn(load.session)

    def _next_turn(self, session):
        """Start a turn if one is due. Now and then, first disconnect as a full pool would."""
        if session.busy:
            return
        if self._world.rng.random() < EVICTION_RATE and (source := session.rules.take_source()):
            self._world.counts["sources closed between turns"] += 1
            source.close()
        if session.loads:
            session.busy = True
            self._run(session.loads.choose(), self._take_turn)

    def _take_turn(self, load):
        """Drive a load until it ends or gives up its turn."""
        began = self.clock.now
        yield from self._advance(load)
        while load.action and not isinstance(load.action, TakeTurn | Done):
            yield from self._advance(load)
        tokens_left = None if self._report_if_ended(load) else load.ticket.tokens / 2
        load.session.loads.record(load, self.clock.now - began, tokens_left)
        load.session.busy = False
        self._next_turn(load.session)

    def _advance(self, load):
        """Do the load's action and get its next one, which is None if the load has failed."""
        try:
            try:
                answer = yield from self._perform(load)
            except (TransferError, TimeoutError) as error:
                load.action = load.steps.throw(error)
            else:
                load.action = load.steps.send(answer)
        except (TransferError, TimeoutError):
            load.action = None

    def _report_if_ended(self, load):
        if load.action is None:
            self._decoder.after(0, load.report, None)
            return True
        if isinstance(load.action, Done):
            way = "asking" if load.asked else "the lease table"
            self._world.counts[f"confirmed by {way}"] += 1
            self._decoder.after(0, load.report, load.copied)
            return True
        return False

    def _perform(self, load):
        match load.action:
            case CopyFrom(source):
                load.asked = False
                return (yield from self._copy(source, load))
            case Ask(request, seconds):
                load.asked = True
                return (yield from self._ask(load, request, seconds))
            case Connect():
                return (yield from self._connect(load.ticket))
            case Disconnect(source):
                source.close()
        return None

    def _ask(self, load, request, seconds):
        thread = load.thread
        self._world.network.request(load.ticket.address, request, self, thread.receive)
        deadline = self.clock.now + seconds
        while (left := deadline - self.clock.now) > 1e-9:
            yield left
            while thread.replies:
                reply = thread.replies.pop()
                if reply.nonce == request.nonce:
                    return reply
        return None

    def _connect(self, ticket):
        prefiller = self._world.engines[ticket.engine]
        peers = _peers_to_read(len(prefiller.ranks), len(self._decoder.ranks), self._index)
        for peer in peers:
            yield from self._wait_for(prefiller.ranks[peer])
        same_host = prefiller.host == self._decoder.host and prefiller.alive
        return _Source(prefiller, peers, same_host, self._decoder.maps)

    def _copy(self, source, load):
        """Read in two parts, so that the blocks can change in between. Return whether one is left.

        A mapped source reads both parts at once, and any other reads one as each slice.
        """
        blocks = load.ticket.tables[0].unpack()
        parts = blocks[:1], blocks[1:]
        if source.mapped or not load.slices:
            load.copied = [[] for _ in source.peers]
        if source.mapped:
            for part in parts:
                yield from self._copy_part(source, load, part)
            return False
        yield from self._copy_part(source, load, parts[load.slices])
        load.slices += 1
        return load.slices < len(parts)

    def _copy_part(self, source, load, blocks):
        """A mapping can be read whatever has become of its owner. A connection cannot."""
        prefiller = source.prefiller
        yield self._world.copy_seconds(prefiller)
        read = []
        for peer in source.peers:
            if not source.mapped:
                yield from self._wait_for(prefiller.ranks[peer])
            read.append([prefiller.memory[peer][block] for block in blocks])
        for tokens, new in zip(load.copied, read, strict=True):
            tokens += new

    def _wait_for(self, peer):
        """Wait as a connection would, until a prefiller's rank responds."""
        if peer.paused:
            yield min(peer.resumes_at - self.clock.now, self._world.timeout)
            if peer.paused:
                raise TimeoutError
        if not peer.alive:
            raise HungUp
