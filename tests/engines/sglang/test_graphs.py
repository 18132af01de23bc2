"""Whole SGLang servers on a GPU, under CUDA graphs, with a hand-off and a store hit.

SGLang's piecewise graphs are those that it calls breakable. They end at each layer's attention.
"""

import json
import re
import sys
from contextlib import ExitStack

import pytest

from kvconn.cli import vllm_process
from tests.helpers import ROOT
from tests.helpers.models import make_model, random_prompt, shortfall
from tests.helpers.peers import until
from tests.helpers.sglang import NEEDS_SGLANG, gpu, servers
from tests.helpers.store.engines import entry_files

pytest.importorskip("sglang", reason=NEEDS_SGLANG)

pytestmark = [pytest.mark.gpu, pytest.mark.engine]

PAGE_TOKENS = 64
PROMPT_PAGES = 10
STORED_TOKENS = PROMPT_PAGES * PAGE_TOKENS
TOLERANCE = 0.15  # In logits, since a near tie can flip in bfloat16.
WAIT_SECONDS = 30
FLAGS = [
    "--model-type=llm",
    "--attention-backend=triton",
    f"--page-size={PAGE_TOKENS}",
    "--max-total-tokens=8192",
    "--chunked-prefill-size=256",
    "--skip-server-warmup",
    "--decode-log-interval=1",
]
PIECEWISE_GRAPHS = [
    "--cuda-graph-backend-prefill=breakable",
    "--cuda-graph-bs-prefill",
    "64",
    "256",
]
FULL_GRAPHS = ["--cuda-graph-backend-decode=full", "--cuda-graph-bs-decode", "1", "2"]


class GpuServer(servers.Server):
    """A server of a hand-off, with the flags and the environment for a GPU."""

    def _launch(self, arguments, env):
        arguments = [argument for argument in arguments if argument not in servers.CPU_FLAGS]
        env = {name: value for name, value in env.items() if name != "SGLANG_USE_CPU_ENGINE"}
        command = [sys.executable, "-m", gpu.__name__, *arguments, *FLAGS]
        return vllm_process.launch(command, self.log, env, cwd=ROOT)

    def replays(self, kind):
        """Return whether each batch so far of the `kind` Prefill or Decode ran in a graph."""
        found = re.findall(rf"{kind} batch.*cuda graph: (\w+)", self.log.read_text())
        return [answer == "True" for answer in found]


class Fleet:
    """A prefiller that has a store, a decoder, and their model in transformers."""

    def __init__(self, folder, stack):
        from kvconn.engines.sglang.standalone import SELECTION

        self.model = make_model("olmo2", folder / "model", gpu=True)
        self.store_folder = folder / "store"
        options = SELECTION | {"store": f"file://{self.store_folder}"}
        flags = [
            *PIECEWISE_GRAPHS,
            "--enable-hierarchical-cache",
            "--hicache-storage-backend=dynamic",
            f"--hicache-storage-backend-extra-config={json.dumps(options)}",
            "--hicache-storage-prefetch-policy=wait_complete",
            "--enable-metrics",
        ]
        self.prefiller = GpuServer("prefill", folder / "model", folder / "prefill.log", flags)
        stack.callback(self.prefiller.stop)
        self.decoder = GpuServer("decode", folder / "model", folder / "decode.log", FULL_GRAPHS)
        stack.callback(self.decoder.stop)
        self.prefiller.wait_ready()
        self.decoder.wait_ready()

    def hand_off(self, prompt):
        """Check that the decoder loads the whole prompt and answers rightly. Return the answer."""
        body = servers.request_for(prompt, self.prefiller)
        _, output = servers.send_legs(self.prefiller, self.decoder, body)
        assert not isinstance(output, str), output
        assert len(output) == servers.NEW_TOKENS
        (loaded,) = self.decoder.loads(body["bootstrap_room"])
        assert loaded.tokens == len(prompt)
        assert shortfall(self.model, prompt, output) < TOLERANCE
        return output

    def pages_from_store(self):
        sums = re.findall(r"prefetch_pgs_sum\S* (\S+)", self.prefiller.call("/metrics"))
        return sum(map(float, sums))


@pytest.fixture(scope="module")
def fleet(tmp_path_factory):
    with ExitStack() as stack:
        yield Fleet(tmp_path_factory.mktemp("graphs"), stack)


def test_a_store_hit_is_handed_off_under_graphs(fleet):
    prefiller = fleet.prefiller
    prompt = random_prompt(STORED_TOKENS + 9, 0)
    other_prompt = random_prompt(len(prompt), 1)
    output = fleet.hand_off(prompt)
    assert shortfall(fleet.model, other_prompt, output) > TOLERANCE
    until(lambda: len(entry_files(fleet.store_folder)) == PROMPT_PAGES, WAIT_SECONDS)
    assert fleet.pages_from_store() == 0

    # A flush frees the pages but leaves their bytes. So another prompt overwrites them.
    for each in other_prompt, prompt:
        until(lambda: prefiller.try_call("/flush_cache", WAIT_SECONDS).status == 200, WAIT_SECONDS)
        fleet.hand_off(each)
    until(lambda: fleet.pages_from_store() == PROMPT_PAGES, WAIT_SECONDS)
    assert f"#cached-token: {STORED_TOKENS}," in prefiller.log.read_text()

    assert set(prefiller.replays("Prefill")) == {True}
    assert set(fleet.decoder.replays("Decode")) == {True}


def test_kvconn_has_no_gpu_memory_until_the_graphs_are_captured(fleet):
    for server, phase in (fleet.prefiller, "prefill"), (fleet.decoder, "decode"):
        before_report = server.log.read_text().partition(gpu.MARK)[0]
        assert re.search(rf"Capture .*{phase} CUDA graph end", before_report)
        reports = gpu.reports(server.log)
        assert reports["captured"] == ("captured", 0, False, 0)
        # The same probe does see kvconn once it is there.
        assert reports["started"].connectors == 1
        assert reports["started"].has_cupy
