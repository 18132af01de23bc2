"""Moving pages of host memory to and from a store, for an engine that names its pages itself."""

from kvconn.store.host_pages.keys import KeySpace, model_root
from kvconn.store.host_pages.memory import Page, page_at
from kvconn.store.host_pages.page_store import PageStore

__all__ = ["KeySpace", "Page", "PageStore", "model_root", "page_at"]
