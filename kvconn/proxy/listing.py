"""The JSON in which the proxy lists its fleet, and which `kvconn fleet` reads.

That command works without the extra [proxy], so this module imports none of it.
"""

from typing import TypedDict

PATH = "/kvconn/engines"


class ListedEngine(TypedDict):
    """One engine in one role."""

    role: str
    url: str
    state: str
    reason: str | None  # Why it is not healthy.
    calls: int  # The calls that the proxy has open to it.
    joined_by: list[str]  # This is empty if it has left.


class ListedName(TypedDict):
    """One value of --prefill-dns or --decode-dns."""

    role: str
    url: str
    addresses: int
    problem: str | None


class Listing(TypedDict):
    """The whole answer."""

    stopping: bool  # Whether the proxy itself is stopping.
    engines: list[ListedEngine]
    dns: list[ListedName]
