"""The transfer backend between SGLang's real device pools, without servers."""

import collections
import itertools
import json
import sys
import threading
import time
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import pytest

import kvconn
from kvconn.handoff.protocol import loading
from kvconn.handoff.session import source
from tests.helpers.peers import until
from tests.helpers.sglang import NEEDS_SGLANG

pytest.importorskip("sglang", reason=NEEDS_SGLANG)

from tests.helpers.sglang import cpu  # noqa: F401  Much of SGLang imports only with its stand-ins.

# isort: split
from sglang.srt.disaggregation.base.conn import KVPoll, StateType
from sglang.srt.environ import envs

from kvconn.engines.sglang.handoff import manager
from kvconn.engines.sglang.handoff.prefill import Sender
from tests.helpers.sglang.handoff import HEADS, ROW, WAIT_SECONDS, Engine, failure_of, settle
from tests.helpers.sglang.models import in_server, write_model

TOKENS = 37
PROMPT = list(range(TOKENS))
ROOMS = itertools.count(1)


@pytest.fixture
def engine(tmp_path, monkeypatch):
    """Return a function that makes an engine. Unless told otherwise, all have one model."""
    with ExitStack() as stack:

        def engine(mode, options=None, seed=0, **settings):
            defaults = {"ring_size": "1MiB", "timeout": WAIT_SECONDS}
            monkeypatch.setenv("KVCONN_OPTIONS", json.dumps(defaults | (options or {})))
            model = write_model(tmp_path / f"model-{seed}", seed)
            return stack.enter_context(Engine(monkeypatch, mode, model, **settings))

        yield engine


