"""Save a model's KV for `kvconn bench --compression`. It needs the extra [demo].

python examples/capture_kv.py kv.npy [--model NAME] [--text FILE] [--tokens N]
"""

import argparse
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer


def compute_kv(model_name: str, text: str, max_tokens: int) -> torch.Tensor:
    """Return the text's KV in bf16, as [token, layer, head, K then V]."""
    tokenizer = AutoTokenizer.from_pretrained(model_name)
    tokens = tokenizer(text)["input_ids"][:max_tokens]
    model = AutoModelForCausalLM.from_pretrained(model_name, dtype=torch.bfloat16)
    with torch.no_grad():
        past = model(torch.tensor([tokens]), use_cache=True).past_key_values
    # transformers keeps each layer's keys and values as [batch, head, token, channel].
    layers = [torch.cat([layer.keys[0], layer.values[0]], -1) for layer in past.layers]
    return torch.stack(layers).permute(2, 0, 1, 3).contiguous()


def main() -> None:
    parser = argparse.ArgumentParser(description="Save a model's KV in bf16")
    parser.add_argument("output", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--text", type=Path, help="default: some of Python's own manual")
    parser.add_argument("--tokens", type=int, default=512)
    args = parser.parse_args()

    text = args.text.read_text() if args.text else " ".join(topics["execmodel"].split())
    kv = compute_kv(args.model, text, args.tokens)
    with args.output.open("wb") as file:
        np.save(file, kv.view(torch.uint16).numpy())  # NumPy has no bf16.
    print(f"{args.output}: {kv.nbytes:,} bytes, the KV of {len(kv)} tokens")


if __name__ == "__main__":
    main()
