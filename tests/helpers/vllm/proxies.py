"""A real `kvconn proxy` process in front of real engines."""

import contextlib
import http.client
import json
import os
import subprocess
import sys

from kvconn.cli.vllm_process import Client, free_port
from tests.helpers import released
from tests.helpers.peers import until


class Proxy(Client):
    """A proxy of the "new" or the "released" version. Leaving the `with` kills it."""

    def __init__(self, log, prefillers, decoders, *flags, version="new"):
        self.log = log
        self.port = free_port()
        super().__init__(f"http://127.0.0.1:{self.port}")
        # -P keeps the working directory's kvconn from hiding the released one.
        command = [sys.executable, "-P", "-m", "kvconn", "proxy", f"--port={self.port}", *flags]
        command += [f"--prefill={engine.url}" for engine in prefillers]
        command += [f"--decode={engine.url}" for engine in decoders]
        with log.open("w") as output:
            env = os.environ | released.environment(version)
            self.process = subprocess.Popen(command, stderr=output, env=env)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.wait()
        assert "Traceback" not in self.log.read_text()

    @contextlib.contextmanager
    def send(self, path, body=None):
        """Send a request, and hang up when the block ends."""
        headers = {"Content-Type": "application/json", **self.headers}
        connection = http.client.HTTPConnection("127.0.0.1", self.port, 90)
        with contextlib.closing(connection):
            method, data = ("GET", None) if body is None else ("POST", json.dumps(body))
            connection.request(method, path, data, headers)
            yield connection

    def wait_healthy(self, prefillers, decoders):
        def healthy():
            reply = self.try_call("/health", 90)
            if reply.status is None:
                return None
            return [role["healthy"] for role in json.loads(reply.content).values()]

        until(lambda: healthy() == [prefillers, decoders], 60)

    def total(self, name, label=""):
        """Return the sum of the proxy's series of this name whose lines contain `label`."""
        lines = self.call("/metrics").splitlines()
        series = [line for line in lines if line.startswith(f"kvconn_proxy_{name}")]
        return sum(float(line.split()[-1]) for line in series if label in line)
