"""A decoder's rank, which drives the real `SessionRules` and reads through the real `Source`.

It stands where kvconn/handoff/session/ has its threads: it does each action that a load yields,
in simulated time, and decides nothing itself. Each generator here yields the seconds to sleep.
"""

from contextlib import nullcontext
from dataclasses import dataclass, field
from functools import cache, partial
from types import SimpleNamespace

from kvconn.cache.sharding import assign
from kvconn.errors import TransferError
from kvconn.handoff.protocol.loading import (
    Ask,
    AwaitProgress,
    Connect,
    CopyFrom,
    Disconnect,
    Done,
    Finish,
    ReadProgress,
    SessionRules,
    TakeTurn,
)
from kvconn.handoff.protocol.sharing import TurnOrder
from kvconn.handoff.protocol.streams import Progress
from kvconn.handoff.session.jobs import PeerJob, RankPairs
from kvconn.handoff.session.source import RankReader, Source
from kvconn.net.connection import HungUp
from tests.simulation.caches import GARBAGE, HEAD_BYTES, HEADS, LAYERS, endpoints
from tests.simulation.clock import Process, Thread, promise
from tests.simulation.network import LATENCY

EVICTION_RATE = 0.05

_COPIER = SimpleNamespace(device_context=nullcontext)
_FENCE = SimpleNamespace(synchronize=lambda: None)
_ENDED_TRANSFER = SimpleNamespace(poll=lambda: True)


@cache
def _pairs_to_read(prefiller_ranks, decoder_ranks, index):
    theirs = endpoints(prefiller_ranks)
    ours = endpoints(decoder_ranks)[index].cache
    slices_by_peer = assign([endpoint.cache for endpoint in theirs], ours, index)
    return [RankPairs(peer, theirs[peer], ours, slices) for peer, slices in slices_by_peer.items()]


class _Reader:
    """A transport's reader, which only notes the ranges that `Source` asks it for."""

    transport = "simulated"

    def __init__(self, peer, pairs, one_sided):
        self.peer = peer
        self.pairs = pairs
        self.one_sided = one_sided
        self._ranges = []

    def submit(self, ranges, after):
        self._ranges += ranges
        return _ENDED_TRANSFER

    def take_cells(self):
        """Return the layer, the position and the source block of all that was submitted."""
        cells = []
        for rows in self._ranges:
            for head_slice in self.pairs.slices[rows.pair]:
                for position in range(rows.start, rows.stop):
                    cells.append((head_slice.layer, position, rows.source[position]))
        self._ranges = []
        return cells

    def alive(self):
        return self.peer.alive

    def close(self):
        pass


class _Source(Source):
    """The real `Source`, with slices of a fixed size, and with readers of simulated memory."""

    def __init__(self, prefiller, all_pairs, same_host, maps, slice_bytes):
        one_sided = same_host and maps
        self.readers = [_Reader(prefiller.ranks[each.peer], each, one_sided) for each in all_pairs]
        ranks = [RankReader(reader, reader.pairs) for reader in self.readers]
        super().__init__(_COPIER, ranks, prefiller.table_view if same_host else None)
        self._slice_size = SimpleNamespace(nbytes=slice_bytes, record=lambda nbytes, seconds: None)
        self.prefiller = prefiller


class _Session:
    """The real rules for one prefiller, and the loads that take turns."""

    def __init__(self, world):
        self.rules = SessionRules(world.timeout, world.unique)
        self.loads = TurnOrder()
        self.busy = False


@dataclass(eq=False)
class _Load:
    """A load and how far it has come."""

    job: PeerJob
    report: object
    session: _Session
    steps: object
    action: object
    thread: Thread | None = None
    copied: dict = field(default_factory=dict)  # By the prefiller's rank, layer and position.
    asked: bool = False  # Whether the prefiller was asked since the last copy.
    progress: dict = field(default_factory=dict)  # The latest from each rank that it follows.
    has_news: bool = False


