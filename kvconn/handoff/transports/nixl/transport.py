"""When a rank may use the nixl transport, and the two ends that it then has."""

import threading
from contextlib import ExitStack

from kvconn.cache.groups import SlicesByPair
from kvconn.copy.driver import CudaError
from kvconn.errors import TransferError
from kvconn.handoff.transports.base import Handshake, NetworkTransport, Reader, Unusable
from kvconn.handoff.transports.nixl import sender
from kvconn.handoff.transports.nixl.agent import NixlError
from kvconn.handoff.transports.nixl.devices import DRIVER_FIX, rdma_support
from kvconn.handoff.transports.nixl.messages import NAME
from kvconn.handoff.transports.nixl.network import choose_network, environment_allows_tcp
from kvconn.handoff.transports.nixl.reader import NixlReader
from kvconn.handoff.transports.nixl.reads import Reads
from kvconn.handoff.transports.nixl.staging import Staging
from kvconn.net.serving import ServedConnection, Serving
from kvconn.rank import Endpoint, Rank


class NixlTransport(NetworkTransport):
    """The nixl transport of one rank.

    Serving and reading each have an agent and staging of their own. If they shared slots, two ranks
    that read from each other could both wait for one. A rank that serves makes the end for reading
    only if it comes to read.
    """

    name = NAME
    needs_trial = True  # The RDMA devices may be slower than the network that tcp uses.

    def __init__(self, rank: Rank) -> None:
        super().__init__(rank)
        obstacle = rdma_support().obstacle
        if rank.options.backend == "auto":
            _check_auto(rank, obstacle)
        self._network = choose_network(rank, has_rdma=obstacle is None)
        self._lock = threading.Lock()
        self._reads: Reads | None = None
        self._stack = ExitStack()

    def prepare(self, serve: bool) -> None:
        try:
            if serve:
                self._served = Staging(self._rank, self._network, serves=True)
                self._stack.callback(self._served.close)
            else:
                self.reads()
        except NixlError as error:
            fix = f". {DRIVER_FIX}" if self._network.uses_rdma else ""
            raise Unusable(f"{error}{fix}") from None
        except (CudaError, OSError, TransferError) as error:
            raise Unusable(str(error)) from None

    def reads(self) -> Reads:
        """Return the end for reading, which the first call makes."""
        with self._lock:
            if self._reads is None:
                staging = Staging(self._rank, self._network, serves=False)
                self._reads = Reads(staging, self._rank.options.timeout)
                self._stack.callback(self._reads.close)
            return self._reads

    def objection(self, ours: Endpoint, peer: Endpoint) -> str | None:
        return self._reads.shortage() if self._reads else None

    def connect(self, peer: Endpoint, pairs: SlicesByPair) -> Reader:
        return NixlReader(self._rank, self.reads(), peer.addresses[NAME], pairs)

    def is_slow(self, reader: Reader) -> bool:
        return isinstance(reader, NixlReader) and reader.over_tcp

    def serve(self, connection: ServedConnection, handshake: Handshake) -> Serving:
        return sender.serve(self._rank, self._served, connection, handshake)

    def close(self) -> None:
        self._stack.close()


def _check_auto(rank: Rank, obstacle: str | None) -> None:
    """Keep `auto` from loading NIXL in vain, and from opening more than the options allow."""
    if obstacle:
        raise Unusable(obstacle)
    if not rank.options.host:
        raise Unusable("host is not set")
    if rank.options.ports:
        raise Unusable("ports is set, and RDMA cannot keep to them")
    if environment_allows_tcp():
        raise Unusable("UCX_TLS allows tcp, so UCX would listen on every interface; unset it")
