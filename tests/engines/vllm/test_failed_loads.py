"""A load that fails in a small cache must not stop vLLM's queue."""

import pytest

pytest.importorskip("vllm")

from tests.helpers.models import random_prompt, shortfall
from tests.helpers.store.engines import entry_files, flip
from tests.helpers.vllm.fleets import Fleet, settle
from tests.helpers.vllm.servers import GPU

pytestmark = [pytest.mark.engine, pytest.mark.skipif(GPU, reason="the same on any device")]


@pytest.mark.parametrize(
    ("model", "blocks", "lengths", "damaged"),
    [
        # A second load has no room beside what vLLM has reserved for the same request.
        pytest.param("llama", 26, [321], slice(1), id="retry"),
        # Computing needs more of a window than loading does, and the next request holds that.
        pytest.param("gemma3_text", 42, [321, 161], slice(None), id="window"),
    ],
)
def test_a_failed_load_is_computed(tmp_path, model, blocks, lengths, damaged):
    prompts = [random_prompt(length, "failed") for length in lengths]
    with Fleet("file", model, tmp_path) as fleet:
        flags = [f"--num-gpu-blocks-override={blocks}", "--max-model-len=352"]
        server = fleet.start("engine", "kv_both", *flags).wait_ready()
        server.complete(prompts, 1)
        settle(server)
        for entry in entry_files(tmp_path / "a store with spaces")[damaged]:
            flip(entry, 5000)
        choices = server.complete(prompts, 4, timeout=30)["choices"]
        for prompt, choice in zip(prompts, choices, strict=True):
            assert shortfall(fleet.reference, prompt, choice["token_ids"]) == 0
        assert "damaged" in server.log.read_text()
