"""Moving pages of host memory to and from a store, for an engine that names its pages itself."""

from kvconn.backends.pages.keys import Shelf, model_root
from kvconn.backends.pages.memory import Page, page_at
from kvconn.backends.pages.mover import Mover

__all__ = ["Mover", "Page", "Shelf", "model_root", "page_at"]
