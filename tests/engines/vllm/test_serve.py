"""`kvconn serve` as a user runs it: SmolLM2 on a CPU, and a seeded model on a GPU."""

import gzip
import itertools
import json
import os
import re
import signal
import ssl
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from types import SimpleNamespace

import openai
import psutil
import pytest

from examples import chat
from kvconn.cli.vllm_process import Client
from tests.helpers.models import make_model, random_prompt, save_tokenizer, words
from tests.helpers.peers import until
from tests.helpers.store.redis_servers import make_certificates
from tests.helpers.vllm.servers import ENVIRONMENT, FIXED_CACHE, FLAGS, GPU

pytestmark = [pytest.mark.engine, pytest.mark.network]

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
API_KEY = "unused"  # The example sends this one.
ADMIN_KEY = "the key of those who run the fleet"


class Launch(ExitStack):
    def __init__(self, folder, *arguments):
        super().__init__()
        self.folder = folder
        self.output = folder / "output"
        command = [sys.executable, "-m", "kvconn", "serve", *arguments, "--port=0", *FLAGS]
        self.process = subprocess.Popen(
            [*command, f"--logs={folder}"],
            env=os.environ | ENVIRONMENT | {"VLLM_NO_USAGE_STATS": "1"},
            stdout=subprocess.PIPE,
            stderr=self.enter_context(self.output.open("w")),
            text=True,
        )
        self.descendants = []
        self.enter_context(self.process)
        self.callback(self._end)

    def wait_ready(self):
        self.url = self.process.stdout.readline().strip()
        assert self.url, self.output.read_text()
        self.find_children()
        return self

    def find_children(self):
        self.descendants += psutil.Process(self.process.pid).children(recursive=True)
        found = re.findall(r"(\S+): starting .*at (\S+), pid (\d+)", self.output.read_text())
        self.engines = {name: Client(url) for name, url, _ in found if name != "proxy"}
        self.pids = {name: int(pid) for name, _, pid in found}

    def left(self):
        return [
            p for p in self.descendants if p.is_running() and p.status() != psutil.STATUS_ZOMBIE
        ]

    def total(self, role, *metric):
        count = 0
        for name, engine in self.engines.items():
            with suppress(OSError, ValueError):  # it is dead, or has no such series yet
                count += engine.metric(*metric) * name.startswith(role)
        return count

    def _end(self):
        self.process.kill()
        for process in self.left():
            process.kill()


@pytest.fixture(scope="module")
def fleet(tmp_path_factory):
    folder = tmp_path_factory.mktemp("serve")
    model = SMOL
    memory = FIXED_CACHE
    if GPU:  # whose host may have no hub
        make_model("llama", model := folder / "model", GPU)
        save_tokenizer(model)
        memory = [FIXED_CACHE[0], "--gpu-memory-utilization=0.2"]
    make_certificates(folder)
    (folder / "admin-key").write_text(ADMIN_KEY)
    (folder / "config.yaml").write_text(
        f"""
        model: {model}
        served-model-name: [m]
        api-key: {API_KEY}
        ssl-certfile: {folder}/certificate.pem
        ssl-keyfile: {folder}/key.pem
        """
    )
    flags = [f"--config={folder}/config.yaml", "--prefillers=2", "--decoders=2", *memory]
    flags += ["--restart", "--shutdown-timeout=300", f"--admin-key-file={folder}/admin-key"]
    flags += [f"--profile={folder}/traces", "--decode-flags=--distributed-executor-backend=mp"]
    with Launch(folder, *flags, f"--store=file://{folder}/store") as launch:
        launch.tls = ssl.create_default_context(cafile=folder / "certificate.pem")
        yield launch.wait_ready()


def client_of(fleet, api_key=API_KEY):
    transport = openai.DefaultHttpxClient(trust_env=False, verify=fleet.tls)
    return openai.OpenAI(base_url=fleet.url, api_key=api_key, max_retries=0, http_client=transport)


def ask(fleet, seed, api_key=API_KEY):
    text = words(random_prompt(30, seed)) if GPU else f"{seed}. What is the capital of France?"
    with client_of(fleet, api_key) as ai:
        *chunks, last = ai.chat.completions.create(
            model="m",
            messages=[{"role": "user", "content": text}],
            max_tokens=8,
            temperature=0,
            stream=True,
            stream_options={"include_usage": True},
        )
    answer = "".join(chunk.choices[0].delta.content or "" for chunk in chunks)
    assert len(chunks) > 2 and (answer if GPU else "Paris" in answer)
    return SimpleNamespace(id=last.id, tokens=last.usage.prompt_tokens)


def test_a_streamed_chat_is_handed_off(fleet):
    fleet.first = ask(fleet, 0)
    loaded = "prompt_tokens_by_source_total", "external_kv_transfer"
    until(lambda: fleet.total("decoder", *loaded) == fleet.first.tokens)
    assert fleet.total("decoder", "kvconn_hit_tokens_total", "peer") == fleet.first.tokens
    until(lambda: fleet.total("prefiller", "kvconn_bytes_total", 'operation="save"'))
    assert fleet.total("prefiller", "kvconn_lookups_total") == 1


