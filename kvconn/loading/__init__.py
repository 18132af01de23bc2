"""A rank's loads and saves, from the step that asks for them to their one report."""

from kvconn.loading.jobs import Load, Result
from kvconn.loading.loader import Loader
from kvconn.loading.source import Source

__all__ = ["Load", "Loader", "Result", "Source"]
