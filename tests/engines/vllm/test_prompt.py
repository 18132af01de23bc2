"""What a request puts into a ticket and into a store's keys."""

import hashlib
from contextlib import closing

import pytest

pytest.importorskip("vllm")

import torch
from vllm import PoolingParams, SamplingParams
from vllm.lora.request import LoRARequest
from vllm.multimodal.inputs import MultiModalFeatureSpec, PlaceholderRange
from vllm.v1.request import Request

from kvconn.engines.vllm import compat
from kvconn.engines.vllm.inputs import CATALOG, input_defaults
from kvconn.engines.vllm.prompt import Prompt, PromptRules
from kvconn.handoff.protocol.tickets import prompt_digest
from kvconn.store.keys import HashChain, root_hash
from tests.helpers.models import write_adapter
from tests.helpers.vllm.configs import engine_config, write_model
from tests.helpers.vllm.rig import HASHED_MEDIA

TOKENS = list(range(600))
RED = "content:" + "a" * 64
BLUE = "content:" + "b" * 64
CLASSES = [
    Request,
    SamplingParams,
    PoolingParams,
    LoRARequest,
    MultiModalFeatureSpec,
    PlaceholderRange,
]


@pytest.fixture(scope="module")
def config(tmp_path_factory):
    return engine_config(write_model(tmp_path_factory.mktemp("model")))


@pytest.fixture
def rules(config, monkeypatch):
    monkeypatch.setenv("VLLM_ALLOW_RUNTIME_LORA_UPDATING", "1")
    with closing(PromptRules(config)) as rules:
        yield rules


def request(sampling=None, pooling=None, **fields):
    return Request("r", TOKENS, sampling or SamplingParams(), pooling, **HASHED_MEDIA | fields)


def image(name):
    place = PlaceholderRange(offset=300, length=20)
    return [MultiModalFeatureSpec(None, "image", name, place)]


def chunk_hashes(rules, request):
    inputs = Prompt(request, rules).store_inputs()
    root = root_hash(b"model", "", b"", inputs.context)
    return HashChain(root, inputs.tokens, inputs.extra_keys, 0).prefix(600).hashes


def digests(rules, request):
    """Return short forms of the prompt's digest in a ticket, and of its last chunk's hash."""
    ticket = prompt_digest(*Prompt(request, rules).ticket_inputs(0))
    return ticket.hex()[:16], hashlib.sha256(chunk_hashes(rules, request)[-1]).hexdigest()[:16]


def test_every_input_of_vllm_is_listed_and_no_other():
    inputs = {f"{cls.__name__}.{field}" for cls in CLASSES for field in input_defaults(cls)}
    assert CATALOG.unlisted(inputs) == [], "say in inputs.toml whether each can change the KV"
    if not compat.older_than(compat.NEWEST):
        assert {name for name in CATALOG.kinds if not name.startswith("extra_args.")} == inputs


def test_tickets_and_keys_stay_as_they_were_released(rules, tmp_path):
    adapter = LoRARequest("a", 1, write_adapter(tmp_path, 1))
    requests = [
        request(),
        request(lora_request=adapter),
        request(mm_features=image(RED), cache_salt="salt"),
        request(prompt_embeds=torch.ones(600, 2)),
    ]
    assert [digests(rules, each) for each in requests] == [
        ("c9328681925e7216", "5a071ce8f3f12ca1"),
        ("49c98c0ddbfbd7b7", "df8d4400b5be8b2f"),
        ("144cefa3b7e0e6bb", "02573c20c7419fa7"),
        ("24c427ec4f02d942", "2925ee5a3a519aa0"),
    ]


def test_harmless_inputs_change_nothing(rules):
    sampling = SamplingParams(temperature=0.3, seed=1, max_tokens=5, stop_token_ids=[4])
    busy = request(sampling, priority=3, session_id="chat", trace_headers={"a": "b"})
    assert digests(rules, busy) == digests(rules, request())


def test_an_image_counts_from_its_place_and_a_salt_from_the_start(rules):
    plain = chunk_hashes(rules, request())
    red = chunk_hashes(rules, request(mm_features=image(RED)))
    blue = chunk_hashes(rules, request(mm_features=image(BLUE)))
    assert red[0] == blue[0] == plain[0]
    assert set(red[1:]).isdisjoint(blue + plain)
    salted = [chunk_hashes(rules, request(cache_salt=salt)) for salt in "ab"]
    assert set(salted[0]).isdisjoint(salted[1] + plain)


def test_the_inputs_that_are_listed_as_counting_do(rules, tmp_path):
    path = write_adapter(tmp_path, 1)
    requests = [
        request(),
        request(pooling=PoolingParams(extra_kwargs={"compressed_token_type_ids": 9})),
        request(SamplingParams(extra_args={"prefix_lm_len": 9})),
        request(lora_request=LoRARequest("a", 1, path)),
        request(lora_request=LoRARequest("a", 2, path, is_3d_lora_weight=True)),
    ]
    tickets, keys = zip(*(digests(rules, each) for each in requests), strict=True)
    assert len(set(tickets)) == len(set(keys)) == len(requests)


class LaterSampling(SamplingParams):
    steering: object = None


class LaterRequest(Request):
    def __init__(self, steering=None):
        super().__init__("r", TOKENS, SamplingParams(), None)
        self.steering = steering


@pytest.mark.parametrize(
    "later", [LaterRequest, lambda value: request(LaterSampling(steering=value))]
)
def test_a_field_of_a_later_vllm_counts_unless_it_is_at_its_default(rules, later):
    assert digests(rules, later(None)) == digests(rules, request())
    assert digests(rules, later([1])) == digests(rules, later([1]))
    tickets, keys = zip(*(digests(rules, later(value)) for value in (None, [1], [2])), strict=True)
    assert len(set(tickets)) == len(set(keys)) == 3

    prompt = Prompt(later(torch.ones(4)), rules)
    assert "steering" in prompt.unshared.message
    assert prompt.store_inputs() is None
    assert prompt.ticket_inputs(0) != prompt.ticket_inputs(0)