def test_the_front_door_has_tls_and_the_api_key(fleet):
    assert fleet.url.startswith("https://")
    with pytest.raises(openai.AuthenticationError):
        ask(fleet, 0, api_key="wrong")


def test_the_example(fleet, capsys, monkeypatch):
    monkeypatch.setenv("SSL_CERT_FILE", str(fleet.folder / "certificate.pem"))
    before = fleet.total("decoder", "kvconn_hits_total")
    chat.main(fleet.url, words(range(5, 40)) if GPU else "Name the capital of Japan.")
    assert capsys.readouterr().out.strip()
    until(lambda: fleet.total("decoder", "kvconn_hits_total") == before + 1)


def test_no_new_request_is_lost_when_one_engine_of_each_kind_is_killed(fleet):
    # Or the traces would die with their engines.
    proxy = Client(fleet.url.removesuffix("/v1"), fleet.tls)
    proxy.headers["X-Kvconn-Admin-Key"] = ADMIN_KEY
    proxy.call("/stop_profile", {}, 300)
    before = fleet.engines["decoder-1"].loaded_tokens()
    for name in "prefiller-0", "decoder-0":
        os.kill(fleet.pids[name], signal.SIGKILL)
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(lambda seed: ask(fleet, seed), range(1, 7)))
    assert fleet.engines["decoder-1"].loaded_tokens() > before
    until(lambda: fleet.output.read_text().count("has stopped: it got signal 9") == 2)


def test_the_killed_engines_and_a_killed_proxy_start_again_and_hand_off(fleet):
    os.kill(fleet.pids["proxy"], signal.SIGKILL)
    names = "prefiller-0", "decoder-0", "proxy"
    until(lambda: all(fleet.output.read_text().count(f"{n}: ready") == 2 for n in names), 500)
    killed_groups = {fleet.pids[name] for name in names}
    assert not killed_groups & {os.getpgid(process.pid) for process in fleet.left()}
    fleet.find_children()

    seeds = itertools.count(10)

    def both_have_handed_off():
        with ThreadPoolExecutor(2) as pool:
            list(pool.map(lambda seed: ask(fleet, seed), [next(seeds), next(seeds)]))
        loaded = fleet.total("decoder-0", "kvconn_hit_tokens_total", "peer")
        return loaded and fleet.total("prefiller-0", "kvconn_lookups_total")

    until(both_have_handed_off, 120)
    assert not fleet.total("decoder-0", "kvconn_failures_total")


def test_ctrl_c_finishes_a_stream_and_leaves_one_trace_and_no_process(fleet):
    with client_of(fleet) as ai:
        stream = ai.completions.create(
            model="m",
            prompt=list(range(5, 40)),
            max_tokens=64,
            stream=True,
            stream_options={"include_usage": True},
            extra_body={"ignore_eos": True},
        )
        next(stream)
        fleet.process.send_signal(signal.SIGINT)
        *_, last = stream
    assert last.usage.completion_tokens == 64
    assert fleet.process.wait(300) == 0, fleet.output.read_text()
    until(lambda: not fleet.left())
    (merged,) = fleet.folder.glob("traces/*/merged.json.gz")
    assert str(merged) in fleet.output.read_text()
    events = json.loads(gzip.decompress(merged.read_bytes()))["traceEvents"]

    def first(name):
        named = (e for e in events if e["ph"] == "X" and e["name"].split(" ")[0] == name)
        return min(named, key=lambda event: event["ts"])

    # These come from three processes, and from two ways of telling the time.
    prefill, lease, load, copy = map(first, ("prefill", "lease", "load", "kvconn.copy"))
    assert prefill["ts"] < lease["ts"] < load["ts"] < copy["ts"] < load["ts"] + load["dur"]
    assert copy["ts"] + copy["dur"] < lease["ts"] + lease["dur"]
    assert all(fleet.first.id in json.dumps(event) for event in (prefill, load, copy))
    for name in "lookup", "offer", "claim", "wait", "confirm", "release", "save":
        assert first(f"kvconn.{name}")["dur"] >= 0
    arrow = [e["ts"] for e in events if e["name"] == "hand-off"][:2]
    assert arrow == [lease["ts"], load["ts"]]
    assert any(event.get("cat") == "kernel" for event in events) == GPU


def test_an_engine_that_fails_is_reported_by_its_cause(tmp_path):
    make_model("llama", tmp_path / "model")
    flags = "--skip-tokenizer-init", *FIXED_CACHE, "--decode-flags=--max-model-len=9999999"
    with Launch(tmp_path, str(tmp_path / "model"), *flags) as launch:
        until(lambda: "decoder-0: starting" in launch.output.read_text(), 60)
        launch.descendants = psutil.Process(launch.process.pid).children(recursive=True)
        assert launch.process.wait(300) == 1 and launch.descendants
        until(lambda: not launch.left())
    assert re.search(r"decoder-0 has stopped: .*max_model_len", launch.output.read_text())
