"""A real Mooncake master on loopback."""

import functools
import importlib.util
import socket
import subprocess
import sys
import time
from pathlib import Path

from tests.helpers.store.needs import skip_for_lack_of

HOST = "127.0.0.1"
START_SECONDS = 30
# This script replaces itself with the real master, so the process keeps its id.
MASTER_PROGRAM = Path(sys.executable).with_name("mooncake_master")


def skip_without_mooncake():
    if missing := _missing_part():
        skip_for_lack_of(missing)


@functools.cache
def _missing_part():
    if not importlib.util.find_spec("mooncake") or not MASTER_PROGRAM.exists():
        return "kvconn's extra [mooncake]"
    # Another process tries the import, because Mooncake reads some variables only at its first.
    attempt = subprocess.run([sys.executable, "-c", "import mooncake.store"], capture_output=True)
    if attempt.returncode:
        return "the system libraries of Mooncake; run scripts/servers"
    return None


class MooncakeMaster:
    """A master whose log is in `folder`. It forgets all entries when it stops."""

    def __init__(self, folder, *extra_args):
        skip_without_mooncake()
        with socket.create_server((HOST, 0)) as rpc, socket.create_server((HOST, 0)) as metrics:
            self.port = rpc.getsockname()[1]
            self.metrics_port = metrics.getsockname()[1]
        self.url = f"mooncake://{HOST}:{self.port}?metrics_port={self.metrics_port}"
        self.process = None
        self._log = Path(folder) / f"mooncake-master-{self.port}.log"
        self._command = [
            MASTER_PROGRAM,
            f"--rpc_address={HOST}",
            f"--rpc_port={self.port}",
            "--rpc_thread_num=2",
            f"--metrics_host={HOST}",
            f"--metrics_port={self.metrics_port}",
            *extra_args,
        ]

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *_):
        self.stop()

    def start(self):
        with self._log.open("ab") as log:
            self.process = subprocess.Popen(self._command, stdout=log, stderr=log)
        deadline = time.monotonic() + START_SECONDS
        while self.process.poll() is None and time.monotonic() < deadline:
            if self._listens():
                return
            time.sleep(0.02)
        self.stop()
        raise RuntimeError(f"mooncake_master did not start:\n{self._log.read_text()}")

    def stop(self):
        """Kill the master, as a crash would. This works on a frozen one too."""
        self.process.kill()
        self.process.wait()

    def _listens(self):
        try:
            for port in (self.port, self.metrics_port):
                socket.create_connection((HOST, port), timeout=1).close()
        except OSError:
            return False
        return True
