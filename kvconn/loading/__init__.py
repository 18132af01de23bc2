"""A decoder rank's loads, from the step that asks for them to their one report."""

from kvconn.loading.jobs import Job, Load, Result
from kvconn.loading.loader import Loader
from kvconn.loading.source import Source

__all__ = ["Job", "Load", "Loader", "Result", "Source"]
