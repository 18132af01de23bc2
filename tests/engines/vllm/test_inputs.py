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
ALL_BUT_ONE = 64 + TEXT_TOKENS - 1  # Of a prompt with an image.


@pytest.fixture(scope="module")
def engines(tmp_path_factory):
    """Two engines that know the same two adapters, but each under the other's names."""
    folder = tmp_path_factory.mktemp("inputs")
    base, processor = make_llava(folder / "model", GPU)
    models = {"m": base}
    for seed, name in enumerate("ab"):
        models[name] = make_adapter(base, folder / name, seed)
        make_adapter(base, folder / f"copy-of-{name}", seed)

    def start(role, *adapters):
        flags = ["--no-skip-tokenizer-init", "--enable-lora", "--lora-modules", *adapters]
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


def chat(server, image, uuid, tokens, params):
    """Ask about an image, always in the same words. The image comes first in the prompt."""
    png = io.BytesIO()
    image.save(png, "PNG")
    url = "data:image/png;base64," + base64.b64encode(png.getvalue()).decode()
    content = [
        {"type": "image_url", "image_url": {"url": url}, "uuid": uuid},
        {"type": "text", "text": words(random_prompt(TEXT_TOKENS, "question"))},
    ]
    body = {
        "model": "m",
        "messages": [{"role": "user", "content": content}],
        "max_tokens": tokens,
        "temperature": 0,
        "ignore_eos": True,
        "return_token_ids": True,
        "kv_transfer_params": params,
    }
    return json.loads(server.call("/v1/chat/completions", body))


def hand_off(engines, prefilled, decoded, uuid=None):
    """Prefill one image and decode another. Judge the answer, and return the tokens loaded."""
    prefiller = engines.pair.prefiller
    decoder = engines.pair.decoder
    reply = chat(prefiller, prefilled, uuid, 1, {"do_remote_decode": True})
    loaded = decoder.loaded_tokens()
    total = decoder.metric("prompt_tokens_total")
    reply = chat(decoder, decoded, uuid, 12, reply["kv_transfer_params"])

    pixels = engines.processor.image_processor(decoded, return_tensors="pt").pixel_values
    reference = functools.partial(engines.models["m"], pixel_values=pixels)
    Pair(reference, prefiller, decoder).judge(
        reply["prompt_token_ids"], reply["choices"][0]["token_ids"]
    )
    until(lambda: decoder.metric("prompt_tokens_total") > total)
    return decoder.loaded_tokens() - loaded


def test_an_image_is_handed_off(engines):
    image = random_image("same")
    assert hand_off(engines, image, image) == ALL_BUT_ONE


def test_another_image_loads_nothing(engines):
    assert hand_off(engines, random_image("one"), random_image("another")) == 0


def test_an_image_that_the_client_names_loads_nothing(engines):
    assert hand_off(engines, random_image("old"), random_image("new"), uuid="latest.png") == 0


@pytest.mark.parametrize(
    ("prefilled", "decoded", "weights", "loads"),
    [("a", "b", "a", 199), ("a", "a", "b", 0), ("a", "m", "m", 0), ("m", "b", "a", 0)],
)
def test_an_adapter_is_handed_off_by_its_content(engines, prefilled, decoded, weights, loads):
    pair = Pair(engines.models[weights], engines.pair.prefiller, engines.pair.decoder)
    prompt = random_prompt(200, (prefilled, decoded))
    params = pair.prefiller.prefill(prompt, model=prefilled)
    assert params["kvconn_ticket"]
    pair.decode(prompt, params, loads, model=decoded)
