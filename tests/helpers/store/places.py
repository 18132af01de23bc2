"""Each kind of store, empty, as options."""

from contextlib import contextmanager

KINDS = "file", "redis", "mooncake"
PASSWORD = "s3cr@t/p:ss"


@contextmanager
def place(kind, folder):
    """Also gives the server, if there is one."""
    if kind == "file":
        yield {"store": f"file://{folder}/a store with spaces"}, None
    elif kind == "redis":
        from tests.helpers.store.redis_servers import RedisServer

        with RedisServer(folder / "redis", PASSWORD) as server:
            yield {"store": server.url}, server
    else:
        from tests.helpers.store.mooncake_servers import MooncakeMaster

        with MooncakeMaster(folder) as server:
            yield {"store": server.url, "store_size": "256MiB"}, server
