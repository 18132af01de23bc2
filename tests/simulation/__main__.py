"""Run many seeds, as in `python -m tests.simulation --seeds 100000`."""

import argparse
import gc
import time
from collections import Counter

from tests.simulation.world import World

PROGRAM = "python -m tests.simulation"
SEEDS_PER_REPORT = 5000


def main():
    parser = argparse.ArgumentParser(prog=PROGRAM)
    parser.add_argument("--seeds", type=int, default=1000, help="how many to run")
    parser.add_argument("--first", type=int, default=0, help="the seed to begin with")
    arguments = parser.parse_args()

    gc.freeze()  # Otherwise each full collection walks all of torch's objects.
    began = time.monotonic()
    counts = Counter()
    seeds = range(arguments.first, arguments.first + arguments.seeds)
    for done, seed in enumerate(seeds, start=1):
        try:
            counts.update(World(seed).run())
        except Exception:
            print(f"seed {seed} failed; repeat it with {PROGRAM} --first {seed} --seeds 1")
            raise
        if done % SEEDS_PER_REPORT == 0 or done == len(seeds):
            report_progress(done, time.monotonic() - began, counts)
    for what, count in counts.most_common():
        print(f"{count:>12,}  {what}")


def report_progress(seeds, seconds, counts):
    loaded = counts["loaded"] / max(counts["requests"], 1)
    print(
        f"{seeds:,} seeds passed in {seconds:.0f} s ({time.process_time():.0f} s of CPU); "
        f"of {counts['requests']:,} requests under faults, {loaded:.1%} loaded",
        flush=True,
    )


if __name__ == "__main__":
    main()
