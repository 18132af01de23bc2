"""DeepSeek's sparse MLA (V3.2) and DeepSeek-V4 in running engines, with and without MTP."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.helpers.models import random_prompt
from tests.helpers.vllm import versions
from tests.helpers.vllm.deepseek.engines import (
    DRAFT_TOKENS,
    Engines,
    Setup,
    ask,
    call_worker,
    prefill,
    same_answers,
    same_drafts,
)
from tests.helpers.vllm.fleets import settle, warnings
from tests.helpers.vllm.servers import CHUNK, GPU

pytestmark = [pytest.mark.engine, versions.since("0.35")]

SETUPS = [
    pytest.param(Setup("v32"), id="v32-torch"),
    pytest.param(Setup("v4"), id="v4-torch"),
    pytest.param(Setup("v32", mtp=True), id="v32-mtp-torch"),
    pytest.param(Setup("v4", mtp=True), id="v4-mtp-torch"),
    pytest.param(
        Setup("v32", mtp=True, kernels="vllm"), id="v32-mtp-hopper", marks=pytest.mark.gpu
    ),
    pytest.param(Setup("v4", mtp=True, kernels="vllm"), id="v4-mtp-hopper", marks=pytest.mark.gpu),
]
DECODE_SHAPED = DRAFT_TOKENS + 1  # A chunk of this many tokens has the shape of a decode step.
NO_LAYER = "^$"
# Each pattern matches the layers that hold one kind of cache.
CACHES = {
    "v32": {"latent": r"layers\.[01]\..*attn\.attn$", "index keys": r"layers\.[01]\..*k_cache$"},
    "v4": {
        "window": r"layers\.[012]\..*swa_cache$",
        "rows of 4 tokens": r"layers\.1\.attn$",
        "rows of 128 tokens": r"layers\.2\.attn$",
        "index keys": r"k_cache$",
        "state for 4 tokens": r"layers\.1\.attn\.compressor",
        "state for 128 tokens": r"layers\.2\.attn\.compressor",
        "indexer's state": r"indexer\.compressor",
    },
}
DRAFTERS_CACHES = {
    "v32": {"latent": r"layers\.2\..*attn\.attn$", "index keys": r"layers\.2\..*k_cache$"},
    "v4": {"window": r"layers\.3\."},
}


@pytest.fixture(scope="module", params=SETUPS)
def fleet(request, tmp_path_factory):
    if request.param.mtp and not GPU:
        versions.folder("0.33")  # It has the Triton that a drafter needs.
    with Engines(request.param, tmp_path_factory.mktemp("deepseek")) as engines:
        yield engines.wait_ready()
        assert not warnings(engines.prefiller)
        assert not warnings(engines.decoder)


def handed_off(fleet, prompt):
    """Return how many tokens a decoder loads from a prefiller."""
    loads_all = fleet.setup.model == "v32" and not fleet.setup.mtp  # See docs/first-token.md.
    return len(prompt) if loads_all else len(prompt) - 1


def test_hand_off(fleet):
    # The answer to 126 tokens completes V4's first row of 128, from a state that was loaded.
    lengths = [DECODE_SHAPED, 126, CHUNK + DECODE_SHAPED]
    if GPU or not fleet.setup.mtp:  # Triton's interpreter is slow.
        lengths += [2, CHUNK + 1, 257, 600]
    for length in lengths:
        prompt = random_prompt(length, "hand-off")
        fleet.check(prompt, prefill(fleet.prefiller, prompt), handed_off(fleet, prompt))
    settle(fleet.prefiller)


@pytest.mark.gpu
def test_the_decoder_replays_full_graphs(fleet):
    prompt = random_prompt(126, "graphs")
    before = call_worker(fleet.decoder, "full_replays")
    fleet.check(prompt, prefill(fleet.prefiller, prompt), handed_off(fleet, prompt))
    assert call_worker(fleet.decoder, "full_replays") > before


def test_store_hit(fleet):
    """The hit ends inside a page, and leaves the decoder a chunk that looks like a decode step."""
    stored = 528 if GPU else 272
    prompt = random_prompt(stored + DECODE_SHAPED, "store")
    ask(fleet.prefiller, prompt[: stored + 2], count=1)
    settle(fleet.prefiller)
    fleet.check(prompt, None, stored)


def test_several_requests_at_once(fleet):
    lengths = [DECODE_SHAPED, 37, CHUNK + DECODE_SHAPED]
    if GPU or not fleet.setup.mtp:
        lengths += [126, 190, 2 * CHUNK + DECODE_SHAPED]
    prompts = [random_prompt(length, "at once") for length in lengths]

    def hand_off(prompt):
        return ask(fleet.decoder, prompt, prefill(fleet.prefiller, prompt))

    loads = sum(handed_off(fleet, prompt) for prompt in prompts)
    with ThreadPoolExecutor(len(prompts)) as pool:
        with fleet.loading(loads):
            answers = list(pool.map(hand_off, prompts))
        list(pool.map(fleet.judge, prompts, answers))
    if fleet.setup.mtp:
        accepted = fleet.decoder.metric("spec_decode_num_accepted_tokens_total")
        assert accepted < fleet.decoder.metric("spec_decode_num_draft_tokens_total")
        assert accepted or GPU  # The seeds were chosen on a CPU.


def test_each_cache_is_needed(fleet):
    """A load that leaves out any one kind of cache must fail the check of the other tests."""
    if not fleet.setup.is_exact:
        pytest.skip("vLLM's kernels round too much to show the effect of the smallest caches")
    mtp = fleet.setup.mtp
    # The longer prompt has one of V4's rows of 128 tokens, and its answer completes another.
    prompt = random_prompt(60 if mtp else 254, "needed")

    def answer_without(pattern):
        call_worker(fleet.decoder, "skip_in_loads", pattern)
        try:
            return fleet.answer(prompt, prefill(fleet.prefiller, prompt), handed_off(fleet, prompt))
        finally:
            call_worker(fleet.decoder, "skip_in_loads", NO_LAYER)

    right_answer, right_drafts = answer_without(NO_LAYER)
    if mtp:
        for name, pattern in DRAFTERS_CACHES[fleet.setup.model].items():
            answer, drafts = answer_without(pattern)
            assert same_answers(answer, right_answer), name
            assert not same_drafts(drafts, right_drafts), name
        return
    for name, pattern in CACHES[fleet.setup.model].items():
        answer, _ = answer_without(pattern)
        assert not same_answers(answer, right_answer), name


def test_the_stand_ins_read_what_vllms_kernels_write(fleet):
    if not fleet.setup.mtp:
        pytest.skip("on a CPU, only an engine with a drafter has Triton")
    errors = call_worker(fleet.plain, "reading_errors")
    assert len(errors) == 3
    assert all(error < 0.1 for error in errors.values()), errors  # fp8 itself loses about 0.03.
