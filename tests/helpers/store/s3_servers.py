"""A real S3 server on loopback, and a relay that makes it as far and as busy as Amazon's.

The server is SeaweedFS, which `scripts/servers` installs. It takes 15 s to start, so all of a
process's tests share one, and each has a prefix of its own. tests/conftest.py puts its credentials
in the environment, and turns off every other source of them.
"""

import atexit
import functools
import http.client
import importlib.util
import json
import os
import shutil
import socket
import ssl
import subprocess
import sys
import tempfile
import threading
import time
import uuid
from contextlib import ExitStack, closing, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import NamedTuple

import pytest

from tests.helpers.store.aws import ACCESS_KEY, HOST, SECRET_KEY
from tests.helpers.store.needs import skip_for_lack_of

if not importlib.util.find_spec("botocore"):
    skip_for_lack_of("kvconn's extra [s3]")

import botocore.session
from botocore.auth import S3SigV4Auth
from botocore.awsrequest import AWSRequest
from botocore.config import Config
from botocore.credentials import Credentials
from botocore.exceptions import BotoCoreError, ClientError

BUCKET = "kv-tests"
READER_KEY = "KVCONNREADER"  # It has the same secret, and may neither write nor delete.
START_SECONDS = 120
PARTS = ("master", "volume", "filer", "s3")


@functools.cache
def shared_server():
    folder = tempfile.mkdtemp(prefix="kvconn-s3-")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    server = SeaweedServer(folder)
    atexit.register(server.stop)
    return server


def store_url(port, prefix, bucket=BUCKET, scheme="http"):
    return f"s3://{bucket}/{prefix}?endpoint={scheme}://{HOST}:{port}"


def new_prefix():
    return uuid.uuid4().hex


class SeaweedServer:
    """A running server that has BUCKET, and `admin`, a client of it with all rights."""

    def __init__(self, folder):
        assert os.environ.get("AWS_EC2_METADATA_DISABLED") == "true", "use away_from_aws()"
        folder = Path(folder)
        program = _server_program()
        (folder / "users.json").write_text(json.dumps(_users()))
        self._ports = _free_ports()
        self.port = self._ports["s3.port"]
        flags = {
            **self._ports,
            "ip": HOST,
            "ip.bind": HOST,
            "dir": folder,
            "master.telemetry": "false",
            "master.raftHashicorp": "true",  # With these two, the master elects itself soon.
            "master.electionTimeout": "1s",
            "master.garbageThreshold": 1,  # A volume takes no writes while it is being compacted.
            "volume.max": 100,  # The bucket and the server's own log each take seven at once.
            "volume.minFreeSpace": "100MiB",
            "filer.localSocket": folder / "filer.sock",
            "s3": "true",
            "s3.config": folder / "users.json",
            "s3.localSocket": folder / "s3.sock",
            "s3.port.iceberg": 0,
        }
        command = [program, f"-logdir={folder}", "server"]
        command += [f"-{name}={value}" for name, value in flags.items()]
        self._log = folder / "server.log"
        with self._log.open("wb") as log:
            self.process = subprocess.Popen(command, stdout=log, stderr=log, cwd=folder)
        try:
            self.admin = botocore.session.Session().create_client(
                "s3",
                endpoint_url=f"http://{HOST}:{self.port}",
                aws_access_key_id=ACCESS_KEY,
                aws_secret_access_key=SECRET_KEY,
                config=Config(retries={"total_max_attempts": 1}),
            )
            self._wait_until_writable()
        except BaseException:
            self.stop()
            raise

    def stop(self):
        self.process.kill()
        self.process.wait()
        for part in PARTS:  # No flag moves these sockets.
            port = self._ports[f"{part}.port.grpc"]
            Path(f"/tmp/seaweedfs-{part}-grpc-{port}.sock").unlink(missing_ok=True)

    def names(self, prefix):
        """Return the names of the first thousand objects under `prefix`."""
        listing = self.admin.list_objects_v2(Bucket=BUCKET, Prefix=prefix)
        return {item["Key"] for item in listing.get("Contents", ())}

    def _wait_until_writable(self):
        deadline = time.monotonic() + START_SECONDS
        while self.process.poll() is None and time.monotonic() < deadline:
            with suppress(BotoCoreError, ClientError):
                with suppress(ClientError):  # An earlier try may have made it.
                    self.admin.create_bucket(Bucket=BUCKET)
                # A new master takes one write, and holds the next until it has run for 15 s.
                for name in ("first", "second"):
                    self.admin.put_object(Bucket=BUCKET, Key=name, Body=bytes(100_000))
                return
            time.sleep(0.1)
        raise RuntimeError(f"SeaweedFS did not start:\n{self._log.read_text()[-5000:]}")


