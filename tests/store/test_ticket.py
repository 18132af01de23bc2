"""A hand-off through a store: the decoder checks the ticket, and then waits for the prompt."""

import threading
import time
from dataclasses import replace

import pytest

import kvconn
from kvconn.errors import Cause
from kvconn.store.backends.file import FileStore
from tests.helpers.store.engines import KV, prompt, tp
from tests.helpers.transports import sharded


@pytest.mark.parametrize("length", [1, 17, 256, 600])
def test_a_hand_off_is_waited_for_and_brings_the_last_partial_block(start, length):
    prefiller = start(*tp(KV, 2))
    decoder = start(KV)
    tokens = prompt(length)
    prefiller.find(tokens)
    save = prefiller.prefixes.save("r", prefiller.compute(tokens), length, hand_off=True)
    ticket = prefiller.prefixes.offer("r")
    decoder.prefixes.look_up("r", tokens, ticket=ticket)
    assert decoder.prefixes.grant("r", 0.1) is None
    late_save = threading.Timer(0.1, lambda: prefiller.start(saves=[save]))
    late_save.start()
    assert decoder.load(tokens, ticket=ticket) == length
    late_save.join()


def test_a_hand_off_that_never_arrives_ends_after_the_timeout(start):
    prefiller = start(KV)
    decoder = start(KV, timeout=0.3)
    tokens = prompt(300)
    prefiller.save(tokens[:256])
    prefiller.find(tokens)
    prefiller.prefixes.save("r", range(80), 300, hand_off=True)  # No rank is ever given this save.
    assert decoder.find(tokens, ticket=prefiller.prefixes.offer("r")) == 256
    assert "raise the option timeout" in decoder.prefixes.why_incomplete().message


@pytest.mark.slow
def test_a_hand_off_is_waited_for_while_entries_arrive_that_complete_no_chunk(start, monkeypatch):
    prefiller = start(replace(KV, heads=8))  # A chunk has an entry for each head.
    decoder = start(replace(KV, heads=8), timeout=1)
    tokens = prompt(256)
    prefiller.find(tokens)
    save = prefiller.prefixes.save("r", prefiller.compute(tokens), 256, hand_off=True)
    real_put = FileStore.put
    link = threading.Lock()

    def slow_put(*args):
        with link:
            time.sleep(0.25)
            real_put(*args)

    monkeypatch.setattr(FileStore, "put", slow_put)
    prefiller.start(saves=[save])
    assert decoder.load(tokens, ticket=prefiller.prefixes.offer("r")) == 256


def assert_refused(decoder, tokens, ticket, words, cause):
    with pytest.raises(kvconn.TransferError, match=words) as raised:
        decoder.find(tokens, ticket=ticket)
    assert raised.value.cause == cause


def test_a_ticket_that_does_not_fit_names_the_cause(start):
    prefiller = start(KV)
    tokens = prompt(40)
    prefiller.find(tokens)
    with pytest.raises(kvconn.TransferError, match="did not take"):
        prefiller.prefixes.offer("r")
    prefiller.save(tokens, hand_off=True)
    ticket = prefiller.prefixes.offer("r")

    other_model = start(KV, model={"weights": "other"})
    assert_refused(other_model, tokens, ticket, "other weights", Cause.OTHER_MODEL)
    pipelined = start(*sharded(KV, 1, [("a",), ("b",)]))
    assert_refused(pipelined, tokens, ticket, "another PP", Cause.OTHER_CACHE)
    updated = start(KV)
    updated.prefixes.reset()
    assert_refused(updated, tokens, ticket, "reset 0 times and this one 1", Cause.OTHER_MODEL)
    assert_refused(prefiller, tokens[1:], ticket, "another prompt", Cause.OTHER_PROMPT)
    assert_refused(prefiller, tokens, ticket[:-8], "bad signature", Cause.SECRET)
    not_for_a_store = "not for a hand-off through a store"
    assert_refused(prefiller, tokens, ticket[6:], not_for_a_store, Cause.BAD_TICKET)

    # Engines that have been reset equally often hand off again.
    prefiller.prefixes.reset()
    prefiller.save(tokens, hand_off=True)
    assert updated.load(tokens, ticket=prefiller.prefixes.offer("r")) == 40
