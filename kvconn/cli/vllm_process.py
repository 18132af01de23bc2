"""What starting `vllm serve` on loopback takes. It does not import vLLM."""

import contextlib
import json
import os
import random
import signal
import socket
import subprocess
import sys
import time
import urllib.request
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

COMMAND = (sys.executable, "-P", "-m", "vllm.entrypoints.cli.main")
ON_LOOPBACK = {
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_LOOPBACK_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
}


def free_port() -> int:
    """Below the ephemeral range, since the server binds it much later."""
    while True:
        with socket.socket() as probe, contextlib.suppress(OSError):
            probe.bind(("127.0.0.1", random.SystemRandom().randrange(10000, 32000)))
            return int(probe.getsockname()[1])


START_SECONDS = 900
ENVIRONMENT = {
    **ON_LOOPBACK,
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "HF_HUB_OFFLINE": "1",
}
FLAGS = ["--host=127.0.0.1", "--served-model-name=m", "--skip-tokenizer-init"]


class Client:
    def __init__(self, url: str) -> None:
        self.url = url
        self.headers: dict[str, str] = {}
        self._opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def call(
        self, path: str, body: Any = None, timeout: float = 90, method: str | None = None
    ) -> str:
        data = None if body is None else json.dumps(body).encode()
        headers = {"Content-Type": "application/json", **self.headers}
        request = urllib.request.Request(self.url + path, data, headers, method=method)
        with self._opener.open(request, timeout=timeout) as response:
            return str(response.read().decode())

    def complete(
        self, prompt: Sequence[int], max_tokens: int, timeout: float = 90, **extra: Any
    ) -> Any:
        body = {"model": "m", "prompt": prompt, "max_tokens": max_tokens, "temperature": 0}
        body |= {"ignore_eos": True, "return_token_ids": True, **extra}
        return json.loads(self.call("/v1/completions", body, timeout))

    def metric(self, name: str, label: str = "") -> float:
        lines = self.call("/metrics").splitlines()
        found = [line for line in lines if line.startswith(f"vllm:{name}{{") and label in line]
        if not found:
            raise ValueError(f"vLLM has no metric {name}")
        return sum(float(line.split()[-1]) for line in found)

    def tokens_from(self, source: str) -> float:
        return self.metric("prompt_tokens_by_source_total", source)

    def loaded_tokens(self) -> float:
        return self.tokens_from("external_kv_transfer")

    def holds_blocks(self) -> bool:
        return self.metric("kv_cache_usage_perc") > 0


class Server(Client):
    def __init__(
        self, model: Path, log: Path, flags: Sequence[str], env: Mapping[str, str]
    ) -> None:
        port, self.log, self._stopped = free_port(), log, False
        super().__init__(f"http://127.0.0.1:{port}")
        arguments = ["serve", str(model), *FLAGS, f"--port={port}", *flags]
        self.process = self._launch(arguments, {**os.environ, **ENVIRONMENT, **env})

    def _launch(self, arguments: Sequence[str], env: Mapping[str, str]) -> subprocess.Popen[bytes]:
        with self.log.open("w") as output:
            return subprocess.Popen(
                [*COMMAND, *arguments],
                env=env,
                cwd=self.log.parent,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )

    def wait_ready(self) -> "Server":
        deadline = time.monotonic() + START_SECONDS
        while self.process.poll() is None and time.monotonic() < deadline:
            with contextlib.suppress(OSError):
                self.call("/health")
                return self
            time.sleep(0.2)
        raise ValueError(f"vLLM did not start:\n{self.log.read_text()[-12000:]}")

    def stop(self) -> None:
        if self._stopped:  # its id may be another's by now
            return
        self._stopped = True
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.kill()
        self.process.wait()