class Rank(Process):
    """One worker process of a decoder, with a session for each prefiller that it has met."""

    def __init__(self, world, decoder, index):
        super().__init__(world.clock)
        self._world = world
        self._decoder = decoder
        self._index = index
        self._sessions = {}
        self._waiting = set()  # The loads that wait for progress.

    def load(self, load, report):
        """Start a load. `report` gets what it copied of each layer, or None if it failed."""
        self.after(0, self._start, PeerJob(load, _FENCE, load.grant.source), report)

    def follows(self, lease):
        return any(load.job.ticket.lease == lease for load in self._waiting)

    def _start(self, job, report):
        ticket = job.ticket
        if ticket.engine not in self._sessions:
            self._sessions[ticket.engine] = _Session(self._world)
        session = self._sessions[ticket.engine]
        steps = session.rules.load("", ticket)
        load = _Load(job, report, session, steps, action=next(steps))
        if isinstance(load.action, CopyFrom):
            readers = load.action.source.readers
            promise(all(reader.alive() for reader in readers), "a dead rank's memory was read")
        self._run(load, self._on_model_thread)

    def _run(self, load, driver):
        load.thread = Thread(self)
        load.thread.start(driver(load))

    def _on_model_thread(self, load):
        """Drive a load for as long as nothing can wait, beside any number of others."""
        while isinstance(load.action, CopyFrom) and load.action.on_model_thread:
            self._world.counts["copies on the model's thread"] += 1
            yield from self._advance(load)
        if not self._report_if_ended(load):
            self._queue(load)

    def _queue(self, load):
        load.session.loads.add(load, load.job.tokens_left)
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
        leaves = self._report_if_ended(load) or self._set_aside(load)
        tokens_left = None if leaves else load.job.tokens_left
        load.session.loads.record(load, self.clock.now - began, tokens_left)
        load.session.busy = False
        self._next_turn(load.session)

    def _set_aside(self, load):
        if not isinstance(load.action, AwaitProgress) or load.has_news:
            return False
        self._waiting.add(load)
        self.after(load.action.seconds, self._wake, load, load.action)
        return True

    def _wake(self, load, wait):
        if load in self._waiting and load.action is wait:
            self._waiting.remove(load)
            self._queue(load)

    def _hear(self, load, peer, progress):
        if progress and progress.ended:
            load.progress[peer] = load.progress[peer]._replace(ended=True)
        elif progress:
            load.progress[peer] = progress
        load.has_news = True
        self._wake(load, load.action)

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
            if load.job.streamed_bytes:
                self._world.counts["streamed on a rank"] += 1
            self._decoder.after(0, load.report, _layers_of(load))
            return True
        return False

    def _perform(self, load):
        match load.action:
            case CopyFrom(source):
                load.asked = False
                return (yield from self._copy(source, load))
            case ReadProgress(source):
                return (yield from self._read_progress(source, load))
            case Finish(source, ticket):
                return source.finish(load.job, ticket)
            case Ask(request, seconds):
                load.asked = True
                return (yield from self._ask(load, request, seconds))
            case Connect():
                return (yield from self._connect(load.job.ticket))
            case Disconnect(source):
                source.close()
        return None

    def _ask(self, load, request, seconds):
        thread = load.thread
        self._world.network.request(load.job.ticket.address, request, self, thread.receive)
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
        ranks = len(self._decoder.ranks)
        all_pairs = _pairs_to_read(len(prefiller.ranks), ranks, self._index)
        for pairs in all_pairs:
            yield from self._wait_for(prefiller.ranks[pairs.peer])
        same_host = prefiller.host == self._decoder.host and prefiller.alive
        token_bytes = len(LAYERS) * HEADS // ranks * HEAD_BYTES
        return _Source(prefiller, all_pairs, same_host, self._decoder.maps, 3 * token_bytes // 2)

    def _read_progress(self, source, load):
        lease = load.job.ticket.lease
        for reader in source.readers:
            peer = reader.pairs.peer
            if peer not in load.progress:
                yield from self._wait_for(reader.peer)
                load.progress[peer] = Progress(lease)
                hear = partial(self._hear, load, peer)
                reader.peer.after(LATENCY, reader.peer.follow, lease, self, hear)
        load.has_news = False
        return source.note_progress(load.job, dict(load.progress))

    def _copy(self, source, load):
        """Copy a slice, and return whether more is left.

        A mapping can be read whatever has become of its owner. A connection cannot.
        """
        job = load.job
        if load.action.on_model_thread:
            source.submit(job)
            more_is_left = False
        elif source.mapped:
            more_is_left = source.read(job)
        else:
            if any(reader.pairs.next_reads(job, room=1).ranges for reader in source.readers):
                yield self._world.copy_seconds(source.prefiller)
                for reader in source.readers:
                    yield from self._wait_for(reader.peer)
                if not all(reader.alive() for reader in source.readers):
                    raise HungUp
            more_is_left = source.read(job)
        cells_by_reader = {reader: reader.take_cells() for reader in source.readers}
        if source.mapped:
            yield self._world.copy_seconds(source.prefiller)
        for reader, cells in cells_by_reader.items():
            for layer, position, block in cells:
                load.copied[reader.pairs.peer, layer, position] = reader.peer.memory[layer][block]
        return more_is_left

    def _wait_for(self, peer):
        """Wait as a connection would, until a prefiller's rank responds."""
        if peer.paused:
            yield min(peer.resumes_at - self.clock.now, self._world.timeout)
            if peer.paused:
                raise TimeoutError
        if not peer.alive:
            raise HungUp


def _layers_of(load):
    """Return the tokens that a load has left in each layer, once for each rank that it reads."""
    layers = []
    positions = range(load.job.start, load.job.stop)
    for reader in load.action.source.readers:
        for layer in LAYERS:
            cells = [(reader.pairs.peer, layer, position) for position in positions]
            layers.append([load.copied.get(cell, GARBAGE) for cell in cells])
    return layers
