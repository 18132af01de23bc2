"""Caches that are more than one table of tokens, in running engines."""

import json
import re
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import pytest

from kvconn.engines.vllm import compat
from tests.helpers.models import make_model, random_prompt
from tests.helpers.vllm.fleets import Fleet, settle, warnings
from tests.helpers.vllm.pairs import Case, Pair
from tests.helpers.vllm.servers import CHUNK, GPU, MEASURED_CACHE

pytestmark = pytest.mark.engine


@dataclass(frozen=True)
class Kind:
    model: str
    flags: tuple = ()
    tolerance: float = 0.4 if GPU else 0
    state: bool = False
    drafter: bool = False


FP8_PER_TOKEN = "--kv-cache-dtype=fp8_per_token_head", "--attention-backend=TRITON_ATTN"
KINDS = {
    "window": Kind("gemma3_text"),
    "shared-layers": Kind("gemma4_text"),
    "mamba": Kind("falcon_h1", ("--enable-prefix-caching",), 1.5 if GPU else 0, state=True),
    "linear": Kind("qwen3_next", ("--enable-prefix-caching", "--dtype=bfloat16"), 0.4, state=True),
    "fp8-per-token": Kind("llama", FP8_PER_TOKEN, tolerance=1.5),
    "drafter": Kind("llama", drafter=True),
}
MARKS = {
    "shared-layers": pytest.mark.skipif(GPU, reason="its test model has only a CPU's head sizes"),
    "mamba": pytest.mark.long_on_gpu,
    "linear": pytest.mark.long_on_gpu,
    "fp8-per-token": pytest.mark.gpu,
    "drafter": pytest.mark.gpu,
}
PARAMS = [pytest.param(kind, id=name, marks=MARKS.get(name, ())) for name, kind in KINDS.items()]


@pytest.fixture(scope="module", params=PARAMS)
def fleet(request, tmp_path_factory):
    """The `writer` hands off to the `reader` directly, and the `relay` through the store."""
    kind = request.param
    with Fleet("file", kind.model, tmp_path_factory.mktemp("kind")) as fleet:
        fleet.cache = kind
        flags = list(kind.flags)
        if kind.drafter:
            make_model(kind.model, fleet.folder / "draft", GPU, seed=1)
            drafter = {"model": str(fleet.folder / "draft"), "num_speculative_tokens": 3}
            flags.append(f"--speculative-config={json.dumps(drafter | {'method': 'draft_model'})}")
        fleet.writer = fleet.start("writer", "kv_producer", *flags)
        fleet.relay = fleet.start("relay", "kv_producer", *flags, backend="store")
        fleet.reader = fleet.start("reader", "kv_consumer", *flags)
        if GPU:
            fleet.measured = fleet.start("measured", "kv_producer", *flags, memory=MEASURED_CACHE)
        servers = [server.wait_ready() for server in (fleet.writer, fleet.relay, fleet.reader)]
        yield fleet
        assert not any(map(warnings, servers))


def pair(fleet, prefiller, decoder=None):
    case = Case(fleet.cache.model, tolerance=fleet.cache.tolerance)
    may_load_all = prefiller is not fleet.relay and not fleet.cache.drafter
    return Pair(fleet.reference, prefiller, decoder or fleet.reader, case, may_load_all)


def loaded(fleet, server, prompt):
    """Assert a right answer, wait for its saves, and return how many tokens were loaded."""
    before = server.loaded_tokens()
    pair(fleet, None, server).judge(prompt, server.decode(prompt, None))
    settle(server)
    return server.loaded_tokens() - before


@pytest.mark.parametrize("prefiller", ["writer", "relay"])
def test_hand_off(fleet, prefiller):
    engines = pair(fleet, getattr(fleet, prefiller))
    # At 47 and 95, the prefiller's own window has just left a block that the decoder needs.
    for length in 1, 2, 4, 17, 47, 65, 95, CHUNK + 1, CHUNK + 4, 2 * CHUNK, 700:
        engines.hand_off(random_prompt(length, prefiller))
    engines.wait_free()
    assert "kvconn: computing" not in fleet.reader.log.read_text()
    assert prefiller == "relay" or engines.backends()


