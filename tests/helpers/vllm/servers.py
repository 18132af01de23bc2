"""A real `vllm serve` on loopback: on the GPU if there is one, and else on the CPU by the shim."""

import contextlib
import json
import os
import re
from pathlib import Path

import psutil
import pytest
import torch

from kvconn.cli import vllm_process
from tests.helpers.vllm.forks import Fork

GPU = torch.cuda.is_available()
CHUNK = 128  # The most tokens in one step, so longer prompts are prefilled in several.

cpu_only = pytest.mark.skipif(GPU, reason="runs only on a CPU, as no device changes its result")

ENVIRONMENT = {"OMP_NUM_THREADS": "1", "PYTHONDONTWRITEBYTECODE": ""}
FLAGS = ["--max-model-len=2048", "--max-num-seqs=8", f"--max-num-batched-tokens={CHUNK}"]
FIXED_CACHE = [f"--kv-cache-memory-bytes={256 << 20}"]
# By default vLLM sizes its cache from the memory that it measures, and then maps it through VMM.
MEASURED_CACHE = [
    "--gpu-memory-utilization=0.04",
    "--worker-extension-cls=tests.helpers.vllm.own_memory.Extension",
]
if GPU:
    FIXED_CACHE = [f"--kv-cache-memory-bytes={1 << 30}", "--gpu-memory-utilization=0.03"]
else:
    ENVIRONMENT |= {
        "CPUSHIM": "1",
        "TORCH_COMPILE_DISABLE": "1",  # TP would spend many seconds compiling a small function.
        "TRITON_INTERPRET": "1",  # Only vLLM 0.32 and 0.33 are given Triton.
        "VLLM_CPU_SIM_MULTI_NUMA": "0",  # Any value lets data-parallel ranks share a node.
        "VLLM_CPU_OMP_THREADS_BIND": "nobind",
        "VLLM_WORKER_MULTIPROC_METHOD": "fork",  # Spawned workers would import everything again.
    }
    FLAGS += ["--enforce-eager", "--block-size=16", '--kernel-config={"enable_jit_warmup":false}']
    FLAGS += ["--dtype=float32", "--async-scheduling"]


class Server(vllm_process.Server):
    """An engine with kvconn, and the two calls that a router makes in a hand-off.

    `place` enters the network namespace that the engine lives in. The remaining keywords go into
    its `--kv-transfer-config`. With no `role`, it is a plain engine that has no connector.
    `with_triton` makes a CPU interpret the GPU's model runner, which has drafters.
    """

    def __init__(
        self,
        model,
        log,
        role,
        flags=FIXED_CACHE,
        env=None,
        place=None,
        with_triton=False,
        **transfer,
    ):
        env = env or {}
        self._with_triton = with_triton
        self._place = place or contextlib.nullcontext
        # A fork inherits its parent's namespace, hash seed and imported modules.
        self._fresh = bool(place or env.keys() & {"PYTHONHASHSEED", "PYTHONPATH"})
        # NCCL takes two ranks on one GPU only if they pass for two hosts.
        env = {"NCCL_HOSTID": f"test-{os.urandom(4).hex()}", **ENVIRONMENT, **env}
        config = json.dumps({"kv_connector": "kvconn", "kv_role": role, **transfer})
        connector = [f"--kv-transfer-config={config}"] if role else []
        with self._place():
            super().__init__(model, log, [*FLAGS, *connector, *flags], env)

    def _launch(self, arguments, env):
        if GPU or self._fresh:
            return super()._launch(arguments, env)
        return Fork(
            arguments, self.log, env, vllm_process.ENVIRONMENT | ENVIRONMENT, self._with_triton
        )

    def call(self, *args):
        with self._place():
            return super().call(*args)

    def stop(self):
        """Stop the engine, and assert that its requests made only the moves that kvconn expects."""
        super().stop()
        assert "which kvconn does not expect" not in self.log.read_text(errors="replace")

    def prefill(self, prompt, **extra):
        """Prefill as a router asks for it, and return the parameters that hold the ticket."""
        params = {
            "do_remote_decode": True,
            "do_remote_prefill": False,
            "remote_engine_id": None,
            "remote_block_ids": None,
            "remote_host": None,
            "remote_port": None,
        }
        return self.complete(prompt, 1, kv_transfer_params=params, **extra)["kv_transfer_params"]

    def decode(self, prompt, params, **extra):
        reply = self.complete(prompt, 12, kv_transfer_params=params, **extra)
        return reply["choices"][0]["token_ids"]

    @contextlib.contextmanager
    def worker_frozen(self):
        """Freeze one worker. The scheduler still grants claims, and other workers still send."""
        _, pid = max(re.findall(r"\((Worker\w*) pid=(\d+)\)", self.log.read_text()))
        worker = psutil.Process(int(pid))
        worker.suspend()
        try:
            yield
        finally:
            worker.resume()

    def cpu_seconds(self):
        """Add up all threads but Gloo's, which vLLM keeps polling with or without a connector."""
        root = psutil.Process(self.process.pid)
        return sum(
            thread.user_time + thread.system_time
            for process in [root, *root.children(recursive=True)]
            for thread in process.threads()
            if "gloo" not in Path(f"/proc/{thread.id}/comm").read_text()
        )
