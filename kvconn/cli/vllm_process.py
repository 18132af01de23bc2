"""Starting vLLM as a child process on loopback, and calling it over HTTP.

`kvconn serve`, the benchmarks and the tests all do so through this module, which imports neither
vLLM nor torch.

    Client            calls an HTTP server at a URL
    ServerProcess     is a Client that has started its server, and can stop it
    Server            is a ServerProcess that runs `vllm serve` for a benchmark or a test
"""

import abc
import contextlib
import ctypes
import functools
import http.client
import json
import os
import random
import signal
import socket
import ssl
import subprocess
import sys
import time
import urllib.error
import urllib.request
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Self

# The `vllm` of this interpreter. With -P, a folder named vllm in the current one cannot shadow it.
COMMAND = (sys.executable, "-P", "-m", "vllm.entrypoints.cli.main")

# Without these, vLLM, Gloo and NCCL listen on the host's outward address.
ON_LOOPBACK = {
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_LOOPBACK_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
}

# A Server gets these too. It calls nothing outside the host, and takes token ids in place of text.
ENVIRONMENT = {
    **ON_LOOPBACK,
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "HF_HUB_OFFLINE": "1",
}
MODEL_NAME = "m"
FLAGS = ["--host=127.0.0.1", f"--served-model-name={MODEL_NAME}", "--skip-tokenizer-init"]

START_SECONDS = 900
CALL_SECONDS = 90

_LOG_TAIL_CHARACTERS = 12000
# These two are from <linux/prctl.h>.
_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36


def free_port() -> int:
    """Return a loopback port that is free now.

    vLLM binds its port long after it was chosen. So the port lies below Linux's ephemeral range,
    where no outgoing connection can take it in the meantime.
    """
    while True:
        port = random.SystemRandom().randrange(10000, 32000)
        with socket.socket() as probe, contextlib.suppress(OSError):
            probe.bind(("127.0.0.1", port))
            return port


def launch(
    command: Sequence[str],
    log: Path,
    env: Mapping[str, str],
    *,
    cwd: Path | None = None,
    ends_with_caller: bool = False,
    append: bool = False,
) -> subprocess.Popen[bytes]:
    """Start `command`, with all of its output going to `log`, or with `append` to its end.

    The process leads a new session. So the terminal's Ctrl-C does not reach it, and one signal to
    its process group reaches all the workers that it starts.

    With `ends_with_caller`, the kernel sends it SIGTERM when the calling thread ends, even by
    SIGKILL. That suits only a caller on the main thread.
    """
    before_exec = None
    if ends_with_caller:
        prctl = ctypes.CDLL(None).prctl
        before_exec = functools.partial(prctl, _PR_SET_PDEATHSIG, signal.SIGTERM)
    with log.open("a" if append else "w") as output:
        return subprocess.Popen(
            command,
            env=env,
            cwd=cwd,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            start_new_session=True,
            preexec_fn=before_exec,
        )


def adopt_orphans() -> None:
    """Become the parent of each descendant whose own parent ends, so as to wait for it."""
    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


class HttpReply(NamedTuple):
    """The result of `Client.try_call`."""

    status: int | None  # None if the server did not answer.
    content: bytes


