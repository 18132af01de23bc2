"""The file store under other shapes, faults and changes of weights. Its path has spaces."""

import fcntl
import json
import shutil
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import msgspec
import pytest
import zmq

from kvconn import cli
from tests.helpers.models import make_adapter, make_model, random_prompt
from tests.helpers.peers import until
from tests.helpers.store.engines import entry_files, flip, small_disk
from tests.helpers.vllm.fleets import Fleet, settle, warnings
from tests.helpers.vllm.pairs import Pair
from tests.helpers.vllm.servers import cpu_only

pytestmark = [pytest.mark.engine, cpu_only]


@pytest.fixture(scope="module")
def fleet(tmp_path_factory):
    """The writer has a tiny cache, LoRA and events. The reader has TP 2 and another block size."""
    folder = tmp_path_factory.mktemp("file")
    events = {"enable_kv_cache_events": True, "publisher": "zmq"}
    events["endpoint"] = f"ipc://{folder}/events"
    with Fleet("file", "llama", folder) as fleet:
        shutil.copytree(folder / "model", folder / "copy")
        fleet.root = Path(fleet.options["store"].removeprefix("file://"))
        fleet.writer = fleet.start(
            "writer",
            "kv_both",
            "--num-gpu-blocks-override=140",
            "--enable-lora",
            f"--kv-events-config={json.dumps(events)}",
            model="copy",
            env={"VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1"},
            ring_size="64KiB",
            timeout=60,
        )
        fleet.reader = fleet.start(
            "a reader",
            "kv_both",
            "-tp=2",
            "--block-size=32",
            env={"VLLM_KV_CACHE_LAYOUT": "LBHNC", "PYTHONHASHSEED": "7"},
        )
        fleet.writer.wait_ready()
        fleet.reader.wait_ready()
        yield fleet


@contextmanager
def writes_held(fleet):
    """Hold the store's lock, so that each write stops with its temporary file on the disk."""
    with open(fleet.root / "kvconn-store/tally", "a") as usage:
        fcntl.flock(usage, fcntl.LOCK_EX)
        yield


def verify(fleet):
    return cli.main(["store", "verify", fleet.options["store"]]) == 0


def test_another_tp_block_size_and_layout(fleet):
    for first, second in (fleet.writer, fleet.reader), (fleet.reader, fleet.writer):
        prompt = random_prompt(600, first.url)
        fleet.ask(first, prompt, 0)
        fleet.ask(second, prompt, 592)


def test_beside_a_direct_hand_off(fleet):
    prompt = random_prompt(400, "beside")
    fleet.hand_off(prompt, loads=400)
    assert "over shm-ring" in fleet.reader.log.read_text()
    settle(fleet.reader)
    settle(fleet.writer)
    pair = Pair(fleet.reference, fleet.writer, fleet.reader)
    pair.decode(prompt, {"do_remote_prefill": True, "kvconn_ticket": "mangled"}, 399)
    pair.decode(other := prompt[::-1], {"do_remote_prefill": True, "kvconn_ticket": "store.x"}, 0)
    settle(fleet.reader)
    fleet.ask(fleet.writer, other, 399)


def test_each_turn_loads_the_answers_before_it_on_another_engine(fleet):
    """The first turn is a direct hand-off, in which the prefiller gives the first token."""
    prompt = random_prompt(230, "turns")
    before = fleet.reader.loaded_tokens()
    second_turn = fleet.converse(fleet.reader, prompt, 60, fleet.writer.prefill(prompt))
    assert fleet.reader.loaded_tokens() - before == 230
    settle(fleet.writer)
    fleet.ask(fleet.writer, second_turn, 288)
    third_turn = fleet.converse(fleet.writer, second_turn, 42)  # Its last token is the 352nd.
    fleet.ask(fleet.reader, third_turn, 336)