class HandOff:
    """One request on both engines, up to the point at which its prefill would start."""

    def __init__(self, prefiller, decoder, prompt=PROMPT, pages=None, cached=0, states=None):
        self.room = next(ROOMS)
        self.source = prefiller.pages(len(prompt))
        self.dest = decoder.pages(len(prompt), seed=1) if pages is None else pages
        self.before = [rank.snapshot() for rank in decoder.ranks]
        self.senders = prefiller.senders(self.room, prompt)
        self.receivers = decoder.receivers(prefiller.address, self.room, prompt)
        for receiver in self.receivers:
            uncached = self.dest[cached // decoder.page_size :]
            receiver.send_metadata(uncached, ROW, states, decode_prefix_len=cached)

    def send(self, pages, states=None):
        assert settle(self.senders, waiting=KVPoll.Bootstrapping) == KVPoll.WaitingForInput
        for sender in self.senders:
            sender.send(pages, states)

    def finish(self):
        assert settle(self.receivers) == KVPoll.Success, failure_of(self.receivers[0])
        assert {sender.poll() for sender in self.senders} == {KVPoll.Transferring}
        for receiver in self.receivers:
            receiver.clear()
        assert settle(self.senders) == KVPoll.Success


class Event:
    """Stands in for a CUDA event, which here passes only once it is waited for."""

    passed = False

    def query(self):
        return self.passed

    def synchronize(self):
        self.passed = True


def expected_kv(prefiller, decoder, request, index, tokens=TOKENS, cached=0):
    """Work out every byte that a decoder's rank should hold, head by head."""
    expected = [buffer.clone() for buffer in request.before[index]]
    source_slots = prefiller.slots(request.source, tokens)[cached:]
    dest_slots = decoder.slots(request.dest, tokens)[cached:]
    heads = 1 if decoder.kind == "mla" else HEADS  # Every rank holds all of an MLA latent.
    first_head = index * heads // len(decoder.ranks)
    for peer, rank in enumerate(prefiller.ranks):
        peer_first_head = peer * heads // len(prefiller.ranks)
        for held, dest in zip(rank.snapshot()[: len(rank.kv)], expected, strict=False):
            for head in range(dest.shape[1]):
                peer_head = first_head + head - peer_first_head
                if 0 <= peer_head < held.shape[1]:
                    dest[dest_slots, head] = held[source_slots, peer_head]
    return expected


def make_replicas_equal(prefiller, copies):
    for index, rank in enumerate(prefiller.ranks):
        for buffer, first in zip(rank.kv, prefiller.ranks[index - index % copies].kv, strict=True):
            buffer.copy_(first)


@pytest.mark.parametrize("backend", ["shm", "tcp"])
@pytest.mark.parametrize(
    "kind, prefill_tp, decode_tp, decode_page",
    [
        ("kv", 1, 1, 1),
        ("kv", 2, 1, 4),
        ("kv", 1, 2, 8),
        ("kv", 8, 2, 4),
        ("mla", 2, 1, 4),
        ("mla", 1, 2, 1),
    ],
)
def test_chunks_fill_exactly_the_requests_slots(
    engine, device, backend, kind, prefill_tp, decode_tp, decode_page
):
    common = {"options": {"backend": backend}, "kind": kind, "device": device}
    prefiller = engine("prefill", tp_size=prefill_tp, **common)
    decoder = engine("decode", tp_size=decode_tp, page_size=decode_page, **common)
    make_replicas_equal(prefiller, prefill_tp if kind == "mla" else max(prefill_tp // HEADS, 1))
    request = HandOff(prefiller, decoder, cached=8)
    for chunk in np.split(request.source, [3, 7]):
        request.send(chunk)
    request.finish()
    for index, rank in enumerate(decoder.ranks):
        assert rank.holds(expected_kv(prefiller, decoder, request, index, cached=8))
        assert rank.metadata.output_ids[:, 0].tolist() == [0, 0, request.room, 0]


def test_an_unknown_pool_and_states_move_as_whole_items(engine, device):
    def states(items):
        return [
            (StateType.SWA, items, [256, 192]),
            (StateType.MAMBA, 3, [6000]),
            (StateType.DRAFT_RING, 1, []),
        ]

    prefiller = engine("prefill", kind="opaque", device=device, states=states(90))
    decoder = engine("decode", kind="opaque", device=device, states=states(7))
    request = HandOff(prefiller, decoder, states=[np.array([6, 1]), [np.array(2)], None])
    request.send(request.source[:2])
    request.send(request.source[2:], [np.array([5, 89, 70]), [np.array(1)], None])
    request.finish()

    expected = expected_kv(prefiller, decoder, request, 0, tokens=len(request.source) * 4)
    *_, narrow_window, mamba = held = prefiller.ranks[0].snapshot()
    expected[-3][[6, 1]] = held[-3][[89, 70]]
    expected[-2][[6, 1]] = narrow_window[[89, 70]]
    expected[-1][2] = mamba[1]
    assert decoder.ranks[0].holds(expected)


@pytest.mark.parametrize("fault", ["page", "repeated page", "too few pages", "state"])
def test_a_write_outside_the_requests_memory_is_refused(engine, device, fault):
    prefiller = engine("prefill", device=device, states=[(StateType.MAMBA, 9, [64])])
    decoder = engine("decode", device=device, states=[(StateType.MAMBA, 3, [64])])
    pages = decoder.pages(TOKENS)
    if fault == "page":
        pages[-1] = len(decoder.ranks[0].kv[0]) // decoder.page_size
    elif fault == "repeated page":
        pages[-1] = pages[0]
    elif fault == "too few pages":
        pages = pages[:-1]
    request = HandOff(prefiller, decoder, pages=pages, states=[[3 if fault == "state" else 2]])
    request.send(request.source, [[8]])
    assert "block" in failure_of(request.receivers[0])
    assert decoder.ranks[0].holds(request.before[0])


@pytest.mark.parametrize(
    "difference, reason",
    [
        ({"seed": 1}, "another model"),
        ({"options": {"store_namespace": "other"}}, "another model"),
        ({"kind": "opaque"}, "does not fit"),
        ({"options": {"encrypt": True}}, "encrypt"),
        ({"tp_size": 3}, "must divide"),
    ],
)
def test_a_prefiller_that_differs_is_refused(engine, difference, reason):
    prefiller = engine("prefill", **difference)
    decoder = engine("decode", tp_size=2)
    request = HandOff(prefiller, decoder)
    assert reason in failure_of(request.receivers[0])
    assert decoder.ranks[0].holds(request.before[0])


def test_a_prefiller_with_another_secret_is_refused(engine, monkeypatch):
    prefiller = engine("prefill")
    monkeypatch.setenv("KVCONN_SECRET", "not the prefiller's secret")
    request = HandOff(prefiller, engine("decode"))
    assert "secrets differ" in failure_of(request.receivers[0])


def test_a_missing_bootstrap_server_is_named(engine):
    with engine("prefill") as prefiller:
        pass
    (receiver,) = engine("decode").receivers(prefiller.address, 1, PROMPT)
    assert f"no bootstrap server answers at '{prefiller.address}'" in failure_of(receiver)


@pytest.mark.parametrize("difference", ["tokens", "weights"])
def test_another_prompt_in_the_room_is_refused(engine, monkeypatch, difference):
    prefiller = engine("prefill")
    decoder = engine("decode")
    (sender,) = prefiller.senders(7, PROMPT)
    if difference == "weights":
        monkeypatch.setattr(manager, "update_count", lambda: -1)
    with in_server():
        prompt = PROMPT[::-1] if difference == "tokens" else PROMPT
        (receiver,) = decoder.receivers(prefiller.address, 7, prompt)
    receiver.send_metadata(decoder.pages(TOKENS), ROW)
    # The prefiller's polls show that it is not in a long step, in which the prompt might yet come.
    until(lambda: sender.poll() == KVPoll.Failed, WAIT_SECONDS)
    assert "another prompt" in failure_of(receiver)


def test_a_decoder_that_gives_up_before_it_has_pages_frees_the_prefiller(engine):
    prefiller = engine("prefill")
    (sender,) = prefiller.senders(7, PROMPT)
    (receiver,) = engine("decode").receivers(prefiller.address, 7, PROMPT)
    assert sender.poll() == KVPoll.Bootstrapping
    receiver.abort()
    assert "gave the request up" in failure_of(sender)


@pytest.mark.parametrize("room", [0, -1, 1 << 63])
def test_a_room_that_sglangs_metadata_cannot_hold_is_refused(engine, room):
    prefiller = engine("prefill")
    sender = Sender(prefiller.ranks[0].manager, prefiller.address, room)
    sender.open(PROMPT)
    (receiver,) = engine("decode").receivers(prefiller.address, room, PROMPT)
    for side in sender, receiver:
        assert side.poll() == KVPoll.Failed
        assert "bootstrap_room must be" in failure_of(side)


def test_an_abort_counts_until_sglang_has_taken_the_request(engine):
    """SGLang keeps a request that has succeeded waiting while it restores a cached prefix."""
    request = HandOff(engine("prefill"), engine("decode"))
    request.send(request.source)
    assert settle(request.receivers) == KVPoll.Success
    (receiver,) = request.receivers
    receiver.abort()
    assert receiver.poll() == KVPoll.Failed
    assert "Aborted" in failure_of(receiver)
    assert settle(request.senders) == KVPoll.Success


@pytest.fixture
def held_copy(monkeypatch):
    """Hold each copy just before it writes, as a frozen prefiller would. Give two events."""
    reached = threading.Event()
    released = threading.Event()
    transfer = source._transfer

    def held_transfer(*args):
        reached.set()
        released.wait(WAIT_SECONDS)
        transfer(*args)

    monkeypatch.setattr(source, "_transfer", held_transfer)
    yield reached, released
    released.set()


def start_held(engine, device, reached):
    prefiller = engine("prefill", {"backend": "tcp"}, device=device)
    decoder = engine("decode", {"backend": "tcp"}, device=device)
    request = HandOff(prefiller, decoder)
    request.send(request.source)
    until(lambda: request.receivers[0].poll() and reached.is_set(), WAIT_SECONDS)
    return decoder.ranks[0], request


def test_an_abort_is_reported_only_after_the_last_write(engine, device, held_copy):
    reached, released = held_copy
    rank, request = start_held(engine, device, reached)
    (receiver,) = request.receivers
    receiver.abort()
    assert receiver.poll() == KVPoll.Transferring
    released.set()
    assert "Aborted" in failure_of(receiver)
    assert not rank.holds(request.before[0])
    assert not rank.metadata.output_ids.any()


def test_another_ranks_failure_waits_for_this_ranks_last_write(engine, device, held_copy):
    reached, released = held_copy
    rank, request = start_held(engine, device, reached)
    threading.Timer(0.3, released.set).start()
    with pytest.raises(Exception, match="another rank"):
        request.receivers[0].failure_exception()
    assert not rank.holds(request.before[0])


def test_pages_that_a_prefiller_has_taken_back_are_not_accepted(engine, device, held_copy):
    reached, released = held_copy
    _, request = start_held(engine, device, reached)
    request.senders[0].abort()
    assert request.senders[0].poll() == KVPoll.Failed
    released.set()
    assert "lease is over" in failure_of(request.receivers[0])


def test_an_abort_ends_a_load_that_waits_for_the_next_chunk(engine):
    options = {"timeout": "1h", "lease": "1h"}  # No deadline can end the wait.
    prefiller = engine("prefill", options)
    decoder = engine("decode", options)
    request = HandOff(prefiller, decoder)
    request.send(request.source[:3])
    (receiver,) = request.receivers
    until(lambda: receiver.poll() and not decoder.ranks[0].holds(request.before[0]), WAIT_SECONDS)
    receiver.abort()
    assert "Aborted" in failure_of(receiver)
    assert "gave the request up" in failure_of(request.senders[0])


@pytest.mark.slow
def test_a_slow_prefill_outlasts_the_lease(engine, monkeypatch):
    """A scheduler neither polls nor takes requests during a step, which may compile kernels."""
    monkeypatch.setattr(loading, "TIMEOUTS_PER_STALL", 0)
    options = {"lease": 3}
    prefiller = engine("prefill", options)
    decoder = engine("decode", options)
    streaming = HandOff(prefiller, decoder)
    streaming.send(streaming.source[:3])
    queued = HandOff(prefiller, decoder)
    # The last request goes to a prefiller that is busy with one for which no decoder waits.
    other_prefiller = engine("prefill", options)
    (unseen,) = decoder.receivers(other_prefiller.address, 7, PROMPT)
    unseen.send_metadata(decoder.pages(TOKENS), ROW)

    step_ends = time.monotonic() + options["lease"] + 1.5
    while time.monotonic() < step_ends:
        for receiver in *streaming.receivers, *queued.receivers, unseen:
            assert receiver.poll() == KVPoll.Transferring, failure_of(receiver)
        time.sleep(0.05)

    for request, pages in (streaming, streaming.source[3:]), (queued, queued.source):
        request.send(pages)
        request.finish()
    (sender,) = other_prefiller.senders(7, PROMPT)
    assert settle([sender], waiting=KVPoll.Bootstrapping) == KVPoll.WaitingForInput
    sender.send(other_prefiller.pages(TOKENS))
    assert settle([unseen]) == KVPoll.Success


def test_sglangs_waiting_timeout_ends_a_prefill_that_is_stuck(engine):
    prefiller = engine("prefill")
    with envs.SGLANG_DISAGGREGATION_WAITING_TIMEOUT.override(1):
        request = HandOff(prefiller, engine("decode"))
    request.send(request.source[:3])
    assert "waiting timeout" in failure_of(request.receivers[0])
    assert "gave the request up" in failure_of(request.senders[0])


def test_a_chunk_is_read_only_once_sglangs_event_has_passed(engine):
    """Under the overlap scheduler on a GPU, each chunk is sent while it is still being written."""
    prefiller = engine("prefill")
    decoder = engine("decode")
    request = HandOff(prefiller, decoder)
    (sender,) = request.senders
    (receiver,) = request.receivers
    first_event = Event()
    sender._next_send_wait_event = first_event
    request.send(request.source[:3])
    assert sender._stream is None

    first_event.synchronize()
    sender._next_send_wait_event = Event()
    request.send(request.source[3:5])
    first_chunk = expected_kv(prefiller, decoder, request, 0, tokens=3 * prefiller.page_size)
    until(lambda: receiver.poll() and decoder.ranks[0].holds(first_chunk), WAIT_SECONDS)

    last_event = Event()
    sender._next_send_wait_event = last_event
    request.send(request.source[5:])
    assert last_event.passed
    request.finish()


@pytest.mark.parametrize("backend", ["shm", "tcp"])
def test_no_line_of_python_runs_once_for_each_page(engine, device, backend):
    pages = 20000
    package = str(Path(kvconn.__file__).parent)
    counts = collections.Counter()

    def trace(frame, event, arg):
        if not frame.f_code.co_filename.startswith(package):
            return None
        counts[frame.f_code.co_filename, frame.f_lineno] += 1
        return trace

    settings = {"device": device, "page_size": 1, "slots": pages}
    options = {"backend": backend, "ring_size": "128MiB"}
    with ExitStack() as stack:
        stack.callback(threading.settrace, None)
        threading.settrace(trace)
        prefiller = engine("prefill", options, **settings)
        decoder = engine("decode", options, **settings)
        stack.callback(sys.settrace, None)
        sys.settrace(trace)
        request = HandOff(prefiller, decoder, prompt=range(pages))
        for chunk in np.split(request.source, 2):
            request.send(chunk)
        request.finish()
    assert decoder.ranks[0].holds(expected_kv(prefiller, decoder, request, 0, tokens=pages))
    ((line, runs),) = counts.most_common(1)
    assert runs < pages / 2, line
