"""Both ends of the shm transport.

The decoder maps the prefiller's GPU memory if it can and if the mapping passes its trials. Its copy
kernel then reads that cache in place. Otherwise, and whenever a cache is on a CPU, the bytes pass
through a ring in shared host memory. messages.py shows the exchange.
"""

from contextlib import ExitStack, closing
from functools import partial

from kvconn.cache.groups import SlicesByPair
from kvconn.handoff.transports.base import LocalTransport, Reader
from kvconn.handoff.transports.shm import cuda_ipc
from kvconn.handoff.transports.shm.exporter import Exporter
from kvconn.handoff.transports.shm.host_ring import HostRings, RingReader
from kvconn.handoff.transports.shm.importer import Importer, MappedReader
from kvconn.handoff.transports.shm.messages import NAME, Export, Hello
from kvconn.handoff.transports.shm.trial import Unmappable
from kvconn.net.connection import Connection
from kvconn.net.serving import ATTACHED, ServedConnection, Serving
from kvconn.rank import Endpoint, Rank


class ShmTransport(LocalTransport):
    """The shm transport of one rank. It holds both ends of mappings, if the rank may use them."""

    name = NAME

    def __init__(self, rank: Rank) -> None:
        super().__init__(rank)
        self._rings = HostRings(rank)
        self._importer: Importer | None = None
        self._exporter: Exporter | None = None
        with ExitStack() as stack:
            if cuda_ipc.is_on_gpu(rank.cache) and rank.options.map_gpu:
                self._importer = stack.enter_context(closing(Importer(rank)))
                self._exporter = stack.enter_context(closing(Exporter(rank)))
            self._stack = stack.pop_all()

    def connect(self, peer: Endpoint, pairs: SlicesByPair) -> Reader:
        try:
            return self._open_mapping(peer, pairs)
        except Unmappable as error:
            why_unmapped = str(error)
        return self._open_ring(peer, self._rank, pairs, why_unmapped)

    def is_slow(self, reader: Reader) -> bool:
        return self._importer is not None and isinstance(reader, RingReader)

    def serve(self, connection: ServedConnection) -> Serving:
        hello = connection.receive(Hello)
        if hello.map_gpu and self._exporter:
            yield from self._exporter.serve(connection, hello)
        else:
            connection.send(Export((), refusal="the prefiller has map_gpu off"))
        yield ATTACHED  # Only a decoder that did not map the cache sends anything more.
        yield from self._rings.serve(connection)

    def close(self) -> None:
        self._stack.close()

    def _open_mapping(self, peer: Endpoint, pairs: SlicesByPair) -> MappedReader:
        if not (cuda_ipc.is_on_gpu(peer.cache) and cuda_ipc.is_on_gpu(self._rank.cache)):
            raise Unmappable("a cache is on a CPU")
        if self._importer is None:
            raise Unmappable("the decoder has map_gpu off")
        if self._importer.obstacle:
            raise Unmappable(self._importer.obstacle)
        return self._importer.connect(peer, pairs, self._dial(peer), partial(self._open_ring, peer))

    def _open_ring(
        self, peer: Endpoint, rank: Rank, pairs: SlicesByPair, why_unmapped: str = ""
    ) -> RingReader:
        """Open a ring into the cache of `rank`, which in a trial is only scratch memory."""
        with ExitStack() as stack:
            connection = stack.enter_context(closing(self._dial(peer)))
            connection.send(Hello(map_gpu=False))
            connection.receive(Export)
            rings = self._rings.request(connection, pairs, stack, rank.cache)
            return RingReader(rank.copier, connection, rings, stack.pop_all(), why_unmapped)

    def _dial(self, peer: Endpoint) -> Connection:
        return self._rank.dial(peer.addresses[NAME])
