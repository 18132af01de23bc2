"""`kvconn demo`: a real model prefills in one process and decodes in another.

The `kvconn` command imports this module to parse its flags, so only the two child processes
import torch and transformers.
"""

import importlib.util
import sys
from pathlib import Path
from typing import TYPE_CHECKING

from kvconn.cli.child import Child
from kvconn.config.options import Options

if TYPE_CHECKING:
    from kvconn.cli.harness import TimedLoad

BLOCK_SIZE = 16


class DemoEngine:
    """A transformers model, one prompt, and a paged cache for it. Each child process has one."""

    def __init__(self, model_name: str, prompt: str, device: str) -> None:
        import torch
        import transformers

        from kvconn.cache.spec import ceil_div
        from kvconn.engines import transformers as adapter

        transformers.logging.set_verbosity_error()
        transformers.logging.disable_progress_bar()
        self.adapter = adapter
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(model_name)
        dtype = "auto" if device == "cuda" else torch.float32
        model = transformers.AutoModelForCausalLM.from_pretrained(model_name, dtype=dtype)
        self.model = model.to(device)
        self.identity = adapter.identity(self.model)

        # The decoder computes the prompt's last token itself, to get the first logits.
        tokens = self._encode(prompt)
        self.prefix = tokens[:-1]
        self.last_token = tokens[-1]
        self.blocks = list(range(ceil_div(len(self.prefix), BLOCK_SIZE)))
        self.cache = adapter.allocate_cache(self.model, len(self.blocks), BLOCK_SIZE)
        self.past = transformers.DynamicCache()  # The KV in the form that the model reads.

    def _encode(self, prompt: str) -> list[int]:
        if self.tokenizer.chat_template:
            chat = [{"role": "user", "content": prompt}]
            encoded = self.tokenizer.apply_chat_template(chat, add_generation_prompt=True)
        else:
            encoded = self.tokenizer(prompt)
        tokens = list(encoded["input_ids"])
        if len(tokens) < 2:
            raise ValueError("the prompt must be at least two tokens long")
        return tokens

    def prefix_tokens(self) -> int:
        return len(self.prefix)

    def prefill(self) -> str:
        """Compute the prefix's KV, and return a ticket for it."""
        from kvconn.cli.harness import Prefiller

        self.adapter.forward(self.model, self.prefix, self.past)
        self.adapter.put_past(self.cache, self.blocks, self.past)
        self.prefiller = Prefiller(self.cache, self.identity, Options())
        return self.prefiller.offer("demo", self.prefix, self.blocks)

    def load(self, ticket: str) -> "TimedLoad":
        """Load the prefix's KV in place of computing it."""
        from kvconn.cli.harness import Decoder

        blocks = self.blocks[::-1]  # The two sides need not use the same blocks.
        with Decoder(self.cache, self.identity, Options()) as decoder:
            loaded = decoder.load(ticket, self.prefix, blocks)
        self.past = self.adapter.get_past(self.cache, blocks, len(self.prefix))
        return loaded

    def decode(self, max_tokens: int) -> list[int]:
        """Generate greedily, after the prefix has been computed or loaded."""
        generated = []
        token = self.last_token
        for _ in range(max_tokens):
            token = self.adapter.forward(self.model, [token], self.past)
            generated.append(token)
            if token == self.tokenizer.eos_token_id:
                break
        return generated

    def text(self, tokens: list[int]) -> str:
        return str(self.tokenizer.decode(tokens, skip_special_tokens=True))


def run(model: str, prompt: str, count: int, device: str) -> int:
    """Generate up to `count` tokens with a hand-off and without. Return 0 if they are the same."""
    if not importlib.util.find_spec("transformers"):
        raise ImportError(
            "the demo needs transformers. Install kvconn with the extra [demo], "
            "or run: pip install transformers"
        )
    if model.startswith((".", "/")) and not Path(model).is_dir():
        raise ValueError(f"there is no folder {model!r}; give a model's folder or its hub name")
    print(f"Loading {model} in two processes on {device}...", file=sys.stderr)

    with Child(DemoEngine, model, prompt, device) as prefiller:
        # The decoder starts only after this call, so that the model is downloaded once.
        prefix_tokens = prefiller.call("prefix_tokens")
        with Child(DemoEngine, model, prompt, device) as decoder:
            decoder.call("prefix_tokens")  # The lease must not run while the model loads.
            ticket = prefiller.call("prefill")
            loaded: TimedLoad = decoder.call("load", ticket)
            handed_off = decoder.call("decode", count)
            alone = prefiller.call("decode", count)
            text = decoder.call("text", handed_off)

    same = handed_off == alone
    print(f"prompt       {prompt}")
    print(f"text         {text}")
    print(f"moved        {loaded.result.nbytes:,} bytes, the KV of {prefix_tokens} tokens")
    print(f"back end     {loaded.result.backend}")
    print(f"time         {loaded.seconds * 1e3:.1f} ms, connecting included")
    print(f"same tokens  {'yes' if same else 'NO'}, against {len(alone)} from one process")
    return 0 if same else 1