def test_many_hand_offs_at_once_with_shared_prefixes(fleet):
    engines = pair(fleet, fleet.writer)
    shared = random_prompt(150, "shared")
    prompts = [shared[: 50 * (i % 4)] + random_prompt(20 + 13 * i, "many") for i in range(12)]
    with ThreadPoolExecutor(6) as pool:
        outputs = list(pool.map(lambda p: fleet.reader.decode(p, fleet.writer.prefill(p)), prompts))
    for prompt, output in zip(prompts, outputs, strict=True):
        engines.judge(prompt, output)
    engines.wait_free()
    assert "kvconn: computing" not in fleet.reader.log.read_text()


def test_what_was_loaded_serves_the_decoders_own_prefix_cache(fleet):
    engines = pair(fleet, fleet.writer)
    prompt = random_prompt(420, "cached")
    engines.hand_off(prompt)
    for length in 419, 401, 390, 385:
        branch = prompt[:length] + random_prompt(3, length)
        engines.judge(branch, fleet.reader.decode(branch, None))


def test_a_second_engine_goes_on_from_where_the_first_ended(fleet):
    prompt = random_prompt(1500, "turns")
    assert loaded(fleet, fleet.writer, prompt[:1200]) == 0
    first = loaded(fleet, fleet.reader, prompt)
    assert 0 < first < 1200 if fleet.cache.state else first in (1184, 1200)
    assert loaded(fleet, fleet.writer, prompt) >= first + (not fleet.cache.state) * 272


def test_a_second_engine_goes_on_from_the_end_of_an_answer(fleet):
    """A state is kept only at the end of a block, so this answer crosses one."""
    if fleet.cache.state and compat.older_than("0.35"):
        pytest.skip("by default, this vLLM keeps no state of an answer")
    metrics = fleet.reader.call("/metrics")
    block_size = int(re.search(r'cache_config_info{.*?\bblock_size="(\d+)"', metrics)[1])
    end = 512 // block_size * block_size + block_size
    prompt = random_prompt(end - 30, "answered")
    second_turn = fleet.converse(fleet.reader, prompt, 32, fleet.writer.prefill(prompt))
    settle(fleet.writer)
    assert loaded(fleet, fleet.writer, second_turn) == end


def test_a_shared_beginning_is_loaded_by_the_third_prompt(fleet):
    if fleet.cache.state:
        pytest.skip("a state exists only where vLLM leaves one")
    prompts = [random_prompt(600, "system") + random_prompt(400, i) for i in range(3)]
    servers = fleet.writer, fleet.reader, fleet.relay
    assert [loaded(fleet, *both) for both in zip(servers, prompts, strict=True)][2] == 512


@pytest.mark.gpu
def test_a_cache_of_measured_size_is_read_in_place(fleet):
    """vLLM sizes its cache by measuring unless told otherwise, and then maps it through VMM."""
    engines = pair(fleet, fleet.measured.wait_ready())
    assert "Extended KV cache" in fleet.measured.log.read_text()
    for length in 47, CHUNK + 1, 700:
        engines.hand_off(random_prompt(length, "measured"))
    engines.wait_free()
    assert engines.backends() == {"shm"}
    assert "Capturing CUDA graphs" in fleet.reader.log.read_text()


@pytest.mark.skipif(GPU, reason="each rank would need a GPU")
@pytest.mark.parametrize(
    ("name", "theirs", "ours", "loads"),
    [
        ("window", "-pp=2", "-tp=2", 199),
        ("mamba", "-tp=2", "-tp=2", 199),
        ("mamba", "-tp=2", "-tp=1", 0),
    ],
)
def test_several_ranks(tmp_path, name, theirs, ours, loads):
    """A state is not cut across ranks, so another TP is a miss."""
    with Fleet(None, KINDS[name].model, tmp_path) as fleet:
        prefiller = fleet.start("prefiller", "kv_producer", theirs)
        engines = fleet.pair(prefiller, fleet.start("decoder", "kv_consumer", ours))
        engines.hand_off(random_prompt(200, "ranks"), loads)
        engines.wait_free()
        assert loads or "cache does not fit" in engines.decoder.log.read_text()
