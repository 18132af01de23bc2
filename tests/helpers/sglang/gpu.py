"""`sglang` for a GPU, with a report of what kvconn holds there at each stage of the start-up.

The server's other processes import this program as their main module.
"""

import functools
import gc
import json
import re
import sys
from pathlib import Path
from typing import NamedTuple

import torch

import kvconn

PACKAGE = str(Path(kvconn.__file__).parent)
MARK = "GPU use of kvconn:"


class GpuUse(NamedTuple):
    """kvconn can take GPU memory only through torch, through CuPy, or in a Connector."""

    stage: str
    torch_bytes: int  # Of the live tensors that were allocated under a function of kvconn.
    has_cupy: bool
    connectors: int


def reports(log):
    """Return what a server has reported, by stage."""
    lines = re.findall(rf"{MARK} (\[.*?\])", log.read_text(errors="replace"))
    uses = [GpuUse(*json.loads(line)) for line in lines]
    return {use.stage: use for use in uses}


def _measure(stage):
    from kvconn.connector import Connector

    torch_bytes = 0
    for segment in torch.cuda.memory._snapshot()["segments"]:
        for block in segment["blocks"]:
            is_ours = any(frame["filename"].startswith(PACKAGE) for frame in block["frames"])
            if is_ours and block["state"] == "active_allocated":
                torch_bytes += block["size"]
    connectors = sum(type(each) is Connector for each in gc.get_objects())
    return GpuUse(stage, torch_bytes, "cupy" in sys.modules, connectors)


def _report_after(owner, name, stage, *, begins_recording=False):
    method = getattr(owner, name)

    @functools.wraps(method)
    def reporting(*args, **kwargs):
        if begins_recording:
            torch.cuda.memory._record_memory_history("state", stacks="python")
        result = method(*args, **kwargs)
        print(MARK, json.dumps(_measure(stage)), flush=True)
        return result

    setattr(owner, name, reporting)


def watch_start_up():
    """Report once the graphs are captured, and again once the hand-off is set up."""
    from sglang.srt.managers.scheduler import Scheduler

    _report_after(Scheduler, "init_model_worker", "captured", begins_recording=True)
    _report_after(Scheduler, "init_disaggregation", "started")


if __name__ == "__mp_main__":
    watch_start_up()
if __name__ == "__main__":
    from sglang.cli.main import main

    main()
