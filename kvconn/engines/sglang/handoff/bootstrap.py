"""How a decoder finds the ranks of a prefiller.

A router names a prefiller by the address of its bootstrap server. Each of the prefiller's ranks
gives that server a signed record of itself as it starts, and decoders fetch the records. So a
client that names a server of its own cannot make a decoder load from anywhere.
"""

import http.client
import time
from concurrent.futures import Future
from contextlib import closing
from http import HTTPStatus
from typing import NamedTuple

from aiohttp import web
from sglang.srt.disaggregation.common.conn import CommonKVBootstrapServer

from kvconn.bounded import BoundedDict
from kvconn.config.options import Options
from kvconn.engines.sglang.handoff.settings import read_settings
from kvconn.errors import Cause, Failure, TransferError
from kvconn.executor import Executor
from kvconn.handoff.protocol.tickets import PrefillerAddress
from kvconn.net import wire

PATH = "/kvconn/ranks"
MAX_REPLY_BYTES = 1 << 20
MAX_PREFILLERS = 1024
FETCH_THREADS = 16
# No prefiller restarts within RECORD_SECONDS, so a record that is used is never a dead one's while
# its replacement serves.
RECORD_SECONDS = 5.0
REFRESH_SECONDS = 2.0
FAILURE_SECONDS = 1.0


@wire.message("SGLangRank", noun="prefiller's record")
class RankRecord(NamedTuple):
    """One rank of a prefiller. It goes on the wire, so fields may only be appended."""

    address: PrefillerAddress
    dp_rank: int
    dp_size: int
    tp_rank: int
    tp_size: int
    follows_room: bool  # Whether a request's room says which data-parallel rank prefills it.
    first_heads: tuple[int, ...]  # Ranks in which these are equal hold the same KV.


class BootstrapServer(CommonKVBootstrapServer):
    """SGLang's bootstrap server, with a route for the records. Its event loop's thread owns it."""

    def __init__(self, host: str, port: int) -> None:
        self._secret = read_settings().options.secret
        self._records: dict[tuple[int, int], str] = {}
        super().__init__(host, port)

    def _setup_routes(self) -> None:
        super()._setup_routes()
        self.app.router.add_put(PATH, self._put_record)
        self.app.router.add_get(PATH, self._get_records)

    async def _put_record(self, request: web.Request) -> web.Response:
        text = (await request.read()).decode(errors="replace")
        try:
            record = wire.read_signed(self._secret, RankRecord, text)
        except TransferError as error:
            return web.Response(status=HTTPStatus.FORBIDDEN, text=str(error))
        # A rank registers once, so another record for its place is a replay or another server's.
        if self._records.setdefault((record.dp_rank, record.tp_rank), text) != text:
            message = "another prefiller has this --disaggregation-bootstrap-port"
            return web.Response(status=HTTPStatus.CONFLICT, text=message)
        return web.Response()

    async def _get_records(self, request: web.Request) -> web.Response:
        return web.Response(text="\n".join(self._records.values()))


def call(server: str, method: str, path: str, timeout: float, body: str | None = None) -> str:
    """Return the reply of the bootstrap server at `server`, or raise TransferError."""
    try:
        with closing(http.client.HTTPConnection(server, timeout=timeout)) as connection:
            connection.request(method, path, body)
            with connection.getresponse() as response:
                text = response.read(MAX_REPLY_BYTES).decode(errors="replace")
    except (OSError, ValueError, http.client.HTTPException) as error:
        reason = getattr(error, "strerror", None) or type(error).__name__
        message = f"no bootstrap server answers at {server!r}: {reason}"
        raise TransferError(message, cause=Cause.CONNECTION) from None
    if response.status == HTTPStatus.OK:
        return text
    reason = f"HTTP {response.status}; does it have --disaggregation-transfer-backend kvconn?"
    if method == "PUT":  # Only a prefiller's own server is sent one, so its text may be shown.
        reason = f"HTTP {response.status}: {text[:200]}"
    raise TransferError(f"the bootstrap server at {server!r} answers {reason}")


class Prefiller(NamedTuple):
    """What a bootstrap server has said. SGLang reads the two properties."""

    records: tuple[RankRecord, ...]  # By data-parallel and then by tensor-parallel rank.
    failure: Failure | None
    fetched_at: float

    @property
    def dp_size(self) -> int:
        return self.records[0].dp_size if self.records else 1

    @property
    def follow_bootstrap_room(self) -> bool:
        return all(record.follows_room for record in self.records)

    def ranks_of(self, dp_rank: int) -> list[RankRecord]:
        """Return the ranks that prefill a request together, or raise TransferError."""
        if self.failure:
            raise self.failure.as_error()
        ranks = [record for record in self.records if record.dp_rank == dp_rank]
        if not ranks:
            raise TransferError(f"the prefiller has no data-parallel rank {dp_rank}")
        return ranks


class Directory:
    """The prefillers that a decoder's rank knows, by their bootstrap servers.

    The scheduler's thread owns it, and never waits. The `kvconn-find` threads fetch the records.
    """

    def __init__(self, options: Options) -> None:
        self._options = options
        self.executor = Executor("kvconn-find", FETCH_THREADS)
        self.latest = BoundedDict[str, Prefiller](MAX_PREFILLERS)
        self._fetches = BoundedDict[str, Future[Prefiller]](MAX_PREFILLERS)

    def get(self, server: str) -> Prefiller | None:
        """Return a recent answer of the server, or None while one is being fetched."""
        self._collect(server)
        prefiller = self.latest.get(server)
        if prefiller is None:
            self._start_fetch(server)
            return None
        age = time.monotonic() - prefiller.fetched_at
        if age > (FAILURE_SECONDS if prefiller.failure else REFRESH_SECONDS):
            self._start_fetch(server)
        lifetime = FAILURE_SECONDS if prefiller.failure else RECORD_SECONDS
        return prefiller if age <= lifetime else None

    def _collect(self, server: str) -> None:
        fetch = self._fetches.get(server)
        if fetch and fetch.done():
            del self._fetches[server]
            error = fetch.exception()
            if error:
                self.latest[server] = Prefiller((), Failure.of(error), time.monotonic())
            else:
                self.latest[server] = fetch.result()

    def _start_fetch(self, server: str) -> None:
        if server not in self._fetches:
            self._fetches[server] = self.executor.submit(self._fetch, server)

    def _fetch(self, server: str) -> Prefiller:
        try:
            return Prefiller(self._read_records(server), None, time.monotonic())
        except TransferError as error:
            return Prefiller((), Failure.of(error), time.monotonic())

    def _read_records(self, server: str) -> tuple[RankRecord, ...]:
        lines = call(server, "GET", PATH, self._options.timeout).split()
        records = [wire.read_signed(self._options.secret, RankRecord, line) for line in lines]
        by_place = {(record.dp_rank, record.tp_rank): record for record in records}
        sizes = {(record.dp_size, record.tp_size) for record in records}
        if len(sizes) != 1 or len(by_place) != records[0].dp_size * records[0].tp_size:
            raise TransferError(f"the prefiller at {server!r} has not finished starting")
        return tuple(by_place[place] for place in sorted(by_place))
