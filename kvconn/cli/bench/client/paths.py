"""The paths that a client's request can take, and the engines at their ends."""

from typing import NamedTuple

from kvconn.cli.bench.client.settings import Link

NIXL_CONNECTOR = "NixlConnector"
PREFILLER = "prefiller"


class Engine(NamedTuple):
    connector: str | None = None
    role: str = ""
    backend: str = "auto"
    is_other: bool = False  # It runs the installation that --other-kvconn names.


ENGINES = {
    "plain": Engine(),
    PREFILLER: Engine("kvconn", "kv_producer"),
    "shm-decoder": Engine("kvconn", "kv_consumer", "shm"),
    "tcp-decoder": Engine("kvconn", "kv_consumer", "tcp"),
    "nixl-prefiller": Engine(NIXL_CONNECTOR, "kv_producer"),
    "nixl-decoder": Engine(NIXL_CONNECTOR, "kv_consumer"),
    "other-prefiller": Engine("kvconn", "kv_producer", is_other=True),
    "other-decoder": Engine("kvconn", "kv_consumer", "shm", is_other=True),
}


class Path(NamedTuple):
    engines: tuple[str, ...]  # The last one answers. "{}" stands for the link's transport.
    router: tuple[str, ...] = ()  # A Python module and its arguments.


PROXY = ("kvconn", "proxy")
VLLM_ROUTER = ("vllm_router.launch_router", "--vllm-pd-disaggregation", "--log-level=warning")
_OUR_PAIR = (PREFILLER, "{}-decoder")
_OTHER_PAIR = ("other-prefiller", "other-decoder")

PLAIN = "plain engine"
PREFILLER_ALONE = "prefiller alone"
AT_ONCE = "at once"
IN_TURN = "in turn"
AUTO = "hand-off auto"
NIXL = NIXL_CONNECTOR
OTHER = "other kvconn"
ROUTER = "vllm-router"
OTHER_ROUTER = "vllm-router, other"

PATHS = {
    PLAIN: Path(("plain",)),
    PREFILLER_ALONE: Path((PREFILLER,)),
    AT_ONCE: Path(_OUR_PAIR, (*PROXY, "--legs=at-once")),
    IN_TURN: Path(_OUR_PAIR, (*PROXY, "--legs=in-turn")),
    AUTO: Path(_OUR_PAIR, (*PROXY, "--hand-off=auto")),
    NIXL: Path(("nixl-prefiller", "nixl-decoder"), (*PROXY, "--legs=in-turn")),
    OTHER: Path(_OTHER_PAIR, PROXY),
    ROUTER: Path(_OUR_PAIR, VLLM_ROUTER),
    OTHER_ROUTER: Path(_OTHER_PAIR, VLLM_ROUTER),
}
LEGS_AT_ONCE = (AT_ONCE, AUTO)


def engines(name: str, link: Link) -> list[str]:
    return [engine.format(link.transport) for engine in PATHS[name].engines]


def hands_off(name: str) -> bool:
    """Tell whether every request on this path must load its KV from a prefiller."""
    return len(PATHS[name].engines) > 1 and name != AUTO
