"""Real Redis or Valkey servers on the loopback address. `scripts/servers` installs one."""

import os
import shutil
import socket
import subprocess
import sys
import time
from contextlib import ExitStack, suppress
from pathlib import Path
from urllib.parse import quote, urlencode

import redis
from redis.backoff import NoBackoff
from redis.retry import Retry

HOST = "127.0.0.1"


class RedisServer:
    """`admin` is a client with all rights. `tls` is a folder from `make_certificates`."""

    def __init__(self, folder, password=None, *extra_args, tls=None, port=None):
        self.folder, self.password, self.port = Path(folder), password, port or free_ports(1)[0]
        self.process = None
        self._args = ["--bind", HOST, "--save", "", "--dir", folder]
        self._args += ["--requirepass", password] if password else []
        user = f":{quote(password, safe='')}@" if password else ""
        self.url = f"redis{'s' * bool(tls)}://{user}{HOST}:{self.port}"
        self.files = {}
        if tls:
            certificate, key = str(tls / "certificate.pem"), str(tls / "key.pem")
            self.files = dict(ssl_ca_certs=certificate, ssl_certfile=certificate, ssl_keyfile=key)
            self.url += "?" + urlencode(self.files, quote_via=quote)
            self._args += ["--port", 0, "--tls-port", self.port, "--tls-key-file", key]
            self._args += ["--tls-cert-file", certificate, "--tls-ca-cert-file", certificate]
        else:
            self._args += ["--port", self.port]
        self._args += extra_args
        self.admin = redis.Redis(
            HOST,
            self.port,
            password=password,
            protocol=2,
            socket_timeout=10,
            retry=Retry(NoBackoff(), 0),
            ssl=bool(tls),
            **self.files,
        )

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *_):
        self.stop()

    def start(self):
        self.folder.mkdir(parents=True, exist_ok=True)
        log = self.folder / f"redis-{self.port}.log"
        with log.open("ab") as output:
            command = [server_program(), *map(str, self._args)]
            self.process = subprocess.Popen(command, stdout=output, stderr=output)
        try:
            wait_until(lambda: self.process.poll() is not None or self._answers())
            assert self.process.poll() is None, log.read_text()
        except BaseException:
            self.stop()
            raise

    def stop(self):
        """Like a crash. It ends a frozen server too."""
        self.process.kill()
        self.process.wait()
        self.admin.connection_pool.disconnect()

    def call(self, *command):
        """The reply as the server gave it, which redis-py leaves alone for a command in bytes."""
        return self.admin.execute_command(command[0].encode(), *command[1:])

    def _answers(self):
        with suppress(redis.ConnectionError):
            return self.admin.ping()


class RedisCluster:
    """Three primaries, each with a third of the slots. `url` names the first."""

    def __init__(self, folder, password=None, *extra_args):
        self._folder, self._password, self._args = Path(folder), password, extra_args
        self._stack = ExitStack()
        self.nodes = []

    def __enter__(self):
        try:
            for i in range(3):
                slots = 16384 * i // 3, 16384 * (i + 1) // 3 - 1
                node = self._start_node()
                node.call("CLUSTER", "SET-CONFIG-EPOCH", i + 1)
                node.call("CLUSTER", "ADDSLOTSRANGE", *slots)
                self._introduce(node)
            self.wait_until_up(self.nodes)
        except BaseException:
            self._stack.close()
            raise
        self.url = self.nodes[0].url
        return self

    def __exit__(self, *_):
        self._stack.close()

    def add_replica(self, primary):
        replica, name = self._start_node(), primary.call("CLUSTER", "MYID")
        self._introduce(replica)
        wait_until(lambda: name in replica.call("CLUSTER", "NODES"))
        replica.call("CLUSTER", "REPLICATE", name)
        wait_until(lambda: replica.admin.info()["master_link_status"] == "up")
        wait_until(lambda: all(n.call("CLUSTER", "REPLICAS", name) for n in self.nodes))
        return replica

    @staticmethod
    def wait_until_up(nodes):
        wait_until(lambda: all(b"cluster_state:ok" in n.call("CLUSTER", "INFO") for n in nodes))

    def _start_node(self):
        port, bus = free_ports(2)
        args = ["--cluster-enabled", "yes", "--cluster-port", bus, "--repl-diskless-sync-delay", 0]
        args += ["--masterauth", self._password] if self._password else []
        node = RedisServer(self._folder / str(port), self._password, *args, *self._args, port=port)
        node.bus = bus
        return self._stack.enter_context(node)

    def _introduce(self, node):
        for other in self.nodes:
            other.call("CLUSTER", "MEET", HOST, node.port, node.bus)
        self.nodes.append(node)


def server_program():
    path = os.pathsep.join([*os.get_exec_path(), os.path.dirname(sys.executable)])
    program = shutil.which("valkey-server", path=path) or shutil.which("redis-server", path=path)
    assert program, "there is no redis-server or valkey-server; run scripts/servers"
    return program


def make_certificates(folder):
    """One self-signed certificate serves as the authority, the server's and the client's."""
    command = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 2"
    command += f" -subj /CN=kvconn -addext subjectAltName=IP:{HOST}"
    command += " -keyout key.pem -out certificate.pem"
    subprocess.run(command.split(), cwd=folder, check=True, capture_output=True)
    return folder


def free_ports(count):
    with ExitStack() as stack:
        sockets = [stack.enter_context(socket.create_server((HOST, 0))) for _ in range(count)]
        return [s.getsockname()[1] for s in sockets]


def wait_until(condition, seconds=30):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "the server did not get there in time"
        time.sleep(0.01)
