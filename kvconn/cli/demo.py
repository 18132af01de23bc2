"""`kvconn demo`: a real model prefills in one process and decodes in another."""

import importlib.util
import sys
import time
from pathlib import Path
from typing import Any

import torch

import kvconn
from kvconn.cli.child import Child

BLOCK_SIZE = 16


class Engine:
    def __init__(self, name: str, prompt: str, device: str) -> None:
        import transformers

        from kvconn.engines import transformers as adapter

        transformers.logging.set_verbosity_error()
        transformers.logging.disable_progress_bar()
        self.adapter, self.new_past = adapter, transformers.DynamicCache
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(name)
        dtype = "auto" if device == "cuda" else torch.float32
        self.model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=dtype).to(device)
        if self.tokenizer.chat_template:
            chat = [{"role": "user", "content": prompt}]
            encoded = self.tokenizer.apply_chat_template(chat, add_generation_prompt=True)
        else:
            encoded = self.tokenizer(prompt)
        if len(encoded["input_ids"]) < 2:
            raise ValueError("the prompt must be at least two tokens long")
        # The decoder computes the prompt's last token itself, to get the first logits.
        *self.prefix, self.last = encoded["input_ids"]
        self.blocks = list(range(-(-len(self.prefix) // BLOCK_SIZE)))
        self.cache = adapter.allocate_cache(self.model, len(self.blocks), BLOCK_SIZE)
        self.connector = kvconn.Connector(self.cache)
        self.identity = adapter.identity(self.model)

    def ready(self) -> int:
        return len(self.prefix)

    def prefill(self) -> str:
        self.past = self.new_past()
        self.adapter.forward(self.model, self.prefix, self.past)
        self.adapter.put_past(self.cache, self.blocks, self.past)
        self.producer = kvconn.Producer(self.identity, [self.connector.endpoint])
        return self.producer.offer("demo", self.prefix, self.blocks)

    def load(self, ticket: str) -> tuple[kvconn.Result, float]:
        blocks = self.blocks[::-1]
        with kvconn.Consumer(self.identity, [self.connector.endpoint]) as consumer:
            began = time.perf_counter()
            consumer.claim("demo", ticket, self.prefix)
            load = kvconn.Load("demo", consumer.grant("demo"), blocks)
            self.connector.bind(kvconn.Step([load]))
            self.connector.start_loads()
            self.connector.clear()
            (result,) = self.connector.poll(timeout=600)
            seconds = time.perf_counter() - began
        if result.error:
            raise kvconn.TransferError(result.error)
        self.past = self.adapter.get_past(self.cache, blocks, len(self.prefix))
        return result, seconds

    def decode(self, count: int) -> list[int]:
        tokens = [self.last]
        for _ in range(count):
            tokens.append(self.adapter.forward(self.model, tokens[-1:], self.past))
            if tokens[-1] == self.tokenizer.eos_token_id:
                break
        return tokens[1:]

    def text(self, tokens: list[int]) -> Any:
        return self.tokenizer.decode(tokens, skip_special_tokens=True)


def run(model: str, prompt: str, count: int, device: str) -> int:
    if not importlib.util.find_spec("transformers"):
        raise ImportError(
            "the demo needs transformers. Install kvconn with the extra [demo], "
            "or run: pip install transformers"
        )
    if model.startswith((".", "/")) and not Path(model).is_dir():
        raise ValueError(f"there is no folder {model!r}; give a model's folder or its hub name")
    print(f"Loading {model} in two processes on {device}...", file=sys.stderr)
    with Child(Engine, model, prompt, device) as prefiller:
        tokens = prefiller.call("ready")  # the first downloads the model, the second finds it
        with Child(Engine, model, prompt, device) as decoder:
            decoder.call("ready")
            result, seconds = decoder.call("load", prefiller.call("prefill"))
            handed_off, alone = decoder.call("decode", count), prefiller.call("decode", count)
            text = decoder.call("text", handed_off)
    same = handed_off == alone
    print(f"prompt       {prompt}")
    print(f"text         {text}")
    print(f"moved        {result.nbytes:,} bytes, the KV of {tokens} tokens")
    print(f"back end     {result.backend}")
    print(f"time         {seconds * 1e3:.1f} ms, connecting included")
    print(f"same tokens  {'yes' if same else 'NO'}, against {len(alone)} from one process")
    return 0 if same else 1
