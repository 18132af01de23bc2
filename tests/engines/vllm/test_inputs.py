"""Hand-offs of prompts with a LoRA adapter or an image, between real engines of a tiny LLaVA."""

import base64
import functools
import io
import json
import random
from types import SimpleNamespace

import pytest
from PIL import Image

from tests.helpers.models import IMAGE_PIXELS, make_adapter, make_llava, random_prompt, words
from tests.helpers.peers import until
from tests.helpers.vllm.pairs import Pair
from tests.helpers.vllm.servers import FIXED_CACHE, GPU, Server

pytestmark = pytest.mark.engine

TEXT_TOKENS = 100
PROMPT_TOKENS = 64 + TEXT_TOKENS  # Of a prompt with an image.
GREEDY = {"temperature": 0, "ignore_eos": True}
# These leave the pixels alone. With either, vLLM hashes a uuid, which then looks like content.
OPTIONS = [
    {},
    {"mm_processor_kwargs": {"do_resize": True}},
    {"media_io_kwargs": {"image": {"image_mode": "RGB"}}},
]


@pytest.fixture(scope="module")
def engines(tmp_path_factory):
    """Two engines that know the same two adapters, but each under the other's names."""
    pytest.importorskip("mistral_common", reason="vLLM's LLaVA needs mistral_common")
    folder = tmp_path_factory.mktemp("inputs")
    base, processor = make_llava(folder / "model", GPU)
    models = {"m": base}
    for seed, name in enumerate("ab"):
        models[name] = make_adapter(base, folder / name, seed)
        make_adapter(base, folder / f"copy-of-{name}", seed)

    def start(role, *adapters):
        flags = ["--no-skip-tokenizer-init", "--enable-scale-out", "--enable-lora"]
        flags += ["--trust-request-mm-kwargs", "--lora-modules", *adapters]
        return Server(folder / "model", folder / f"{role}.log", role, [*FIXED_CACHE, *flags])

    prefiller = start("kv_producer", "a=a", "b=b")
    decoder = start("kv_consumer", "a=copy-of-b", "b=copy-of-a")
    pair = Pair(base, prefiller, decoder)
    try:
        prefiller.wait_ready()
        decoder.wait_ready()
        yield SimpleNamespace(pair=pair, models=models, processor=processor)
        pair.wait_free()
    finally:
        pair.stop()


def random_image(seed):
    pixels = random.Random(seed).randbytes(3 * IMAGE_PIXELS**2)
    return Image.frombytes("RGB", (IMAGE_PIXELS, IMAGE_PIXELS), pixels)


def question(image, uuid=None):
    """Ask about an image, always in the same words. The image comes first in the prompt."""
    png = io.BytesIO()
    image.save(png, "PNG")
    url = "data:image/png;base64," + base64.b64encode(png.getvalue()).decode()
    content = [
        {"type": "image_url", "image_url": {"url": url}, "uuid": uuid},
        {"type": "text", "text": words(random_prompt(TEXT_TOKENS, "question"))},
    ]
    return {"model": "m", "messages": [{"role": "user", "content": content}]}


def chat(server, image, tokens, params, uuid=None, **fields):
    """Return the prompt's tokens, the answer's tokens and the parameters for a decoder."""
    body = question(image, uuid) | GREEDY | fields
    body |= {"max_tokens": tokens, "return_token_ids": True, "kv_transfer_params": params}
    reply = json.loads(server.call("/v1/chat/completions", body))
    return reply["prompt_token_ids"], reply["choices"][0]["token_ids"], reply["kv_transfer_params"]


def generate(server, image, tokens, params):
    """Like `chat`, but send the processed image, under a name that looks like a hash."""
    body = json.loads(server.call("/v1/chat/completions/render", question(image)))
    body["features"]["mm_hashes"] = {"image": ["content:" + "a" * 64]}
    body |= {"sampling_params": GREEDY | {"max_tokens": tokens}, "kv_transfer_params": params}
    reply = json.loads(server.call("/inference/v1/generate", body))
    return body["token_ids"], reply["choices"][0]["token_ids"], reply["kv_transfer_params"]


def hand_off(engines, prefilled, decoded, ask=chat, **fields):
    """Prefill one image and decode another. Judge the answer, and return the tokens loaded."""
    prefiller = engines.pair.prefiller
    decoder = engines.pair.decoder
    _, _, params = ask(prefiller, prefilled, 1, {"do_remote_decode": True}, **fields)
    loaded = decoder.loaded_tokens()
    total = decoder.metric("prompt_tokens_total")
    prompt, answer, _ = ask(decoder, decoded, 12, params, **fields)

    pixels = engines.processor.image_processor(decoded, return_tensors="pt").pixel_values
    reference = functools.partial(engines.models["m"], pixel_values=pixels)
    Pair(reference, prefiller, decoder).judge(prompt, answer)
    until(lambda: decoder.metric("prompt_tokens_total") > total)
    return decoder.loaded_tokens() - loaded


@pytest.mark.parametrize("options", OPTIONS)
def test_an_image_is_handed_off(engines, options):
    image = random_image(f"same {options}")
    assert hand_off(engines, image, image, **options) == PROMPT_TOKENS


def test_another_image_loads_nothing(engines):
    assert hand_off(engines, random_image("one"), random_image("another")) == 0


@pytest.mark.parametrize("options", OPTIONS)
def test_an_image_that_the_client_names_loads_nothing(engines, options):
    old = random_image("old")
    new = random_image("new")
    assert hand_off(engines, old, new, uuid="latest.png", **options) == 0


def test_an_image_that_the_client_hashes_loads_nothing(engines):
    assert hand_off(engines, random_image("old"), random_image("new"), ask=generate) == 0


@pytest.mark.parametrize(
    ("prefilled", "decoded", "weights", "loads"),
    [("a", "b", "a", 200), ("a", "a", "b", 0), ("a", "m", "m", 0), ("m", "b", "a", 0)],
)
def test_an_adapter_is_handed_off_by_its_content(engines, prefilled, decoded, weights, loads):
    pair = Pair(engines.models[weights], engines.pair.prefiller, engines.pair.decoder)
    prompt = random_prompt(200, (prefilled, decoded))
    params = pair.prefiller.prefill(prompt, model=prefilled)
    assert params["kvconn_ticket"]
    pair.decode(prompt, params, loads, model=decoded)
