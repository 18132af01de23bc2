"""The spans of a hand-off, as the torch profiler and NVTX see them."""

import json
import subprocess
import sys

import pytest
import torch
from torch._C._profiler import _ExperimentalConfig

from kvconn import tracing
from tests.helpers.caches import Geometry
from tests.helpers.peers import Decoder, Prefiller

SPANS = {f"kvconn.{name}" for name in ("offer", "claim", "wait", "copy", "confirm", "release")}


def hand_off(request_id):
    with Prefiller([Geometry()]) as prefiller, Decoder(Geometry()) as decoder:
        ticket = prefiller.offer("p", 9, [1])
        assert not decoder.load(request_id, ticket, 9, [2]).error


def without_request_ids(labels):
    return {label.split()[0] for label in labels}


def test_with_no_listener_a_span_is_one_shared_object():
    assert tracing.span("copy", "a") is tracing.span("wait")


def test_with_no_listener_a_span_does_not_import_torch():
    code = "import sys; from kvconn.tracing import span; span('a'); print('torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "False"


@pytest.mark.slow
def test_torch_sees_the_threads_and_no_id_can_break_its_json(tmp_path):
    odd_id = 'a"b\\\n\ud800'
    recorded = tracing.RecordedSpan("load", odd_id, start=1, stop=2, call=odd_id)
    config = _ExperimentalConfig(profile_all_threads=True)
    with torch.profiler.profile(experimental_config=config) as profile:
        hand_off(odd_id)
        tracing.replay([recorded])
    trace = tmp_path / "trace"
    profile.export_chrome_trace(str(trace))

    events = json.loads(trace.read_text())["traceEvents"]
    annotations = [event for event in events if event.get("cat") == "user_annotation"]
    thread_of = {event["name"]: event["tid"] for event in annotations}
    assert without_request_ids(thread_of) >= SPANS
    assert thread_of["kvconn.copy a?b???"] != thread_of["kvconn.claim a?b???"]
    relayed = [name for name in thread_of if name.startswith(tracing.RELAYED)]
    assert [tracing.replayed(name) for name in relayed] == [recorded]


def test_nvtx_gets_the_same_spans(monkeypatch):
    pushed = []
    popped = []
    monkeypatch.setattr(tracing, "NVTX", True)
    monkeypatch.setattr(torch.cuda.nvtx, "range_push", pushed.append)
    monkeypatch.setattr(torch.cuda.nvtx, "range_pop", lambda: popped.append(1))
    hand_off("{d}")  # torch formats the name of an NVTX range, so braces must not reach it.
    assert without_request_ids(pushed) >= SPANS
    assert len(pushed) == len(popped)
