"""python -m tests.simulation --seeds 100000"""

import argparse
import gc
import time
from collections import Counter

from tests.simulation.world import World

parser = argparse.ArgumentParser(prog="python -m tests.simulation")
parser.add_argument("--seeds", type=int, default=1000, help="how many to run")
parser.add_argument("--first", type=int, default=0, help="the seed to begin with")
arguments = parser.parse_args()

gc.freeze()  # or each full collection walks all of torch
began, tally = time.monotonic(), Counter()
for seed in range(arguments.first, arguments.first + arguments.seeds):
    try:
        tally.update(World(seed).run())
    except Exception:
        print(f"seed {seed} failed; repeat it with {parser.prog} --first {seed} --seeds 1")
        raise
    if (done := seed - arguments.first + 1) % 5000 == 0 or done == arguments.seeds:
        print(
            f"{done:,} seeds passed in {time.monotonic() - began:.0f} s "
            f"({time.process_time():.0f} s of CPU); of {tally['requests']:,} requests under "
            f"faults, {tally['loaded'] / max(tally['requests'], 1):.1%} loaded",
            flush=True,
        )
for what, count in tally.most_common():
    print(f"{count:>12,}  {what}")
