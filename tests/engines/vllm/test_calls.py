"""HTTP calls that hold several prompts, or that share a request id, under vLLM's real scheduler."""

import pytest

pytest.importorskip("vllm")

from kvconn.engines.requests import Phase
from tests.helpers.models import random_prompt
from tests.helpers.peers import until
from tests.helpers.vllm.rig_kinds import PLAIN


def prefill(engine, prompt, number, ending, **params):
    """Prefill the prompt with this number in a completion whose X-Request-Id is "same"."""
    request_id = f"cmpl-same-{number}-{ending * 8}"
    return engine.run(engine.submit(prompt, 1, request_id, do_remote_decode=True, **params)).params


def reject(decoder, params):
    """Do what vLLM's front end does when it rejects a call that carries a ticket."""
    placeholder = decoder.submit([0], 1, **params)
    decoder.abort(placeholder)


def wait_for_fewer_leases(prefiller, before):
    """Return how many leases are left, once a release has arrived."""
    leased = prefiller.request_table.in_phase(Phase.LEASED)

    def has_fewer():
        prefiller.step()
        return len(leased) < before

    until(has_fewer)
    return len(leased)


@pytest.mark.parametrize("second_seed", ["first", "second"])
@pytest.mark.parametrize("rejected", [0, 1])
def test_a_rejection_frees_its_own_call_and_no_other_under_that_id(rig, second_seed, rejected):
    prefiller = rig(PLAIN)
    decoder = rig(PLAIN)
    calls = []
    for seed, ending in ("first", "a"), (second_seed, "b"):
        prompts = [random_prompt(40 + number, seed) for number in range(2)]
        params = prefill(prefiller, prompts[0], 0, ending)
        prefill(prefiller, prompts[1], 1, ending)
        calls.append((prompts, params))

    _, params = calls.pop(rejected)
    reject(decoder, params)
    assert wait_for_fewer_leases(prefiller, 4) == 2
    prompts, params = calls.pop()
    assert [decoder.decode(prompt, params) for prompt in prompts] == [39, 40]
    prefiller.drain()


def test_calls_under_one_id_whose_prompts_arrive_in_turns_all_load(rig):
    prefiller = rig(PLAIN)
    decoder = rig(PLAIN)
    prompts = {
        (call, number): random_prompt(40, (call, number)) for number in (0, 1) for call in "ab"
    }
    params = {}
    for (call, number), prompt in prompts.items():
        params[call, number] = prefill(prefiller, prompt, number, call)
    for (call, _), prompt in prompts.items():
        assert decoder.decode(prompt, params[call, 0]) == 39
    prefiller.drain()


@pytest.mark.parametrize(
    ("prompt", "params"),
    [([5, 6, 7], {"kvconn_same_call": True}), ([1, 1], {})],
    ids=["this proxy", "the first release's proxy"],
)
def test_a_prefill_that_joins_a_call_can_free_it_without_its_ticket(rig, prompt, params):
    prefiller = rig(PLAIN)
    prefill(prefiller, random_prompt(40, "lost"), 0, "a")
    reject(prefiller, prefill(prefiller, prompt, 0, "b", **params))
    prefiller.drain()
