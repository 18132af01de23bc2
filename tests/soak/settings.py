"""Soak real vLLM servers in random faults. The status is 1 if a promise was broken."""

import argparse
import math
from pathlib import Path


def parse(arguments=None):
    parser = argparse.ArgumentParser("python -m tests.soak", description=__doc__)
    add = parser.add_argument
    add("--requests", type=int, required=True)
    add("--seed", type=int, default=0, help="fixes the prompts and faults, but not their timing")
    add("--model", choices=["llama", "gemma3_text", "deepseek_v3"], default="llama")
    add("--backend", choices=["auto", "shm", "nccl", "tcp", "store"], default="auto")
    add("--store", action="store_true", help="the engines also share a file store")
    add("--spares", type=int, default=0, help="kill only this many, with stand-ins started first")
    add("--seconds", type=float, default=math.inf, help="stop sending this long after the launch")
    add("--tolerance", type=float, help="of a logit, in place of the engine tests' own")
    add("--graphs", action="store_true", help="capture CUDA graphs, which slows a start")
    add("--logs", type=Path, help="copy the engines' logs to this folder")
    settings = parser.parse_args(arguments)
    if settings.requests < 1 or settings.spares < 0:
        parser.error("--requests must be positive, and --spares not negative")
    return settings