def test_two_writers_of_the_same_prompts(fleet):
    servers = (fleet.writer, fleet.reader)
    before = len(entry_files(fleet.root))
    prompts = [random_prompt(513, f"both {i}") for i in range(4)]
    with ThreadPoolExecutor(2) as pool:
        for prompt in prompts:
            list(pool.map(lambda server, prompt=prompt: server.decode(prompt, None), servers))
    settle(fleet.reader)
    settle(fleet.writer)
    assert len(entry_files(fleet.root)) - before == 4 * 2 * 2 and verify(fleet)
    for prompt, server in zip(prompts, servers * 2, strict=True):
        fleet.ask(server, prompt, 512)


def test_damage_is_a_miss_under_vllms_default_policy(fleet):
    prompt = random_prompt(769, "damaged")
    fleet.ask(fleet.writer, prompt, 0)
    flip(entry_files(fleet.root)[-3], 5000)  # of one head in the second chunk
    pair = Pair(fleet.reference, fleet.writer, fleet.reader)
    pair.judge(prompt, fleet.reader.decode(prompt, None))
    settle(fleet.reader)
    (warning,) = warnings(fleet.reader)
    assert "damaged" in warning and verify(fleet)
    fleet.ask(fleet.writer, prompt, 768)


def test_a_full_disk(fleet):
    prompt = random_prompt(300, "full")
    with small_disk(fleet.root, "1m") as disk:
        (disk / "filler").write_bytes(bytes(1 << 20))
        for _ in range(3):
            fleet.ask(fleet.writer, prompt, 0)
        (warning,) = warnings(fleet.writer)
        assert "disk is full" in warning
        (disk / "filler").unlink()
        for i in range(8):  # three times what fits
            fleet.ask(fleet.writer, prompt := random_prompt(400, f"full {i}"), 0)
        fleet.ask(fleet.reader, prompt, 399)


def test_blocks_under_a_save_survive_preemption_and_reuse(fleet):
    prompts = [random_prompt(500, f"preempted {i}") for i in range(4)]  # they leave 11 blocks
    with ThreadPoolExecutor(4) as pool, writes_held(fleet):
        fleet.writer.complete(held := random_prompt(513, "held"), 1)
        running = [pool.submit(fleet.writer.complete, prompt, 100) for prompt in prompts]
        assert all(future.result() for future in running)
        assert fleet.writer.metric("num_preemptions_total") > 0 and fleet.writer.holds_blocks()
    settle(fleet.writer)
    fleet.ask(fleet.reader, held, 512)
    for prompt in prompts:
        Pair(fleet.reference, None, None).judge(prompt, fleet.reader.decode(prompt, None))


def test_events_name_vllms_own_hashes(fleet):
    from vllm.distributed.kv_events import BlockRemoved, BlockStored, KVEventBatch

    events = []
    prompt = random_prompt(300, "events")

    def received(kind, medium):
        while socket.poll(0):
            events.extend(
                msgspec.msgpack.decode(socket.recv_multipart()[-1], type=KVEventBatch).events
            )
        chosen = [e for e in events if isinstance(e, kind) and e.medium == medium]
        return [block for event in chosen for block in event.block_hashes]

    with zmq.Context() as context, context.socket(zmq.SUB) as socket:
        socket.subscribe("")
        socket.connect(f"ipc://{fleet.folder}/events")
        until(
            lambda: (
                fleet.writer.decode([1, 2], None) and not settle(fleet.writer) and socket.poll(50)
            )
        )
        fleet.ask(fleet.writer, prompt, 0)
        until(lambda: len(received(BlockStored, "STORAGE")) == 18)
        assert received(BlockStored, "STORAGE") == received(BlockStored, "GPU")[:18]
        for file in entry_files(fleet.root)[-4:-2]:
            file.unlink()
        fleet.ask(fleet.writer, prompt, 256)
        until(lambda: received(BlockRemoved, "STORAGE") == received(BlockStored, "GPU")[16:18])


