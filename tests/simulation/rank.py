"""A decoder's rank. It copies and confirms in the order of kvconn/loading/, which blocks and so
cannot run here itself. A change to that order belongs here too."""

from array import array
from functools import cache

from kvconn.cache.sharding import assign
from kvconn.errors import TransferError
from kvconn.handoff.protocol.messages import CHECK, HELD, LeaseRequest
from tests.simulation.clock import Process, Thread
from tests.simulation.prefiller import endpoints


class HungUp(TransferError):
    pass


@cache
def _sources(theirs, ours, index):
    caches = [endpoint.cache for endpoint in endpoints(theirs)]
    return list(assign(caches, endpoints(ours)[index].cache, index))


class Source:
    def __init__(self, prefiller, peers, local, maps):
        self.prefiller, self.peers = prefiller, peers
        self.board, self.mapped = prefiller.view if local else None, local and maps

    def holds(self, ticket):
        return bool(self.board) and self.board.holds(ticket.lease) and self._readers_alive()

    def alive(self):
        return (not self.board or self.board.alive()) and self._readers_alive()

    def _readers_alive(self):
        return all(self.prefiller.ranks[peer].alive for peer in self.peers)


class Rank(Process):
    def __init__(self, world, decoder, index):
        super().__init__(world.clock)
        self._world, self._decoder, self._index = world, decoder, index
        self._sources = {}

    def load(self, ticket, report):
        """`report` gets what was copied from each of the prefiller's ranks, or None."""
        thread = Thread(self)
        thread.start(self._attempt(thread, ticket, report))

    def _attempt(self, thread, ticket, report):
        try:
            copied = yield from self._load(thread, ticket)
        except (TransferError, TimeoutError):
            copied = None
        self._decoder.after(0, report, copied)

    def _load(self, thread, ticket):
        """Loader._from_peer and _collect, and then Peer._load."""
        source = self._sources.get(ticket.engine)
        if source and source.mapped:
            copied = yield from self._copy(source, ticket)
            if source.holds(ticket):
                self._world.tally["confirmed by the board"] += 1
                return copied
        if source and source.alive():
            try:
                return (yield from self._read(thread, source, ticket))
            except HungUp:
                pass
        if not source:
            yield from self._check(thread, ticket, describe=True)
        source = self._sources[ticket.engine] = yield from self._connect(ticket)
        return (yield from self._read(thread, source, ticket))

    def _read(self, thread, source, ticket):
        """Peer._read."""
        copied = yield from self._copy(source, ticket)
        if source.holds(ticket):
            self._world.tally["confirmed by the board"] += 1
        else:
            if source.mapped and not source.alive():
                raise HungUp
            yield from self._check(thread, ticket)
            self._world.tally["confirmed by a check"] += 1
        return copied

    def _check(self, thread, ticket, describe=False):
        """ControlClient.check."""
        request = LeaseRequest(CHECK, self._world.unique(), ticket.lease, describe)
        for _ in range(4):
            self._world.network.request(ticket.address, request, self, thread.receive)
            resend = self.clock.now + self._world.timeout / 4
            while (left := resend - self.clock.now) > 1e-9:
                yield left
                while thread.replies:
                    if (reply := thread.replies.pop()).nonce == request.nonce:
                        if reply.state != HELD:
                            raise TransferError
                        return
        raise TimeoutError

    def _connect(self, ticket):
        prefiller, decoder = self._world.engines[ticket.engine], self._decoder
        peers = _sources(len(prefiller.ranks), len(decoder.ranks), self._index)
        for peer in peers:
            yield from self._reach(prefiller.ranks[peer])
        local = prefiller.host == decoder.host and prefiller.alive
        return Source(prefiller, peers, local, decoder.maps)

    def _copy(self, source, ticket):
        """A mapping can be read whatever has become of its owner. A link cannot."""
        blocks, copied = array("i", ticket.tables[0].blocks), [[] for _ in source.peers]
        for part in blocks[:1], blocks[1:]:
            yield self._world.copy_seconds(source.prefiller)
            for peer, into in zip(source.peers, copied, strict=True):
                if not source.mapped:
                    yield from self._reach(source.prefiller.ranks[peer])
                into += [source.prefiller.memory[peer][block] for block in part]
        return copied

    def _reach(self, peer):
        if (asleep := peer.resumes - self.clock.now) > 0:
            yield min(asleep, self._world.timeout)
            if peer.resumes > self.clock.now:
                raise TimeoutError
        if not peer.alive:
            raise HungUp
