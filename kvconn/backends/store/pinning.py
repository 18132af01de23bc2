"""Whether a rank pins its store, and the one line of the log that says so."""

import logging

from kvconn.backends.base import Rank
from kvconn.backends.store.dock import slot_bytes
from kvconn.copy.driver import CudaError
from kvconn.stores.base import Store
from kvconn.stores.file import FileStore
from kvconn.stores.pool import Pool

log = logging.getLogger(__name__)


def pin_store(rank: Rank, store: Store) -> Pool | None:
    wanted, where = rank.options.store_pin, rank.options.store
    level, why = logging.INFO, "store_pin is false"
    if not (isinstance(store, FileStore) and store.in_memory):
        why = "only a folder on tmpfs can be pinned"
    elif wanted is None and rank.cache.device != "cuda":
        why = "the cache is not on a GPU"
    elif wanted is not False:
        try:
            pool = store.pool(slot_bytes(rank.cache), rank.copier.reach)
        except (CudaError, OSError, ValueError) as error:
            level, why = logging.WARNING, f"it cannot be pinned: {error}"
        else:
            log.info("kvconn: %s is pinned, so the CPU copies none of its KV", where)
            return pool
    if wanted:
        raise ValueError(f"kvconn option store_pin=true: {why}")
    log.log(level, "kvconn: the CPU copies KV to and from %s, as %s", where, why)
    return None
