"""Moving pages of host memory to and from a store, for an engine that names its pages itself.

SGLang copies KV from the GPU to host memory on its own, and hashes its own prompts. This path thus
needs no plans, no GPU and no prefix hashes. It shares the store client and the entry format with
the path that vLLM uses.

    page_store.py   PageStore, which finds, loads and saves pages across the tiers
    tier.py         the same in one tier, with deadlines
    entries.py      the copies between pages and entries, on the store's threads
    keys.py         the keys of a page's entries
    memory.py       a page as it lies in the engine's memory
"""

from kvconn.store.host_pages.keys import KeySpace, model_root
from kvconn.store.host_pages.memory import Page, page_at
from kvconn.store.host_pages.page_store import PageStore

__all__ = ["KeySpace", "Page", "PageStore", "model_root", "page_at"]
