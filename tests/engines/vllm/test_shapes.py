"""Engines of different shapes, and on different hosts, over tcp."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest

from tests.helpers.hosts import two_hosts
from tests.helpers.models import make_model, random_prompt
from tests.helpers.peers import until
from tests.helpers.vllm.pairs import Pair
from tests.helpers.vllm.servers import FIXED_CACHE, GPU, Server

pytestmark = [pytest.mark.engine, pytest.mark.skipif(GPU, reason="each rank would need a GPU")]

SMALL = "--num-gpu-blocks-override=300"  # room for two of the longest prompts
# The Llama has two KV heads, so four ranks hold two copies of each.
SHAPES = {
    "plain": ("llama", [SMALL], "LBNHC"),
    "tp2-block32": ("llama", ["-tp=2", "--block-size=32"], "LBHNC"),
    "pp2": ("llama", ["-pp=2", SMALL], "LHBNC"),
    "tp4-block8": ("llama", ["-tp=4", "--block-size=8"], "BLNHC"),
    "dp2": ("llama", ["-dp=2", "--api-server-count=1"], "BHLNC"),
    "mla": ("deepseek_v3", [], None),
    "mla-tp2": ("deepseek_v3", ["-tp=2"], None),
}
PAIRS = [
    ("mla", "mla-tp2"),
    ("plain", "tp4-block8"),
    ("plain", "pp2"),
    ("pp2", "tp2-block32"),
    ("plain", "tp2-block32"),
]


@pytest.fixture(scope="module")
def pair_of(tmp_path_factory):
    """Each engine starts when it is first wanted, and serves in both roles."""
    folder = tmp_path_factory.mktemp("shapes")
    models = {}
    servers = {}

    def start(name):
        kind, flags, layout = SHAPES[name]
        if kind not in models:
            models[kind] = make_model(kind, folder / kind)
        if name not in servers:
            servers[name] = Server(
                folder / kind,
                folder / f"{name}.log",
                "kv_both",
                [*FIXED_CACHE, *flags],
                {"VLLM_KV_CACHE_LAYOUT": layout} if layout else {},
                kv_connector_extra_config={"backend": "tcp", "timeout": 2},
                kv_load_failure_policy="recompute",
            )
            stack.callback(servers[name].stop)
        return servers[name]

    def pair_of(*names):
        for name in servers.keys() - {"plain", *names}:  # all at once take too much memory
            servers.pop(name).stop()
        started = [start(name) for name in names]
        return Pair(models[SHAPES[names[0]][0]], *(server.wait_ready() for server in started))

    with ExitStack() as stack:
        yield pair_of


@pytest.mark.parametrize("names", [n[::way] for n in PAIRS for way in (1, -1)], ids=" to ".join)
def test_hand_off(pair_of, names):
    pair = pair_of(*names)
    for length in 2, 17, 33, 300:
        pair.hand_off(random_prompt(length, names))
    prompt = random_prompt(200, names)
    pair.hand_off(prompt[:65])
    pair.hand_off(prompt, loads=200 - 64)
    pair.wait_free()
    assert pair.backends() == {"tcp"}
    for name, server in zip(names, (pair.prefiller, pair.decoder), strict=True):
        assert f"{SHAPES[name][2] or ''} KV cache layout" in server.log.read_text()


def test_a_load_that_fails_halfway_is_recomputed(pair_of):
    pair = pair_of("tp2-block32", "plain")
    prompt = random_prompt(100, "halfway")
    params = pair.prefiller.prefill(prompt)
    with pair.prefiller.worker_frozen():
        pair.judge(prompt, pair.decoder.decode(prompt, params))
    assert "failed: the prefiller at" in pair.decoder.log.read_text()
    pair.wait_free()
    pair.hand_off(random_prompt(100, "thawed"))


def test_a_request_aborted_during_its_load_frees_both_sides(pair_of):
    pair = pair_of("tp2-block32", "plain")
    prompt = random_prompt(100, "aborted")
    params = pair.prefiller.prefill(prompt)
    failures = pair.decoder.log.read_text().count("failed:")
    with pair.prefiller.worker_frozen():
        with pytest.raises(TimeoutError):
            pair.decoder.decode(prompt, params, timeout=0.7)
        until(lambda: pair.decoder.log.read_text().count("failed:") > failures)
    pair.wait_free()
    pair.hand_off(prompt)  # nothing of the broken load was cached


def test_engines_that_are_full_of_each_others_blocks_do_not_deadlock(pair_of):
    pair = pair_of("plain", "pp2")
    servers = pair.prefiller, pair.decoder
    prompts = [[random_prompt(2000, f"full {i} {side}") for i in range(2)] for side in (0, 1)]
    work = [
        (servers[1 - side], prompt, servers[side].prefill(prompt))
        for side in (0, 1)
        for prompt in prompts[side]
    ]
    with ThreadPoolExecutor(len(work)) as pool:
        outputs = list(pool.map(lambda args: Server.decode(*args), work))
    for (_, prompt, _), output in zip(work, outputs, strict=True):
        pair.judge(prompt, output)
    assert any("held for other engines" in server.log.read_text() for server in servers)
    pair.wait_free()


def test_data_parallel_engines_need_no_ports(pair_of):
    pairs = pair_of("dp2", "plain"), pair_of("plain", "dp2")
    for rank in "01":
        pairs[0].prefiller.headers = {"X-data-parallel-rank": rank}
        for number, pair in enumerate(pairs):
            pair.hand_off(random_prompt(40, f"dp {rank} {number}"))
            pair.wait_free()
        label = f'engine="{rank}",model_name="m",source="external_kv_transfer"'
        assert pairs[1].decoder.metric("prompt_tokens_by_source_total", label) == 40


def test_every_prompt_of_a_call_loads_with_data_parallelism_on_both_sides(pair_of):
    pair = pair_of("dp2", "dp2")
    engine = pair.prefiller
    engine.headers = {}

    def loaded_tokens():
        source = 'model_name="m",source="external_kv_transfer"'
        labels = [f'engine="{rank}",{source}' for rank in "01"]
        return sum(engine.metric("prompt_tokens_by_source_total", label) for label in labels)

    # These prompts are shorter than a block, so the engine's own prefix cache has none of them.
    batch = [random_prompt(12, f"dp call {number}") for number in range(4)]
    before = loaded_tokens()
    reply = engine.complete(batch, 12, kv_transfer_params=engine.prefill(batch))
    for choice in reply["choices"]:
        pair.judge(batch[choice["index"]], choice["token_ids"])
    until(lambda: loaded_tokens() - before == 4 * 12)
    pair.wait_free()


@pytest.mark.parametrize("options", [{}, {"encrypt": True}], ids=["clear", "encrypted"])
def test_across_two_hosts_with_only_a_host_and_a_secret(tmp_path, options):
    reference = make_model("llama", tmp_path / "model")
    with two_hosts() as hosts, ExitStack() as stack:
        servers = []
        for host, role, ending in zip(hosts, ("producer", "consumer"), ("", "\r\n"), strict=True):
            server = Server(
                tmp_path / "model",
                tmp_path / f"{role}.log",
                f"kv_{role}",
                env={"KVCONN_SECRET": "what the two hosts share" + ending},
                place=host.entered,
                kv_connector_extra_config={"host": host.address} | options,
            )
            stack.callback(server.stop)
            servers.append(server)
        pair = Pair(reference, *(server.wait_ready() for server in servers))
        for length in 17, 700:
            pair.hand_off(random_prompt(length, "hosts"))
        pair.wait_free()
    assert pair.backends() == {"tcp"}
    log = pair.decoder.log.read_text()
    assert "not shm: the prefiller is on another host" in log
    assert ("encrypted with TLS 1.3" in log) == bool(options)
