"""`vllm serve` on loopback, and a router's part in a hand-off."""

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
from pathlib import Path

import psutil
import torch

GPU = torch.cuda.is_available()
CHUNK = 128

ENVIRONMENT = {
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_LOOPBACK_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "HF_HUB_OFFLINE": "1",
    "OMP_NUM_THREADS": "1",
    "PYTHONDONTWRITEBYTECODE": "",
}
FLAGS = [
    "--host=127.0.0.1",
    "--served-model-name=m",
    "--skip-tokenizer-init",
    "--max-model-len=2048",
    "--max-num-seqs=8",
    f"--max-num-batched-tokens={CHUNK}",
]
FIXED_CACHE = [f"--kv-cache-memory-bytes={256 << 20}"]
if GPU:
    FIXED_CACHE = [f"--kv-cache-memory-bytes={1 << 30}", "--gpu-memory-utilization=0.03"]
else:
    ENVIRONMENT |= {
        "CPUSHIM": "1",
        "VLLM_CPU_SIM_MULTI_NUMA": "0",  # set at all, it lets data-parallel ranks share a node
        "VLLM_CPU_OMP_THREADS_BIND": "nobind",
        "VLLM_WORKER_MULTIPROC_METHOD": "fork",  # saves importing everything twice
    }
    FLAGS += ["--enforce-eager", "--block-size=16", '--kernel-config={"enable_jit_warmup":false}']
    FLAGS += ["--dtype=float32", "--async-scheduling"]


def free_port():
    """Below the ephemeral range, since the server binds it much later."""
    while True:
        with socket.socket() as probe, contextlib.suppress(OSError):
            probe.bind(("127.0.0.1", random.SystemRandom().randrange(10000, 32000)))
            return probe.getsockname()[1]


class Server:
    def __init__(self, model, log, role, flags=FIXED_CACHE, env=None, place=None, **transfer):
        port, self.log, self.headers = free_port(), log, {}
        self._place = place or contextlib.nullcontext  # its network namespace
        # NCCL takes two ranks on one GPU only if they pass for two hosts.
        env = {"NCCL_HOSTID": f"test-{port}", **(env or {})}
        self.url = f"http://127.0.0.1:{port}"
        config = json.dumps({"kv_connector": "kvconn", "kv_role": role, **transfer})
        command = [sys.executable, "-m", "vllm.entrypoints.cli.main", "serve", model, *FLAGS]
        with log.open("w") as output, self._place():
            self.process = subprocess.Popen(
                [*command, f"--port={port}", f"--kv-transfer-config={config}", *flags],
                env=os.environ | ENVIRONMENT | env,
                cwd=log.parent,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )

    def wait_ready(self):
        deadline = time.monotonic() + 500
        while self.process.poll() is None and time.monotonic() < deadline:
            with contextlib.suppress(OSError):
                self.call("/health")
                return self
            time.sleep(0.2)
        raise RuntimeError(f"vLLM did not start:\n{self.log.read_text()[-12000:]}")

    def stop(self):
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()

    def call(self, path, body=None, timeout=90):
        data = json.dumps(body).encode() if body else None
        request = urllib.request.Request(
            self.url + path, data, {"Content-Type": "application/json", **self.headers}
        )
        with self._place(), urllib.request.urlopen(request, timeout=timeout) as response:
            return response.read().decode()

    def complete(self, prompt, max_tokens, timeout=90, **extra):
        body = {"model": "m", "prompt": prompt, "max_tokens": max_tokens, "temperature": 0}
        body |= {"ignore_eos": True, "return_token_ids": True, **extra}
        return json.loads(self.call("/v1/completions", body, timeout))

    def prefill(self, prompt, **extra):
        params = {"do_remote_decode": True, "do_remote_prefill": False}
        params |= dict.fromkeys(
            f"remote_{key}" for key in ("engine_id", "block_ids", "host", "port")
        )
        return self.complete(prompt, 1, kv_transfer_params=params, **extra)["kv_transfer_params"]

    def decode(self, prompt, params, **extra):
        reply = self.complete(prompt, 12, kv_transfer_params=params, **extra)
        return reply["choices"][0]["token_ids"]

    def metric(self, name, label=""):
        lines = self.call("/metrics").splitlines()
        found = [line for line in lines if line.startswith(f"vllm:{name}{{") and label in line]
        assert found, f"vLLM has no metric {name}"
        return sum(float(line.split()[-1]) for line in found)

    def loaded_tokens(self):
        return self.metric("prompt_tokens_by_source_total", "external_kv_transfer")

    def holds_blocks(self):
        return self.metric("kv_cache_usage_perc") > 0

    def cpu_seconds(self):
        """Of every thread but Gloo's, which vLLM keeps polling with or without a connector."""
        root = psutil.Process(self.process.pid)
        return sum(
            thread.user_time + thread.system_time
            for process in [root, *root.children(recursive=True)]
            for thread in process.threads()
            if "gloo" not in Path(f"/proc/{thread.id}/comm").read_text()
        )
