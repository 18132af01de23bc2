"""Real Redis or Valkey servers on loopback. `scripts/servers` installs one.

A test that uses this module is skipped if redis-py or the server is not installed.
"""

import os
import shutil
import socket
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path
from urllib.parse import quote, urlencode

from tests.helpers.store.needs import need_redis_library, skip_for_lack_of

# ruff: noqa: E402
need_redis_library()

import redis
from redis.backoff import NoBackoff
from redis.crc import REDIS_CLUSTER_HASH_SLOTS
from redis.retry import Retry

from tests.helpers.peers import until

HOST = "127.0.0.1"
PRIMARIES = 3
WAIT_SECONDS = 30


class RedisServer:
    """One server, and `admin`, a client of it with all rights.

    `tls` is a folder that `make_certificates` has filled. `tls_files` then has the URL's settings.
    """

    def __init__(self, folder, password=None, *extra_args, tls=None, port=None):
        self.folder = Path(folder)
        self.port = port or free_ports(1)[0]
        self.process = None
        self.tls_files = {}
        self._command = [_server_program(), "--bind", HOST, "--save", "", "--dir", folder]
        address = f"{HOST}:{self.port}"
        if password:
            self._command += ["--requirepass", password]
            address = f":{quote(password, safe='')}@{address}"
        if tls:
            self._use_tls(tls)
            self.url = f"rediss://{address}?{urlencode(self.tls_files, quote_via=quote)}"
        else:
            self._command += ["--port", self.port]
            self.url = f"redis://{address}"
        self._command += extra_args
        self.admin = redis.Redis(
            HOST,
            self.port,
            password=password,
            protocol=2,
            socket_timeout=10,
            retry=Retry(NoBackoff(), 0),
            ssl=bool(tls),
            **self.tls_files,
        )

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *_):
        self.stop()

    def start(self):
        self.folder.mkdir(parents=True, exist_ok=True)
        log = self.folder / f"redis-{self.port}.log"
        command = [str(word) for word in self._command]
        with log.open("ab") as output:
            self.process = subprocess.Popen(command, stdout=output, stderr=output)
        try:
            until(lambda: self.process.poll() is not None or self._answers(), WAIT_SECONDS)
            assert self.process.poll() is None, log.read_text()
        except BaseException:
            self.stop()
            raise

    def stop(self):
        """Kill the server, as a crash would. This works on a frozen one too."""
        self.process.kill()
        self.process.wait()
        self.admin.connection_pool.disconnect()

    def call(self, name, *args):
        """Return the server's raw reply. redis-py does not convert it if the name is in bytes."""
        return self.admin.execute_command(name.encode(), *args)

    def _use_tls(self, folder):
        certificate = str(folder / "certificate.pem")
        key = str(folder / "key.pem")
        self.tls_files = {
            "ssl_ca_certs": certificate,
            "ssl_certfile": certificate,
            "ssl_keyfile": key,
        }
        self._command += ["--port", 0, "--tls-port", self.port, "--tls-key-file", key]
        self._command += ["--tls-cert-file", certificate, "--tls-ca-cert-file", certificate]

    def _answers(self):
        try:
            return self.admin.ping()
        except redis.ConnectionError:
            return False


class RedisCluster:
    """Three primaries, each with a third of the slots. `url` names the first."""

    def __init__(self, folder, password=None, *extra_args):
        self.nodes = []
        self._folder = Path(folder)
        self._password = password
        self._extra_args = extra_args
        self._stack = ExitStack()

    def __enter__(self):
        try:
            for number in range(PRIMARIES):
                first_slot = REDIS_CLUSTER_HASH_SLOTS * number // PRIMARIES
                last_slot = REDIS_CLUSTER_HASH_SLOTS * (number + 1) // PRIMARIES - 1
                node = self._start_node()
                node.call("CLUSTER", "SET-CONFIG-EPOCH", number + 1)
                node.call("CLUSTER", "ADDSLOTSRANGE", first_slot, last_slot)
                self._introduce(node)
            wait_for_cluster_state(self.nodes, "ok")
        except BaseException:
            self._stack.close()
            raise
        self.url = self.nodes[0].url
        return self

    def __exit__(self, *_):
        self._stack.close()

    def add_replica(self, primary):
        """Start a replica of `primary`, and return it once every node knows of it."""
        primary_id = primary.call("CLUSTER", "MYID")
        replica = self._start_node()
        self._introduce(replica)
        until(lambda: primary_id in replica.call("CLUSTER", "NODES"), WAIT_SECONDS)
        replica.call("CLUSTER", "REPLICATE", primary_id)
        until(lambda: replica.admin.info()["master_link_status"] == "up", WAIT_SECONDS)

        def known_to_all():
            return all(node.call("CLUSTER", "REPLICAS", primary_id) for node in self.nodes)

        until(known_to_all, WAIT_SECONDS)
        return replica

    def _start_node(self):
        port, bus_port = free_ports(2)
        args = ["--cluster-enabled", "yes", "--cluster-port", bus_port]
        args += ["--repl-diskless-sync-delay", 0]
        if self._password:
            args += ["--masterauth", self._password]
        args += self._extra_args
        node = RedisServer(self._folder / str(port), self._password, *args, port=port)
        node.bus_port = bus_port
        return self._stack.enter_context(node)

    def _introduce(self, node):
        for other in self.nodes:
            other.call("CLUSTER", "MEET", HOST, node.port, node.bus_port)
        self.nodes.append(node)


def wait_for_cluster_state(nodes, state):
    """Wait until all `nodes` say that the cluster's state is "ok", or "fail"."""
    line = f"cluster_state:{state}".encode()
    until(lambda: all(line in node.call("CLUSTER", "INFO") for node in nodes), WAIT_SECONDS)


def make_certificates(folder):
    """Make one self-signed certificate, which serves the authority, the server and the client."""
    if not shutil.which("openssl"):
        skip_for_lack_of("the openssl command")
    command = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 2"
    command += f" -subj /CN=kvconn -addext subjectAltName=IP:{HOST}"
    command += " -keyout key.pem -out certificate.pem"
    subprocess.run(command.split(), cwd=folder, check=True, capture_output=True)


def free_ports(count):
    with ExitStack() as stack:
        servers = [stack.enter_context(socket.create_server((HOST, 0))) for _ in range(count)]
        return [server.getsockname()[1] for server in servers]


def _server_program():
    path = os.pathsep.join([*os.get_exec_path(), os.path.dirname(sys.executable)])
    program = shutil.which("valkey-server", path=path) or shutil.which("redis-server", path=path)
    if not program:
        skip_for_lack_of("redis-server or valkey-server; run scripts/servers")
    return program
