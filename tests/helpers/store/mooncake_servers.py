"""A real Mooncake master on loopback."""

import socket
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path


class MooncakeMaster:
    """It forgets all entries when it stops. Its log is in `folder`."""

    def __init__(self, folder, *extra_args):
        with (
            socket.create_server(("127.0.0.1", 0)) as rpc,
            socket.create_server(("127.0.0.1", 0)) as metrics,
        ):
            self.port, self.metrics_port = rpc.getsockname()[1], metrics.getsockname()[1]
        self.url = f"mooncake://127.0.0.1:{self.port}?metrics_port={self.metrics_port}"
        self.process = None
        self._log = Path(folder) / f"mooncake-master-{self.port}.log"
        self._command = [
            Path(sys.executable).with_name("mooncake_master"),  # it execs, so the pid stays
            "--rpc_address=127.0.0.1",
            f"--rpc_port={self.port}",
            "--rpc_thread_num=2",
            "--metrics_host=127.0.0.1",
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
        deadline = time.monotonic() + 30
        while self.process.poll() is None and time.monotonic() < deadline:
            with suppress(OSError):
                for port in self.port, self.metrics_port:
                    socket.create_connection(("127.0.0.1", port), 1).close()
                return
            time.sleep(0.02)
        self.stop()
        raise RuntimeError(f"mooncake_master did not start:\n{self._log.read_text()}")

    def stop(self):
        """As in a crash. It ends a frozen master too."""
        self.process.kill()
        self.process.wait()
