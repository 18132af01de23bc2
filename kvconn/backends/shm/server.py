"""The prefiller's side: lend the cache to readers that hold the secret, or fill their rings."""

import contextlib
import logging
import secrets
import socket
import threading
import time
from contextlib import ExitStack

import numpy as np

from kvconn.backends.base import Rank
from kvconn.backends.shm import mapping
from kvconn.backends.shm.link import Link
from kvconn.backends.shm.messages import Drained, Export, Filled, Handle, Hello, Read, WantRing
from kvconn.backends.shm.ring import Ring, create_memory
from kvconn.cache.plan import used_blocks
from kvconn.copy.driver import CudaError
from kvconn.errors import TransferError

log = logging.getLogger(__name__)

MAX_READERS = 128


class Server:
    """One thread for each reader, so that a frozen one holds up no other."""

    def __init__(self, rank: Rank, address: str | None = None) -> None:
        self._rank = rank
        self.address = address or f"kvconn-{secrets.token_hex(16)}"
        self._listener = socket.socket(socket.AF_UNIX)
        self._listener.bind("\0" + self.address)
        self._listener.listen(MAX_READERS)
        self._readers: dict[socket.socket, threading.Thread] = {}
        self._closing = False
        self._thread = threading.Thread(target=self._accept, name="kvconn-shm", daemon=True)
        self._thread.start()

    def close(self) -> None:
        """Hang up on every reader, and return once nothing here touches the cache."""
        self._closing = True
        self._listener.shutdown(socket.SHUT_RDWR)
        self._thread.join()
        self._listener.close()
        for connection, thread in self._readers.copy().items():
            with contextlib.suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)
            thread.join()

    def _accept(self) -> None:
        while not self._closing:
            try:
                connection, _ = self._listener.accept()
            except OSError:
                time.sleep(0.01)  # closing, or out of descriptors for now
                continue
            if len(self._readers) >= MAX_READERS:
                log.warning("kvconn: turned a decoder away: %d are connected", MAX_READERS)
                connection.close()
                continue
            self._readers[connection] = threading.Thread(
                target=self._serve, args=(connection,), name="kvconn-shm-reader", daemon=True
            )
            self._readers[connection].start()

    def _serve(self, connection: socket.socket) -> None:
        try:
            with connection, ExitStack() as stack:
                link = Link(connection, self.address, self._rank.secret, self._rank.options.timeout)
                self._export(link, link.receive(Hello))
                if link.wait():
                    self._fill_ring(link, stack)
        except Exception as error:
            expected = isinstance(error, TransferError | OSError | ValueError)
            if not self._closing:
                log.warning("kvconn: dropped a decoder's link: %s", error, exc_info=not expected)
        finally:
            del self._readers[connection]

    def _export(self, link: Link, hello: Hello) -> None:
        if not (hello.map_gpu and self._rank.options.map_gpu):
            link.send(Export((), "the prefiller has map_gpu off"))
            return
        with self._rank.copier.active(), ExitStack() as stack:
            try:
                allocations, fds = mapping.export(self._rank.cache, stack)
            except CudaError as error:
                link.send(Export((), f"the prefiller cannot export its cache: {error}"))
                return
            link.send(Export(tuple(allocations)))
            for fd in fds:
                link.send(Handle(), fd)

    def _fill_ring(self, link: Link, stack: ExitStack) -> None:
        shares = link.receive(WantRing).shares
        if len({share.layer for share in shares}) < len(shares):
            raise TransferError("it asked for a layer twice")
        shape, fd = create_memory(self._rank, shares, stack)
        ring = Ring(self._rank, shares, shape, fd, stack)
        link.send(shape, fd)
        while link.wait():
            packed, start, stop = link.receive(Read)
            blocks = np.frombuffer(packed, "<u4")
            used_blocks(self._rank.cache, blocks, start, stop - start)
            ring.fill(
                blocks, start, stop, lambda: link.receive(Drained), lambda: link.send(Filled())
            )
