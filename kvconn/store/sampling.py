"""Finding how much of a prompt is stored, in a store that charges a request for each key.

A long prompt has a thousand entries, whose names are hashes, so no listing can group them. But a
prompt is saved from its start, and what is stored of it is nearly always a leading run of its keys.
The search here finds the end of that run. Each round asks for a few evenly spaced keys at once,
and the next round looks between the last one that was found and the first one that was not.

The search can overlook a gap in the run. The load then fails at that gap as it does at an evicted
entry, and the save that follows fills the gap. A caller that needs certainty must ask for every
key, as saves and hand-offs do.
"""

import itertools
from collections.abc import Callable, Sequence

from kvconn.cache.spec import ceil_div

# With this many, two rounds find the end of a run among a thousand keys.
SAMPLES_PER_ROUND = 32

Find = Callable[[Sequence[bytes], Sequence[int]], list[bool]]


def find_by_sampling(
    find: Find, keys: Sequence[bytes], access_times: Sequence[int], shards: int
) -> list[bool]:
    """Return which keys are in the leading run of stored ones, with one `find` for each round.

    The keys are in the order of their chunks, with at most `shards` for each chunk. One rank may
    have saved less than the others, so the run's last `shards` keys are always asked for.
    """
    found: set[int] = set()
    stop = len(keys)  # The run is known to end here, or sooner.
    while positions := _positions_to_ask(found, stop, shards):
        answers = find([keys[at] for at in positions], [access_times[at] for at in positions])
        for position, is_stored in zip(positions, answers, strict=True):
            if is_stored:
                found.add(position)
            else:
                stop = min(stop, position)
    return [position < stop for position in range(len(keys))]


def _positions_to_ask(found: set[int], stop: int, shards: int) -> list[int]:
    """Return the keys for the next round, or none once the run is known to reach `stop`."""
    last_chunk = range(max(stop - shards, 0), stop)
    if found.issuperset(last_chunk):
        return []
    # The samples follow the shard of the key at `stop`, since another may have been saved further.
    same_shard = range(stop - shards, -1, -shards)
    gap = list(itertools.takewhile(lambda position: position not in found, same_shard))
    if len(gap) * shards <= SAMPLES_PER_ROUND:
        # Wherever in so small a gap the run ends, these keys include its last chunk.
        wanted = set(range(max(stop - (len(gap) + 2) * shards, 0), stop))
    else:
        wanted = {*gap[:: ceil_div(len(gap), SAMPLES_PER_ROUND)], *last_chunk}
    return sorted(wanted - found)
