"""A real decoder loading over NCCL from a prefiller that dies."""

import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest

from tests.helpers.models import make_model, random_prompt
from tests.helpers.vllm.pairs import Pair, forced
from tests.helpers.vllm.servers import Server


@pytest.mark.engine
@pytest.mark.gpu
def test_the_decoder_survives_a_prefiller_killed_in_mid_transfer(tmp_path):
    reference = make_model("llama", tmp_path / "model", gpu=True)
    # Tiny chunks make the transfer long enough to aim at.
    transfer = forced("nccl", nccl_staging="64KiB") | {"kv_load_failure_policy": "recompute"}
    with ExitStack() as stack, ThreadPoolExecutor(1) as pool:
        servers = []
        for name, role in ("killed", "producer"), ("next", "producer"), ("decoder", "consumer"):
            servers.append(Server(tmp_path / "model", tmp_path / name, f"kv_{role}", **transfer))
            stack.callback(servers[-1].stop)
        killed, replacement, decoder = (server.wait_ready() for server in servers)
        pair = Pair(reference, killed, decoder)
        pair.hand_off(random_prompt(2000, "warm"))

        prompt = random_prompt(2000, "timed")
        params = killed.prefill(prompt)
        began = time.monotonic()
        decoder.complete(prompt, 1, kv_transfer_params=params)
        seconds = time.monotonic() - began

        prompt = random_prompt(2000, "killed")
        output = pool.submit(decoder.decode, prompt, killed.prefill(prompt))
        time.sleep(seconds / 3)
        killed.stop()
        pair.judge(prompt, output.result(timeout=10))
        print(f"a whole transfer took {seconds:.2f} s")
        assert "kvconn: the load of" in decoder.log.read_text()  # it had begun: this was no miss

        pair.prefiller = replacement
        pair.hand_off(random_prompt(700, "replaced"))
        pair.wait_free()
        assert pair.backends() == {"nccl"}
