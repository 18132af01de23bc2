"""Whole SGLang servers on the CPU, started with the flags that docs/sglang.md gives."""

import base64
import json
import os
import pickle
import re
import shlex
import subprocess
import sys
import urllib.error
from contextlib import ExitStack, suppress
from pathlib import Path

import pytest

from kvconn.cli import vllm_process
from tests.helpers import ROOT
from tests.helpers.models import make_model, random_prompt, shortfall
from tests.helpers.sglang import cpu
from tests.helpers.store.redis_servers import wait_until

pytestmark = pytest.mark.engine

PAGE = 64
ON_THE_CPU = [
    "--device=cpu",
    "--dtype=float32",
    "--attention-backend=torch_native",
    "--hicache-io-backend=direct",
    "--hicache-mem-layout=layer_first",
    "--max-total-tokens=4096",
    "--skip-server-warmup",
    "--model-type=llm",
]
EAGER = ["--hicache-storage-prefetch-policy=wait_complete", "--enable-metrics"]


class Server(vllm_process.Server):
    def __init__(self, model, log, store):
        documented = re.search(r"^sglang serve MODEL (.*?)\n```", _manual(), re.M | re.S)[1]
        flags = shlex.split(documented.replace("\\\n", "").replace("/dev/shm/kv", str(store)))
        self.extra_config = json.loads(flags[-1])
        env = {
            "SGLANG_USE_CPU_ENGINE": "1",
            "SGLANG_HOST_IP": "127.0.0.1",
            "SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE": f"file://{log}.rendezvous",  # no open port
            "OMP_NUM_THREADS": "1",
            "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",  # for ninja
        }
        key = os.urandom(16).hex()  # SGLang takes new weights only from an administrator
        super().__init__(model, log, [*flags, *ON_THE_CPU, *EAGER, f"--admin-api-key={key}"], env)
        self.headers["Authorization"] = f"Bearer {key}"

    def _launch(self, arguments, env):
        with self.log.open("w") as output:
            return subprocess.Popen(
                [sys.executable, "-m", cpu.__name__, *arguments],
                env=env,
                cwd=ROOT,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )

    def generate(self, prompt):
        """The output, and how many of the prompt's tokens came from the store."""
        sampling = {"temperature": 0, "max_new_tokens": 8, "ignore_eos": True}
        reply = json.loads(
            self.call("/generate", {"input_ids": prompt, "sampling_params": sampling})
        )
        details = reply["meta_info"].get("cached_tokens_details") or {}
        return reply["output_ids"], details.get("storage") or 0

    def forget(self):
        """Empty its own caches, which it refuses while it is busy."""

        def flushed():
            with suppress(OSError):
                return self.call("/flush_cache", {})

        wait_until(flushed)

    def take_tensors(self, model):
        """As a trainer sends them. With no `weight_version`, SGLang keeps no record of it."""
        tensors = base64.b64encode(pickle.dumps(list(model.state_dict().items()))).decode()
        self.call("/begin_weight_update", {})
        self.call("/update_weights_from_tensor", {"serialized_named_tensors": [tensors]})
        self.call("/end_weight_update", {})

    def attach_anew(self, **options):
        """SGLang's answer, whether it is a yes or a no."""
        body = {
            "hicache_storage_backend": "dynamic",
            "hicache_storage_backend_extra_config_json": json.dumps(self.extra_config | options),
        }
        self.call("/hicache/storage-backend", method="DELETE")
        try:
            return self.call("/hicache/storage-backend", body, method="PUT")
        except urllib.error.HTTPError as refusal:
            with refusal:
                return refusal.read().decode()


def _manual():
    return (ROOT / "docs/sglang.md").read_text()


def test_one_server_loads_what_another_has_saved(tmp_path):
    def entries():
        return [file for file in (tmp_path / "store").glob("*/kvconn-*") if not file.suffix]

    def check(engine, judge, loaded, files=10):
        output, stored = engine.generate(prompt)
        assert stored == loaded and len(output) == 8 and shortfall(judge, prompt, output) < 1e-3
        wait_until(lambda: len(entries()) == files)
        engine.forget()

    model, prompt = make_model("olmo2", tmp_path / "model"), random_prompt(10 * PAGE + 9, 0)
    with ExitStack() as stack:
        first, second = engines = [
            Server(tmp_path / "model", tmp_path / f"{name}.log", tmp_path / "store")
            for name in "ab"
        ]
        for engine in engines:
            stack.callback(engine.stop)
        check(first.wait_ready(), model, 0)
        check(second.wait_ready(), model, 10 * PAGE)
        wait_until(lambda: re.search(r"prefetch_pgs_sum\S* 10\.0", second.call("/metrics")))

        for file in entries():
            file.write_bytes(file.read_bytes()[:-16] + os.urandom(16))
        check(second, model, 0)
        check(first, model, 10 * PAGE)  # they were saved anew

        assert "store_namespace" in second.attach_anew()
        assert "backend attached" in second.attach_anew(store_namespace="late")
        check(second, model, 0, files=20)

        newer = make_model("olmo2", tmp_path / "newer", seed=1)
        second.call("/update_weights_from_disk", {"model_path": str(tmp_path / "newer")})
        check(second, newer, 0, files=20)
        first.take_tensors(newer)
        check(first, newer, 0, files=20)

        assert "backend attached" in first.attach_anew(store_namespace="newer")
        check(first, newer, 0, files=30)
        check(first, newer, 10 * PAGE, files=30)
        first.take_tensors(model)
        assert "earlier weights" in first.attach_anew(store_namespace="newer")

        second.call("/hicache/storage-backend/clear", {})
        assert len(entries()) == 20  # of the other namespaces
