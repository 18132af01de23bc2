"""Moving a rank's cache to and from a store, in entries of one part and one chunk each."""

from kvconn.backends.store.pinning import pin_store
from kvconn.backends.store.reader import ReadFailed, StoreReader
from kvconn.backends.store.writer import Save, StoreWriter

__all__ = ["ReadFailed", "Save", "StoreReader", "StoreWriter", "pin_store"]