def _server_program():
    path = os.pathsep.join([*os.get_exec_path(), os.path.dirname(sys.executable)])
    if program := shutil.which("weed", path=path):
        return program
    lack = "SeaweedFS; install micromamba, and run scripts/servers"
    if shutil.which("micromamba"):  # Only then can scripts/servers install it.
        skip_for_lack_of(lack)
    pytest.skip(f"needs {lack}", allow_module_level=True)


def _users():
    rights = {ACCESS_KEY: ["Admin", "Read", "Write", "List"], READER_KEY: ["Read", "List"]}
    identities = []
    for key, actions in rights.items():
        credentials = [{"accessKey": key, "secretKey": SECRET_KEY}]
        identities.append({"name": key.lower(), "credentials": credentials, "actions": actions})
    return {"identities": identities}


def _free_ports():
    """Return a port for each of the server's flags that takes one."""
    ports = {}
    with ExitStack() as stack:
        for part in PARTS:
            for flag in (f"{part}.port", f"{part}.port.grpc"):
                listener = stack.enter_context(socket.create_server((HOST, 0)))
                ports[flag] = listener.getsockname()[1]
    return ports


class Reply(NamedTuple):
    status: int
    body: bytes = b""
    headers: tuple = ()
    cut_at: int | None = None  # The relay hangs up after this much of the body.


def refusal(status, code, more=""):
    """Return an error as Amazon words it. Amazon's errors, too, quote the request's credentials."""
    details = f"<Code>{code}</Code><Message>{ACCESS_KEY} {SECRET_KEY}</Message>{more}"
    return Reply(status, f"<Error>{details}</Error>".encode())


SLOW_DOWN = refusal(503, "SlowDown")


class Request(NamedTuple):
    method: str
    path: str
    headers: dict
    body: bytes


class S3Relay:
    """Passes requests on to the shared server. `url` names an empty store behind it.

    A test may change these at any time:

        latency     the seconds for which each request is held
        page_size   the most objects in one page of a listing
        intercept   a function that gets each Request, and may return a Reply of its own

    `requests` has the method and the path of each request so far. `tls` is a folder that
    `make_certificates` has filled.
    """

    def __init__(self, latency=0, page_size=None, tls=None):
        self.server = shared_server()
        self.latency = latency
        self.page_size = page_size
        self.intercept = lambda request: None
        self.requests = []
        self._listener = _Listener((HOST, 0), _Handler)
        self._listener.relay = self
        if tls:
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            context.load_cert_chain(tls / "certificate.pem", tls / "key.pem")
            self._listener.socket = context.wrap_socket(self._listener.socket, server_side=True)
        self.port = self._listener.server_address[1]
        self.prefix = new_prefix()
        self.url = store_url(self.port, self.prefix, scheme="https" if tls else "http")

    def __enter__(self):
        threading.Thread(target=self._listener.serve_forever, args=(0.02,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self._listener.shutdown()
        self._listener.server_close()

    def count(self, method):
        return sum(each == method for each, _ in self.requests)

    def answer(self, request):
        self.requests.append((request.method, request.path))
        time.sleep(self.latency)
        return self.intercept(request) or self.forward(request)

    def forward(self, request):
        """Return the real server's reply."""
        if self.page_size and "list-type=2" in request.path:
            request = self._with_page_size(request)
        with closing(http.client.HTTPConnection(HOST, self.server.port, timeout=60)) as connection:
            connection.request(request.method, request.path, request.body, request.headers)
            reply = connection.getresponse()
            return Reply(reply.status, reply.read(), tuple(reply.getheaders()))

    def _with_page_size(self, request):
        """Ask for a shorter page. The signature covers the query, so this signs anew."""
        path = f"{request.path}&max-keys={self.page_size}"
        signed = AWSRequest("GET", f"http://{HOST}:{self.server.port}{path}")
        S3SigV4Auth(Credentials(ACCESS_KEY, SECRET_KEY), "s3", "us-east-1").add_auth(signed)
        return Request("GET", path, dict(signed.headers), b"")


class _Listener(ThreadingHTTPServer):
    request_queue_size = 512

    def handle_error(self, request, client_address):
        if not isinstance(sys.exception(), ConnectionError):  # A client may hang up at any time.
            super().handle_error(request, client_address)


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def relay_request(self):
        length = int(self.headers.get("Content-Length", 0))
        body = self.rfile.read(length)
        if len(body) < length:
            raise ConnectionError
        reply = self.server.relay.answer(Request(self.command, self.path, dict(self.headers), body))
        self.send_response_only(reply.status)
        for name, value in reply.headers:
            if name.lower() not in ("content-length", "transfer-encoding", "connection"):
                self.send_header(name, value)
        self.send_header("Content-Length", len(reply.body))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(reply.body[: reply.cut_at])
        self.close_connection = reply.cut_at is not None

    do_GET = do_HEAD = do_POST = do_PUT = do_DELETE = relay_request

    def log_message(self, *_):
        pass