def test_an_adapter_is_known_by_its_content(fleet):
    prompt = random_prompt(64, "adapters")

    def ask(name, folder, seed, loads):
        merged = make_adapter(fleet.reference, fleet.folder / folder, seed)
        path = fleet.folder / folder
        body = {"lora_name": name, "lora_path": str(path), "load_inplace": True}
        fleet.writer.call("/v1/load_lora_adapter", body)
        fleet.ask(fleet.writer, prompt, loads, merged, model=name)

    fleet.ask(fleet.writer, prompt, 0)
    ask("a", "first", 1, 0)
    ask("b", "second", 2, 0)
    ask("c", "the first again", 1, 63)
    ask("a", "third", 3, 0)
    shutil.rmtree(fleet.folder / "second")
    ask("b", "second", 4, 0)
    fleet.ask(fleet.writer, prompt, 63)


def test_nothing_stale_is_served_after_a_weight_update(fleet):
    old = random_prompt(300, "old")
    new = random_prompt(300, "new")
    fleet.ask(fleet.writer, old, 0)
    updated = make_model("llama", fleet.folder / "copy", seed=1)
    fleet.writer.call("/collective_rpc", {"method": "reload_weights"})
    assert "true" in fleet.writer.call("/reset_prefix_cache?reset_external=true", {})
    for prompt, loads in (old, 0), (new, 0), (old, 288):
        fleet.ask(fleet.writer, prompt, loads, updated)
    fleet.ask(fleet.reader, new, 0)
    fleet.ask(fleet.reader, old, 288)


def test_an_updated_prefiller_cannot_reach_the_store_through_a_decoder(fleet):
    assert "true" in fleet.writer.call("/reset_prefix_cache?reset_external=true", {})
    pair = Pair(fleet.reference, fleet.writer, fleet.reader)
    prompt = random_prompt(300, "through")
    params = fleet.writer.prefill(prompt)
    pair.decode(prompt, params, 0)
    assert "times and this one 0, so their weights may differ" in fleet.reader.log.read_text()
    prompt = prompt[::-1]
    pair.decode(prompt, fleet.writer.prefill(prompt) | {"kvconn_resets": 0}, 0)
    pair.wait_free()


def test_a_writer_that_is_killed_in_mid_write(fleet):
    whole = random_prompt(300, "whole")
    torn = random_prompt(300, "torn")
    fleet.ask(fleet.reader, whole, 0)
    with writes_held(fleet):
        fleet.reader.complete(torn, 1)
        unfinished = until(lambda: [f for f in fleet.root.glob("*/*.part-*") if f.stat().st_size])
        fleet.reader.stop()
    assert all(file.exists() for file in unfinished) and verify(fleet)
    successor = fleet.start("successor", "kv_both").wait_ready()
    fleet.ask(successor, whole, 288)
    fleet.ask(successor, torn, 0)
    fleet.ask(successor, torn, 288)
    assert not list(fleet.root.glob("*/*.part-*"))


@pytest.fixture(scope="module")
def relay(fleet):
    return fleet.start("relay", "kv_both", "-pp=2", backend="store").wait_ready()


@pytest.mark.parametrize("length", [1, 40])
def test_a_request_that_asks_for_both_roles(fleet, relay, length):
    params = {"do_remote_prefill": True, "do_remote_decode": True, "kvconn_ticket": "x"}
    prompt = random_prompt(length, "both roles")
    params = relay.complete(prompt, 1, kv_transfer_params=params)["kv_transfer_params"]
    settle(relay)
    Pair(fleet.reference, relay, relay).decode(prompt, params, length - 1)


def test_an_answer_is_saved_under_pipeline_parallelism(fleet, relay):
    fleet.ask(relay, fleet.converse(relay, random_prompt(240, "stages"), 40), 272)


def test_the_tries_of_one_reset_count_once(fleet, relay):
    reset = "/reset_prefix_cache?reset_external=true"
    prompt = random_prompt(300, "tries")
    with writes_held(fleet):
        relay.complete(prompt, 1)
        assert "false" in relay.call(reset, {}) and "false" in relay.call(reset, {})
    until(lambda: "true" in relay.call(reset, {}))
    assert relay.prefill(prompt)["kvconn_resets"] == 1
