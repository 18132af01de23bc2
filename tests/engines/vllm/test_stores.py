"""Real engines share prefixes and hand off through each kind of store, with K/V and MLA."""

import re
from urllib.parse import quote

import pytest

from tests.helpers.models import random_prompt
from tests.helpers.peers import until
from tests.helpers.store.places import KINDS, PASSWORD
from tests.helpers.vllm.fleets import Fleet, settle, warnings
from tests.helpers.vllm.servers import GPU

pytestmark = pytest.mark.engine

BLOCK = 64 if GPU else 16
CASES = [(kind, model) for kind in KINDS for model in ("llama", "deepseek_v3")]


@pytest.fixture(scope="module", params=CASES, ids="-".join)
def fleet(request, tmp_path_factory):
    with Fleet(*request.param, tmp_path_factory.mktemp("fleet")) as fleet:
        fleet.writer = fleet.start("writer", "kv_producer", backend="store")
        fleet.reader = fleet.start("a reader", "kv_consumer", backend="store")
        fleet.writer.wait_ready()
        fleet.reader.wait_ready()
        yield fleet


@pytest.mark.parametrize(
    ("length", "loads"), [(1, 0), (15, 0), (16, 0), (17, 16), (256, 255), (257, 256), (700, 688)]
)
def test_a_second_engine_loads_what_the_first_saved(fleet, length, loads):
    prompt = random_prompt(length, "shared")
    fleet.ask(fleet.writer, prompt, 0)
    fleet.ask(fleet.reader, prompt, loads if loads >= BLOCK else 0)


def test_a_longer_prompt_loads_past_a_local_hit_and_saves_the_rest(fleet):
    prompt = random_prompt(900, "longer")
    fleet.ask(fleet.reader, prompt[:600], 0)
    fleet.writer.decode(prompt[:65], None)
    fleet.ask(fleet.writer, prompt, 592 - 64)
    fleet.ask(fleet.reader, prompt, 896)
    fleet.ask(fleet.reader, prompt, 0, cache_salt="pepper")


@pytest.mark.parametrize("length", [2, 17, 257, 700])
def test_a_hand_off_goes_through_the_store(fleet, length):
    fleet.hand_off(random_prompt(length, "handed"))
    assert "loading from" not in fleet.reader.log.read_text()


def test_a_prefiller_loads_the_answer_that_a_decoder_gave_in_the_turn_before(fleet):
    prompt = random_prompt(240, "turns")
    before = fleet.reader.loaded_tokens()
    second_turn = fleet.converse(fleet.reader, prompt, 40, fleet.writer.prefill(prompt))
    assert fleet.reader.loaded_tokens() - before == 239
    settle(fleet.writer)
    fleet.ask(fleet.writer, second_turn, 272)


@pytest.mark.gpu
def test_the_graphs_are_vllms_default(fleet):
    log = fleet.reader.log.read_text()
    assert len(set(re.findall(r"Capturing CUDA graphs \(.*?(FULL|PIECEWISE)", log))) == 2


def test_the_log_has_no_warning_and_no_password(fleet):
    for server in fleet.writer, fleet.reader:
        log = server.log.read_text()
        assert "non-default args" in log and not warnings(server)
        assert PASSWORD not in log and quote(PASSWORD, safe="") not in log


def test_an_outage_costs_misses_and_one_warning(fleet):
    if not fleet.server:
        pytest.skip("a folder has no server")
    prompt = random_prompt(300, "outage")
    fleet.ask(fleet.writer, prompt, 0)
    fleet.server.stop()
    for _ in range(3):
        fleet.ask(fleet.reader, prompt, 0)
    fleet.ask(fleet.writer, prompt, 0)
    assert fleet.writer.prefill(prompt) is None
    assert len(warnings(fleet.reader)) == len(warnings(fleet.writer)) == 1
    assert fleet.reader.metric("kvconn_failures_total", 'stage="lookup"') >= 2
    fleet.server.start()
    prompts = (random_prompt(100, f"back {i}") for i in range(1000))

    def shared():
        prompt = next(prompts)
        before = fleet.reader.loaded_tokens()
        for server in fleet.writer, fleet.reader:
            server.decode(prompt, None)
            settle(server)
        return fleet.reader.loaded_tokens() > before

    until(shared, 60)
    fleet.hand_off(random_prompt(100, "back"))
