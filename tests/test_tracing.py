import json

import torch
from torch._C._profiler import _ExperimentalConfig

from kvconn import tracing
from tests.helpers.caches import Geometry
from tests.helpers.peers import Decoder, Prefiller

NAMES = {f"kvconn.{name}" for name in ("offer", "claim", "wait", "copy", "confirm", "release")}


def hand_off(name):
    with Prefiller([Geometry()]) as prefiller, Decoder(Geometry()) as decoder:
        assert not decoder.load(name, prefiller.offer("p", 9, [1]), 9, [2]).error


def test_with_no_listener_a_span_is_one_shared_object():
    assert tracing.span("copy", "a") is tracing.span("wait")


def test_torch_sees_the_threads_and_no_id_can_break_its_json(tmp_path):
    odd = 'a"b\\\n\ud800'
    config = _ExperimentalConfig(profile_all_threads=True)
    with torch.profiler.profile(experimental_config=config) as profile:
        hand_off(odd)
        tracing.replay([past := tracing.RecordedSpan("load", odd, 1, 2, call=odd)])
    profile.export_chrome_trace(str(tmp_path / "trace"))
    events = json.loads((tmp_path / "trace").read_text())["traceEvents"]
    ours = {e["name"]: e["tid"] for e in events if e.get("cat") == "user_annotation"}
    assert {name.split()[0] for name in ours} >= NAMES
    assert ours["kvconn.copy a?b???"] != ours["kvconn.claim a?b???"]
    assert [tracing.replayed(name) for name in ours if name.startswith(tracing.RELAYED)] == [past]


def test_nvtx_gets_the_same_spans(monkeypatch):
    pushed, popped = [], []
    monkeypatch.setattr(tracing, "NVTX", True)
    monkeypatch.setattr(torch.cuda.nvtx, "range_push", pushed.append)
    monkeypatch.setattr(torch.cuda.nvtx, "range_pop", lambda: popped.append(1))
    hand_off("{d}")
    assert {name.split()[0] for name in pushed} >= NAMES and len(pushed) == len(popped)
