"""Whole SGLang servers on the CPU, started with the command that docs/sglang.md gives."""

import base64
import json
import os
import pickle
import re
import shlex
import sys
import urllib.error
from contextlib import ExitStack

import pytest

from kvconn.cli import vllm_process
from tests.helpers import ROOT
from tests.helpers.models import make_model, random_prompt, shortfall
from tests.helpers.peers import until
from tests.helpers.sglang import NEEDS_SGLANG, servers
from tests.helpers.store.engines import entry_files
from tests.helpers.store.sealing import VERSION_OFFSET, sealing

pytest.importorskip("sglang", reason=NEEDS_SGLANG)

from tests.helpers.sglang import cpu

pytestmark = pytest.mark.engine

PAGE_TOKENS = 64
PROMPT_PAGES = 10
STORED_TOKENS = PROMPT_PAGES * PAGE_TOKENS
NEW_TOKENS = 8
WAIT_SECONDS = 30
CPU_FLAGS = [*servers.CPU_FLAGS, "--hicache-io-backend=direct", "--hicache-mem-layout=layer_first"]
# With these, a request always waits for its stored pages, and the metrics count them.
TEST_FLAGS = ["--hicache-storage-prefetch-policy=wait_complete", "--enable-metrics"]


def documented_flags(store_folder):
    manual = (ROOT / "docs/sglang.md").read_text()
    command = re.search(r"^sglang serve MODEL (.*?)\n```", manual, re.MULTILINE | re.DOTALL)[1]
    command = command.replace("\\\n", "").replace("/dev/shm/kv", str(store_folder))
    return shlex.split(command)


class SGLangServer(vllm_process.Server):
    def __init__(self, model, log, store_folder):
        flags = documented_flags(store_folder)
        self.extra_config = json.loads(flags[-1])
        admin_key = os.urandom(16).hex()  # SGLang takes new weights only from an administrator.
        flags += [*CPU_FLAGS, *TEST_FLAGS, f"--admin-api-key={admin_key}"]
        super().__init__(model, log, flags, servers.cpu_environment(log))
        self.headers["Authorization"] = f"Bearer {admin_key}"

    def _launch(self, arguments, env):
        command = [sys.executable, "-m", cpu.__name__, *arguments]
        return vllm_process.launch(command, self.log, env, cwd=ROOT)

    def generate(self, prompt):
        """Return the output, and how many of the prompt's tokens came from the store."""
        sampling = {"temperature": 0, "max_new_tokens": NEW_TOKENS, "ignore_eos": True}
        body = {"input_ids": prompt, "sampling_params": sampling}
        reply = json.loads(self.call("/generate", body))
        cached_tokens = reply["meta_info"].get("cached_tokens_details") or {}
        return reply["output_ids"], cached_tokens.get("storage") or 0

    def flush_caches(self):
        """Empty the server's own caches. It refuses while it is busy, so this keeps asking."""

        def try_to_flush():
            try:
                return self.call("/flush_cache", {})
            except OSError:
                return None

        until(try_to_flush, WAIT_SECONDS)

    def update_from_tensors(self, model):
        """Send weights as a trainer does. Without a `weight_version`, SGLang records nothing."""
        named_tensors = list(model.state_dict().items())
        serialized = base64.b64encode(pickle.dumps(named_tensors)).decode()
        self.call("/begin_weight_update", {})
        self.call("/update_weights_from_tensor", {"serialized_named_tensors": [serialized]})
        self.call("/end_weight_update", {})

    def reattach(self, **options):
        """Detach kvconn and attach it with more options. Return the reply, even a refusal."""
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


def test_one_server_loads_what_another_has_saved(tmp_path):
    """All steps are in one test, because each server takes a long time to start."""
    store_folder = tmp_path / "store"
    far_folder = tmp_path / "far"
    model = make_model("olmo2", tmp_path / "model")
    prompt = random_prompt(STORED_TOKENS + 9, 0)

    def entries():
        return [file for file in store_folder.glob("*/kvconn-*") if not file.suffix]

    def check(server, reference_model, *, loaded, entries_after):
        output, from_store = server.generate(prompt)
        assert from_store == loaded
        assert len(output) == NEW_TOKENS
        assert shortfall(reference_model, prompt, output) < 1e-3
        until(lambda: len(entries()) == entries_after, WAIT_SECONDS)
        server.flush_caches()

    with ExitStack() as stack:
        first = SGLangServer(tmp_path / "model", tmp_path / "first.log", store_folder)
        stack.callback(first.stop)
        second = SGLangServer(tmp_path / "model", tmp_path / "second.log", store_folder)
        stack.callback(second.stop)

        # The second server loads what the first has saved.
        check(first.wait_ready(), model, loaded=0, entries_after=10)
        check(second.wait_ready(), model, loaded=STORED_TOKENS, entries_after=10)
        until(
            lambda: re.search(r"prefetch_pgs_sum\S* 10\.0", second.call("/metrics")), WAIT_SECONDS
        )

        # Damaged entries are misses, and are saved anew.
        for file in entries():
            file.write_bytes(file.read_bytes()[:-16] + os.urandom(16))
        check(second, model, loaded=0, entries_after=10)
        check(first, model, loaded=STORED_TOKENS, entries_after=10)

        # Attaching to a running server needs a namespace.
        assert "store_namespace" in second.reattach()
        tiers = [f"file://{store_folder}", f"file://{far_folder}"]
        options = sealing(tmp_path) | {"store": tiers, "store_ttl": "1h"}
        assert "backend attached" in second.reattach(store_namespace="late", **options)
        unsealed = set(entries())
        check(second, model, loaded=0, entries_after=20)

        # Those sealed entries reach the far tier, from which a hit brings them back.
        until(lambda: len(entry_files(far_folder)) == 10, WAIT_SECONDS)
        for file in set(entries()) - unsealed:
            assert file.read_bytes()[VERSION_OFFSET] == 2
            file.unlink()
        check(second, model, loaded=STORED_TOKENS, entries_after=20)

        # After a weight update, a server neither loads nor saves.
        newer = make_model("olmo2", tmp_path / "newer", seed=1)
        second.call("/update_weights_from_disk", {"model_path": str(tmp_path / "newer")})
        check(second, newer, loaded=0, entries_after=20)
        first.update_from_tensors(newer)
        check(first, newer, loaded=0, entries_after=20)

        # A new namespace brings the store back, but only for those weights.
        assert "backend attached" in first.reattach(store_namespace="newer")
        check(first, newer, loaded=0, entries_after=30)
        check(first, newer, loaded=STORED_TOKENS, entries_after=30)
        first.update_from_tensors(model)
        assert "earlier weights" in first.reattach(store_namespace="newer")

        # A clear leaves the entries of the other two namespaces.
        second.call("/hicache/storage-backend/clear", {})
        assert len(entries()) == 20
