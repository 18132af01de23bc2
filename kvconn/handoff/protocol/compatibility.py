"""Whether a decoder can use a prefiller's KV at all.

The models must be equal, the prefiller's caches must cover the decoder's, and the two must share a
transport. The decoder's scheduler settles this before it allocates blocks, so that a mismatch is
a miss and not a failed load.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from kvconn.bounded import BoundedDict
from kvconn.cache.groups import GroupPair, group_pairs
from kvconn.cache.identity import LOG_LINE, difference, media_digest, model_digest
from kvconn.cache.spec import CacheSpec
from kvconn.config.options import TRANSPORTS
from kvconn.errors import Cause, Failure
from kvconn.handoff.protocol.messages import NOT_DESCRIBED, EngineDescription, lacking, no_transport
from kvconn.handoff.protocol.tickets import Ticket
from kvconn.rank import Endpoint

MAX_ENGINES = 1024  # Beyond this, the prefiller that was learned first is forgotten.

_MALFORMED = Failure(
    "the ticket is malformed: its blocks do not fit its prompt or its engine", Cause.BAD_TICKET
)
_SHORT_WINDOW = Failure(
    "the prefiller kept too little of a window; give both the same block size", Cause.OTHER_CACHE
)


class _Comparison(NamedTuple):
    """The outcome of comparing one prefiller with this decoder."""

    mismatch: Failure | None
    tables: int = 0  # The number of block tables in each of the prefiller's tickets.
    windows: Sequence[GroupPair] = ()  # The pairs in which the prefiller drops early blocks.
    media_mismatch: Failure | None = None  # It applies only to prompts with media.
    streams: bool = False  # Whether a load should start while the prefill runs.


class Compatibility:
    """A decoder's comparison with each prefiller, which is made once. It belongs to a `Claims`."""

    def __init__(self, model: Mapping[str, str], ranks: Sequence[Endpoint], map_gpu: bool) -> None:
        self._reads_in_place = map_gpu and can_map(ranks)
        self._digest = model_digest(model)
        self._model = dict(model)
        self._ranks = ranks
        self._comparisons = BoundedDict[bytes, _Comparison](MAX_ENGINES)  # By engine id.

    def knows(self, ticket: Ticket) -> bool:
        """Return whether the ticket's prefiller has described itself."""
        return ticket.engine in self._comparisons

    def learn(self, ticket: Ticket, engine: EngineDescription) -> None:
        """Take the description of the ticket's prefiller."""
        if not self.knows(ticket):
            self._comparisons[ticket.engine] = self._compare(ticket, engine)

    def mismatch(self, ticket: Ticket, tokens: int) -> Failure | None:
        """Return why the ticket cannot serve a prompt of `tokens` tokens here, or None."""
        comparison = self._comparisons.get(ticket.engine)
        if comparison is None:
            return NOT_DESCRIBED
        if comparison.mismatch:
            return comparison.mismatch
        if not ticket.well_formed(tokens, comparison.tables):
            return _MALFORMED
        if ticket.unfinished:  # The ranks check its windows, once it has tables.
            return None
        for pair in comparison.windows:
            first_kept = ticket.tables[pair.source.table].first * pair.source.group.block_size
            first_needed = pair.dest.group.first(ticket.tokens)
            if first_needed < first_kept:
                return _SHORT_WINDOW
        return None

    def media_mismatch(self, ticket: Ticket) -> Failure | None:
        """Return why a ticket that fits otherwise cannot serve a prompt with media, or None."""
        comparison = self._comparisons.get(ticket.engine)
        return comparison.media_mismatch if comparison else NOT_DESCRIBED

    def streams(self, ticket: Ticket) -> bool:
        """Return whether it is possible and worth while to load before the prefill has ended."""
        comparison = self._comparisons.get(ticket.engine)
        return comparison is not None and comparison.streams

    def _compare(self, ticket: Ticket, engine: EngineDescription) -> _Comparison:
        if ticket.model != self._digest:
            return _Comparison(self._other_model(engine))

        caches = [endpoint.cache for endpoint in engine.ranks]
        try:
            tables = _count_tables(caches)
            windows = self._windowed_pairs(engine)
        except (ValueError, IndexError) as error:
            message = f"the prefiller's cache does not fit this one: {error}"
            return _Comparison(Failure(message, Cause.OTHER_CACHE))

        reasons = lacking(engine.ranks[0], self._ranks[0])
        if all(name in reasons for name in TRANSPORTS):
            return _Comparison(Failure(no_transport(reasons), Cause.NO_TRANSPORT))
        media_mismatch = None
        if self._processes_media_otherwise(engine):
            media_mismatch = self._other_model(engine)
        return _Comparison(None, tables, windows, media_mismatch, self._streams_from(engine))

    def _streams_from(self, engine: EngineDescription) -> bool:
        """Return whether all ranks can stream, and the KV would not be copied in place.

        A copy in place takes so little time that holding blocks for it early gains nothing.
        """
        ranks = [*engine.ranks, *self._ranks]
        if not all(rank.streams for rank in ranks):
            return False
        on_one_host = len({rank.machine for rank in ranks}) == 1
        return not (on_one_host and self._reads_in_place and can_map(engine.ranks))

    def _other_model(self, engine: EngineDescription) -> Failure:
        message = (
            f"the prefiller runs another model: {difference(engine.model, self._model)}. "
            f"Compare the lines '{LOG_LINE}' that both engines log as they start"
        )
        return Failure(message, Cause.OTHER_MODEL)

    def _processes_media_otherwise(self, engine: EngineDescription) -> bool:
        """An engine of the first release does not say how it processes media, and is trusted."""
        theirs = media_digest(engine.model)
        ours = media_digest(self._model)
        return bool(theirs and ours and theirs != ours)

    def _windowed_pairs(self, engine: EngineDescription) -> list[GroupPair]:
        """Pair the prefiller's groups with every rank's here, which raises if they do not fit."""
        windows = {}
        for rank in self._ranks:
            for peer, slices in engine.slices_for(rank.cache).items():
                for pair in group_pairs(engine.ranks[peer].cache, rank.cache, slices):
                    if pair.source.group.window or pair.source.group.chunk:
                        windows[pair.source.table, pair.dest.table] = pair
        return list(windows.values())


def can_map(ranks: Sequence[Endpoint]) -> bool:
    """Return whether these ranks could take part in a copy from GPU to GPU in place."""
    return all(rank.cache.device == "cuda" and "shm" not in rank.absent for rank in ranks)


def _count_tables(caches: Sequence[CacheSpec]) -> int:
    """Return how many block tables a request has. A cache that lists no groups has one."""
    tables = 1
    for cache in caches:
        tables = max(tables, len(cache.groups))
    for cache in caches:
        if any(layer.group not in range(tables) for layer in cache.layers):
            raise ValueError("a layer is in no group")
    return tables
