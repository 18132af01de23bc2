"""vLLM's routes that do not hand off, through a real proxy in front of real engines."""

import json
import urllib.error
import urllib.request
from types import SimpleNamespace

import pytest

from kvconn.proxy import control, passthrough
from kvconn.proxy.apis import APIS
from tests.helpers.models import make_adapter, random_prompt, words
from tests.helpers.peers import until
from tests.helpers.vllm.fleets import Fleet
from tests.helpers.vllm.pairs import Pair
from tests.helpers.vllm.proxies import Proxy
from tests.helpers.vllm.servers import cpu_only

pytestmark = [pytest.mark.engine, cpu_only]

PAGE = "https://chat.example"
ADMIN_KEY = "the key of the admin"
TEXT = words(random_prompt(40, "other routes"))
CHAT = [{"role": "user", "content": TEXT}]
GREEDY = {"max_tokens": 8, "temperature": 0}
# These need arguments that differ between engines, or describe one engine's sockets.
FOR_ONE_ENGINE = ("weight", "elastic", "/checkpoint/", "fault_tolerance", "world", "kv_event")
LEFT_OUT = (*FOR_ONE_ENGINE, "/adapters")  # The last is SageMaker's name for loading an adapter.


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    folder = tmp_path_factory.mktemp("other-routes")
    flags = ["--no-skip-tokenizer-init", "--enable-lora", "--enable-scale-out"]
    flags.append(f"--allowed-origins={json.dumps([PAGE])}")
    env = {"VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1"}
    (folder / "key").write_text(ADMIN_KEY)
    with Fleet(None, "llama", folder) as fleet:
        prefiller = fleet.start("prefiller", "kv_producer", *flags, env=env)
        decoder = fleet.start("decoder", "kv_consumer", *flags, env=env)
        pair = fleet.pair(prefiller, decoder)
        proxy_flags = "--control-routes", f"--admin-key-file={folder / 'key'}"
        with Proxy(folder / "proxy.log", [prefiller], [decoder], *proxy_flags) as proxy:
            proxy.wait_healthy(1, 1)
            yield SimpleNamespace(folder=folder, pair=pair, proxy=proxy)


@pytest.fixture
def admin(site, monkeypatch):
    monkeypatch.setitem(site.proxy.headers, control.KEY_HEADER, ADMIN_KEY)
    return site.proxy


def answer(server, path, body):
    """Return the status and the JSON of a reply, less the fields that differ every time."""
    reply = server.try_call(path, 90, None if body is None else json.dumps(body).encode())
    content = json.loads(reply.content)
    for name in "id", "request_id", "created":
        content.pop(name, None)
    return reply.status, content


@pytest.mark.parametrize(
    ("path", "body", "status"),
    [
        ("/version", None, 200),
        ("/tokenize", {"prompt": TEXT}, 200),
        ("/tokenize", {"prompt": 5}, 400),
        ("/detokenize", {"tokens": [5, 6]}, 200),
        ("/v1/messages/count_tokens", {"model": "m", "messages": CHAT}, 200),
        ("/v1/chat/completions/batch", {"messages": [CHAT, CHAT], **GREEDY}, 200),
        ("/inference/v1/generate", {"token_ids": [5, 6, 7], "sampling_params": GREEDY}, 200),
        ("/invocations", {"prompt": TEXT, **GREEDY}, 200),
        ("/v1/embeddings", {"input": TEXT}, 404),
    ],
)
def test_a_client_gets_what_the_decoder_would_give_it(site, path, body, status):
    direct = answer(site.pair.decoder, path, body)
    assert direct[0] == status
    assert answer(site.proxy, path, body) == direct


def test_every_route_of_vllm_is_served_or_known_to_be_left_out(site):
    served = {*APIS, *passthrough.GET_PATHS, *passthrough.POST_PATHS, *passthrough.GENERATING_PATHS}
    served |= {*control.PROFILER_PATHS, *control.POST_PATHS, *control.GET_PATHS}
    served |= {"/health", "/ping", "/metrics"}
    paths = json.loads(site.proxy.call("/openapi.json"))["paths"]
    assert "/tokenize" in paths
    others = {path for path in paths.keys() - served if not path.startswith("/v1/responses/")}
    assert not {path for path in others if not any(part in path for part in LEFT_OUT)}


def test_the_engines_decide_which_pages_may_call(site):
    def allowed_page(method, page, data=None):
        headers = {"Origin": page, "Content-Type": "application/json"}
        if method == "OPTIONS":
            headers["Access-Control-Request-Method"] = "POST"
        url = f"{site.proxy.url}/v1/completions"
        request = urllib.request.Request(url, data, headers, method=method)
        try:
            with urllib.request.urlopen(request) as reply:
                return reply.headers["Access-Control-Allow-Origin"]
        except urllib.error.HTTPError as error:
            return error.headers["Access-Control-Allow-Origin"]

    assert allowed_page("OPTIONS", PAGE) == PAGE
    assert allowed_page("POST", PAGE, json.dumps({"prompt": TEXT, **GREEDY}).encode()) == PAGE
    assert allowed_page("OPTIONS", "https://other.example") is None


def test_an_adapter_that_is_loaded_through_the_proxy_hands_off(site, admin):
    pair = site.pair
    tuned = make_adapter(pair.reference, site.folder / "adapter", 1)
    load = {"lora_name": "tuned", "lora_path": str(site.folder / "adapter")}
    assert "added successfully" in admin.call("/v1/load_lora_adapter", load)

    prompt = random_prompt(100, "adapter")
    loaded = pair.decoder.loaded_tokens()
    reply = admin.complete(prompt, 12, model="tuned")
    Pair(tuned, pair.prefiller, pair.decoder).judge(prompt, reply["choices"][0]["token_ids"])
    until(lambda: pair.decoder.loaded_tokens() - loaded >= len(prompt) - 1)

    admin.call("/v1/unload_lora_adapter", {"lora_name": "tuned"})
    for engine in pair.prefiller, pair.decoder:
        assert "tuned" not in engine.call("/v1/models")


def test_a_pause_reaches_both_engines_and_needs_the_key(site, admin):
    engines = site.pair.prefiller, site.pair.decoder
    admin.call("/pause", {})
    try:
        assert all(json.loads(engine.call("/is_paused"))["is_paused"] for engine in engines)
        assert admin.call("/is_paused") == engines[0].call("/is_paused")
    finally:
        admin.call("/resume", {})
    admin.headers[control.KEY_HEADER] = "another key"
    assert admin.try_call("/pause", 90, b"{}").status == 401
    assert not any(json.loads(engine.call("/is_paused"))["is_paused"] for engine in engines)
