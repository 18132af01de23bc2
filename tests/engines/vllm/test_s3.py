"""Real engines share a prefix and hand off through S3, on a server that is 30 ms away and busy."""

import itertools

import pytest

from tests.helpers.models import random_prompt
from tests.helpers.store.aws import SECRET_KEY
from tests.helpers.store.s3_servers import SLOW_DOWN
from tests.helpers.vllm.fleets import Fleet, warnings

pytestmark = pytest.mark.engine


@pytest.fixture(scope="module")
def fleet(tmp_path_factory):
    with Fleet("s3", "llama", tmp_path_factory.mktemp("fleet")) as fleet:
        replies = itertools.cycle([None] * 6 + [SLOW_DOWN])
        fleet.server.latency = 0.03
        fleet.server.intercept = lambda request: next(replies)
        fleet.writer = fleet.start("writer", "kv_producer", backend="store")
        fleet.reader = fleet.start("reader", "kv_consumer", backend="store")
        fleet.writer.wait_ready()
        fleet.reader.wait_ready()
        yield fleet


def test_a_second_engine_loads_what_the_first_saved(fleet):
    prompt = random_prompt(700, "shared")
    fleet.ask(fleet.writer, prompt, 0)
    assert fleet.server.server.names(fleet.server.prefix)
    fleet.ask(fleet.reader, prompt, 688)


@pytest.mark.parametrize("length", [17, 700])
def test_a_hand_off_goes_through_s3(fleet, length):
    fleet.hand_off(random_prompt(length, "handed"))
    assert "loading from" not in fleet.reader.log.read_text()


def test_the_log_has_no_warning_and_no_secret(fleet):
    for server in fleet.writer, fleet.reader:
        assert not warnings(server)
        assert SECRET_KEY not in server.log.read_text()
