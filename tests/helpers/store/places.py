"""An empty store of each kind, and a way to freeze the processes that serve one."""

import os
import signal
from contextlib import contextmanager

KINDS = ("file", "redis", "mooncake")
PASSWORD = "s3cr@t/p:ss"


@contextmanager
def place(kind, folder):
    """Yield the options of an empty store, and its server or None.

    Besides KINDS there is "s3", whose server is a relay in this process, and cannot be frozen.
    The test is skipped if the store's server or library is not installed.
    """
    if kind == "file":
        yield {"store": f"file://{folder}/a store with spaces"}, None
    elif kind == "s3":
        from tests.helpers.store.s3_servers import S3Relay

        with S3Relay() as server:
            # On a loaded machine, the server may hold a write for longer than the default timeout.
            yield {"store": server.url, "timeout": 60, "lease": 120}, server
    elif kind == "redis":
        from tests.helpers.store.redis_servers import RedisServer

        with RedisServer(folder / "redis", PASSWORD) as server:
            yield {"store": server.url}, server
    else:
        from tests.helpers.store.mooncake_servers import MooncakeMaster

        with MooncakeMaster(folder) as server:
            yield {"store": server.url, "store_size": "256MiB"}, server


@contextmanager
def frozen(*processes):
    """Stop child processes while the context lasts. Their sockets stay open, but nobody answers."""
    for process in processes:
        process.send_signal(signal.SIGSTOP)
        os.waitpid(process.pid, os.WUNTRACED)  # This returns once every thread has stopped.
    try:
        yield
    finally:
        for process in processes:
            process.send_signal(signal.SIGCONT)
