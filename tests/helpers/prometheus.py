"""A real Prometheus on loopback, and its `promtool`. `scripts/servers` installs them."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path
from urllib.parse import urlencode

from kvconn.cli.vllm_process import ServerProcess, free_port, launch
from tests.helpers.store.needs import skip_for_lack_of


def program(name):
    """Return the path of one of Prometheus's programs, or skip the test."""
    folders = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    return shutil.which(name, path=folders) or skip_for_lack_of(f"{name}; run scripts/servers")


def promtool(*arguments, page=None):
    """Run promtool, with `page` as its input, and return its exit status and its output."""
    command = [program("promtool"), *map(str, arguments)]
    finished = subprocess.run(command, input=page, capture_output=True, text=True)
    return finished.returncode, finished.stdout + finished.stderr


def assert_valid_page(page):
    """Assert that Prometheus can parse a page. Status 3 is for advice, as on vLLM's colons."""
    status, output = promtool("check", "metrics", page=page)
    assert status in (0, 3), output


class Prometheus(ServerProcess):
    """A server with this configuration file, which keeps its data and its log beside that."""

    def __init__(self, config):
        address = f"127.0.0.1:{free_port()}"
        arguments = [
            f"--config.file={config}",
            f"--storage.tsdb.path={config.parent / 'data'}",
            f"--web.listen-address={address}",
        ]
        super().__init__(f"http://{address}", config.parent / "prometheus.log", arguments, {})

    def _launch(self, arguments, env):
        return launch([program("prometheus"), *arguments], self.log, env)

    def is_ready(self):
        assert self.process.poll() is None, self.log.read_text()
        return self.try_call("/-/ready", 30).status == 200

    def api(self, path, **parameters):
        reply = self.try_call(f"/api/v1/{path}?{urlencode(parameters)}", 30)
        assert reply.status == 200, (parameters, reply.content)
        return json.loads(reply.content)["data"]

    def query(self, expression, at=""):
        """Return the labels and the value of each series, now or `at` a time of `time.time`."""
        result = self.api("query", query=expression, time=at)["result"]
        return [(series["metric"], float(series["value"][1])) for series in result]
