"""Engines that each have a near tier of their own, and share a far one."""

import json
import time
from urllib.parse import quote

import pytest

from kvconn.store.backends.file import FileStore
from kvconn.store.speeds import SLOW_IN_A_ROW
from tests.helpers.models import random_prompt
from tests.helpers.peers import until
from tests.helpers.store.engines import contents
from tests.helpers.store.places import PASSWORD
from tests.helpers.vllm.fleets import Fleet, warnings

pytest.importorskip("vllm")

from tests.helpers.vllm.rig import Rig
from tests.helpers.vllm.rig_kinds import KINDS, PLAIN

ONLY_PROMPTS = {"store_answers": False}


@pytest.fixture(scope="module")
def fleet(tmp_path_factory):
    """The writer gets its tiers as a list, and the reader as text."""
    with Fleet("redis", "llama", tmp_path_factory.mktemp("tiers")) as fleet:
        options = {"backend": "store", "timeout": 20, **ONLY_PROMPTS}
        writers = [f"file://{fleet.folder}/writer", fleet.server.url]
        readers = json.dumps([f"file://{fleet.folder}/reader", fleet.server.url])
        fleet.writer = fleet.start("writer", "kv_producer", store=writers, **options)
        fleet.reader = fleet.start("reader", "kv_consumer", store=readers, **options)
        fleet.writer.wait_ready()
        fleet.reader.wait_ready()
        yield fleet


def tier_bytes(server, tier, operation):
    return server.metric("kvconn_tier_bytes_total", f'operation="{operation}",tier="{tier}"')


@pytest.mark.engine
def test_a_hand_off_goes_through_the_far_tier(fleet):
    fleet.hand_off(random_prompt(700, "handed"))


@pytest.mark.engine
def test_a_far_hit_fills_the_near_tier_which_then_serves_alone(fleet):
    prompt = random_prompt(700, "far")
    fleet.ask(fleet.writer, prompt, 0)
    saved = contents(fleet.folder / "writer")
    until(lambda: fleet.server.admin.exists(*saved) == len(saved), 30)

    fleet.ask(fleet.reader, prompt, 688)
    from_far = tier_bytes(fleet.reader, 1, "load")
    assert from_far >= fleet.reader.metric("kvconn_bytes_total", 'operation="load"') > 0
    until(lambda: saved.items() <= contents(fleet.folder / "reader").items(), 30)

    fleet.server.stop()
    fleet.ask(fleet.reader, [*prompt, *random_prompt(100, "more")], 688)
    assert tier_bytes(fleet.reader, 0, "load") > 0
    assert tier_bytes(fleet.reader, 0, "copy") > 0
    assert tier_bytes(fleet.reader, 1, "load") == from_far
    assert [fleet.reader.metric("kvconn_tier_up", f'tier="{tier}"') for tier in (0, 1)] == [1, 0]
    assert warnings(fleet.reader) and all("redis://" in line for line in warnings(fleet.reader))


@pytest.mark.engine
def test_no_password_in_a_list_reaches_the_log(fleet):
    for server in fleet.writer, fleet.reader:
        log = server.log.read_text()
        assert "non-default args" in log
        assert PASSWORD not in log and quote(PASSWORD, safe="") not in log


@pytest.mark.parametrize(("name", "loads"), [("window", 1088), ("linear", 1056)])
def test_a_checkpoint_in_a_far_tier_follows_chunks_in_a_near_one(rig, tmp_path, name, loads):
    near = f"file://{tmp_path}/near"
    far = f"file://{tmp_path}/far"
    prompt = random_prompt(1200, name)
    for store, length in (near, 600), (far, 1100):
        writer = rig(KINDS[name], rig_class=with_store(store), **ONLY_PROMPTS)
        writer.decode(prompt[:length])
        writer.drain()
    reader = rig(KINDS[name], rig_class=with_store([near, far]), timeout=60)
    assert reader.decode(prompt) == loads
    counts = reader.worker.connector._worker.take_tier_counts()
    assert counts["bytes", 0, "load"] > 0 and counts["bytes", 1, "load"] > 0


def with_store(store):
    """Return a class of rigs that have this store, since the fixture would choose its own."""
    return lambda kind, folder, **options: Rig(kind, folder, store=store, **options)


@pytest.mark.slow
def test_an_engine_computes_what_its_store_is_too_slow_to_load(rig, monkeypatch):
    engine = rig(PLAIN, store=True, store_skip_slow=True, timeout=60, **ONLY_PROMPTS)
    prompt = random_prompt(600, "slow")
    began = time.monotonic()
    assert engine.decode(prompt) == 0
    delay = 2 * (time.monotonic() - began) + 0.6  # However busy the host was, computing wins.
    real_get = FileStore.get
    monkeypatch.setattr(FileStore, "get", lambda *args: time.sleep(delay) or real_get(*args))
    loaded = []
    for _ in range(SLOW_IN_A_ROW + 1):
        engine.clear_prefix_cache()
        loaded.append(engine.decode(prompt))
    assert loaded == [592] * SLOW_IN_A_ROW + [0]
