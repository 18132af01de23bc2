"""The counts of cached tokens in a reply's `usage`, under vLLM's real scheduler.

These are the hand-offs in which no first token brings the prefiller's counts.
"""

import time

import pytest

pytest.importorskip("vllm")

from tests.helpers.models import random_prompt
from tests.helpers.vllm.rig_kinds import PLAIN

PROMPT = random_prompt(97, "usage")  # All but its last token are in whole blocks.


def first_stats(decoder, request):
    deadline = time.monotonic() + 20
    while time.monotonic() < deadline:
        for output in decoder.step():
            if output.request_id == request.request_id:
                return output.prefill_stats
    raise AssertionError("the request gave no output")


@pytest.mark.parametrize("source", ["store", "no load"])
def test_the_tokens_that_the_prefiller_cached_count_as_created(rig, source):
    options = {"store": True, "backend": "store"} if source == "store" else {}
    prefiller = rig(PLAIN, **options)
    decoder = rig(PLAIN, **options)
    prefiller.decode(PROMPT[:40])
    if source == "no load":
        decoder.decode(PROMPT)
    params = prefiller.run(prefiller.submit(PROMPT, 1, do_remote_decode=True)).params
    assert params["remote_prefill_cached_tokens"] == 32
    stats = first_stats(decoder, decoder.submit(PROMPT, **params))
    assert bool(stats.num_external_cached_tokens) == (source == "store")
    assert (stats.num_cached_tokens, stats.num_cache_creation_tokens) == (32, 64)
