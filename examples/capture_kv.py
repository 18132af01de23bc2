"""Save a model's KV for `kvconn bench --compression`. It needs the extra [demo].

python examples/capture_kv.py kv.npy [--model NAME] [--text FILE] [--tokens N]
"""

import argparse
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

parser = argparse.ArgumentParser(description="Save a model's KV in bf16")
parser.add_argument("output", type=Path)
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
parser.add_argument("--text", type=Path, help="default: some of Python's own manual")
parser.add_argument("--tokens", type=int, default=512)
args = parser.parse_args()

text = args.text.read_text() if args.text else " ".join(topics["execmodel"].split())
tokens = AutoTokenizer.from_pretrained(args.model)(text)["input_ids"][: args.tokens]
model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.bfloat16)
with torch.no_grad():
    past = model(torch.tensor([tokens]), use_cache=True).past_key_values
kv = torch.stack([torch.cat([layer.keys[0], layer.values[0]], -1) for layer in past.layers])
with args.output.open("wb") as file:
    np.save(file, kv.permute(2, 0, 1, 3).contiguous().view(torch.uint16).numpy())
print(f"{args.output}: {kv.nbytes:,} bytes, the KV of {len(tokens)} tokens")