class Client:
    """The URL of vLLM, or of a proxy in front of it, and headers to send. Any thread may use it."""

    def __init__(self, url: str, tls: ssl.SSLContext | None = None) -> None:
        self.url = url
        self.headers: dict[str, str] = {}
        # The empty ProxyHandler keeps HTTP_PROXY from diverting calls to loopback.
        self._opener = urllib.request.build_opener(
            urllib.request.ProxyHandler({}), urllib.request.HTTPSHandler(context=tls)
        )

    def call(
        self,
        path: str,
        body: object = None,
        timeout: float = CALL_SECONDS,
        method: str | None = None,
    ) -> str:
        """POST `body` as JSON, or GET if there is none, and return the reply's text.

        A failed connection or an error status raises an OSError.
        """
        data = None if body is None else json.dumps(body).encode()
        with self._open(path, data, timeout, method) as response:
            return response.read().decode()

    def try_call(self, path: str, timeout: float, data: bytes | None = None) -> HttpReply:
        """POST `data`, or GET if there is none. Whatever the server does, this does not raise."""
        try:
            try:
                with self._open(path, data, timeout) as response:
                    return HttpReply(response.status, response.read())
            except urllib.error.HTTPError as error:  # Reading its body may fail too.
                return HttpReply(error.code, error.read())
        except (OSError, http.client.HTTPException):
            return HttpReply(None, b"")

    def complete(
        self, prompt: Sequence[int], max_tokens: int, timeout: float = CALL_SECONDS, **extra: object
    ) -> Any:
        """Generate exactly `max_tokens` greedily, and return the reply's JSON, with token ids."""
        body = {
            "model": MODEL_NAME,
            "prompt": prompt,
            "max_tokens": max_tokens,
            "temperature": 0,
            "ignore_eos": True,
            "return_token_ids": True,
            **extra,
        }
        return json.loads(self.call("/v1/completions", body, timeout))

    def metric(self, name: str, label: str = "") -> float:
        """Return the sum of the series of vLLM's metric `name` whose lines contain `label`."""
        lines = self.call("/metrics").splitlines()
        series = [line for line in lines if line.startswith(f"vllm:{name}{{") and label in line]
        if not series:
            raise ValueError(f"vLLM has no metric {name}")
        return sum(float(line.split()[-1]) for line in series)

    def tokens_from(self, source: str) -> float:
        """Return how many prompt tokens so far got their KV from `source`, as vLLM names it."""
        return self.metric("prompt_tokens_by_source_total", source)

    def loaded_tokens(self) -> float:
        """Return how many prompt tokens so far got their KV from a connector."""
        return self.tokens_from("external_kv_transfer")

    def holds_blocks(self) -> bool:
        return self.metric("kv_cache_usage_perc") > 0

    def _open(
        self, path: str, data: bytes | None, timeout: float, method: str | None = None
    ) -> http.client.HTTPResponse:
        headers = {"Content-Type": "application/json", **self.headers}
        request = urllib.request.Request(self.url + path, data, headers, method=method)
        response: http.client.HTTPResponse = self._opener.open(request, timeout=timeout)
        return response


class ServerProcess(Client, abc.ABC):
    """An HTTP server in a child process, and its log. One thread at a time starts or stops it.

    The constructor starts the process, and does not wait for it to answer. `env` is added to this
    process's environment.
    """

    def __init__(
        self,
        url: str,
        log: Path,
        arguments: Sequence[str],
        env: Mapping[str, str],
        tls: ssl.SSLContext | None = None,
    ) -> None:
        super().__init__(url, tls)
        self.log = log
        self._stopped = False
        self.process = self._launch(arguments, {**os.environ, **env})

    @abc.abstractmethod
    def _launch(self, arguments: Sequence[str], env: Mapping[str, str]) -> subprocess.Popen[bytes]:
        """Start the server as the leader of a process group, as `launch` does."""

    def is_healthy(self, timeout: float = CALL_SECONDS) -> bool:
        try:
            self.call("/health", None, timeout)
        except (OSError, http.client.HTTPException):
            return False
        return True

    def wait_ready(self) -> Self:
        """Wait until the server answers. If it never does, raise ValueError with its log."""
        deadline = time.monotonic() + START_SECONDS
        while self.process.poll() is None and time.monotonic() < deadline:
            if self.is_healthy():
                return self
            time.sleep(0.2)
        raise ValueError(f"the server at {self.url} did not start:\n{self.log_tail()}")

    def log_tail(self) -> str:
        return self.log.read_text(errors="replace")[-_LOG_TAIL_CHARACTERS:]

    def stop(self) -> None:
        """Kill the server and all that it has started, and wait for the server to end."""
        if self._stopped:  # Its process id may belong to another process by now.
            return
        self._stopped = True
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.kill()  # A process that was forked a moment ago may not lead its group yet.
        self.process.wait()


class Server(ServerProcess):
    """`vllm serve` on a free port, with ENVIRONMENT and FLAGS, for a benchmark or a test.

    A subclass may override `_launch` to start vLLM in another way, or to start another server.
    """

    def __init__(
        self, model: Path, log: Path, flags: Sequence[str], env: Mapping[str, str]
    ) -> None:
        port = free_port()
        super().__init__(
            url=f"http://127.0.0.1:{port}",
            log=log,
            arguments=["serve", str(model), *FLAGS, f"--port={port}", *flags],
            env={**ENVIRONMENT, **env},
        )

    def _launch(self, arguments: Sequence[str], env: Mapping[str, str]) -> subprocess.Popen[bytes]:
        return launch([*COMMAND, *arguments], self.log, env, cwd=self.log.parent)
