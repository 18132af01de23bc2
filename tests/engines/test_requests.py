"""The table of requests, with no engine."""

import logging

from kvconn.engines.requests import TRANSITIONS, LoadSource, Phase, RequestTable


def reachable_from(first):
    seen = {first}
    waiting = [first]
    while waiting:
        new = TRANSITIONS[waiting.pop()] - seen
        seen |= new
        waiting += new
    return seen


def add_and_move(table, request_id, *phases):
    state = table.add(request_id, prompt=None, now=0.0)
    for phase in phases:
        table.move(state, phase)
    return state


def test_every_phase_can_be_reached_and_leads_to_the_end():
    assert reachable_from(Phase.WAITING) == set(Phase)
    for phase in Phase:
        assert Phase.DONE in reachable_from(phase)


def test_a_record_is_filed_under_its_phase_until_it_is_done(caplog):
    table = RequestTable()
    state = add_and_move(table, "a")
    for phase in Phase.LOADING, Phase.LOAD_ENDED, Phase.PREFILLING, Phase.GENERATING:
        table.move(state, phase)
        assert table.in_phase(phase) == {"a": state}
        assert table.get("a") is state
        assert len(table) == 1
    table.move(state, Phase.DONE)
    assert table.get("a") is None
    assert len(table) == 0
    assert not caplog.messages


def test_a_load_outlives_its_request():
    table = RequestTable()
    state = add_and_move(table, "a", Phase.LOADING, Phase.DRAINING)
    state.source = LoadSource.STORE
    assert table.get("a") is None
    assert table.loading("a") is state
    assert table.any_loading_from(LoadSource.STORE)
    assert not table.any_loading_from(LoadSource.PEER)
    table.move(state, Phase.DONE)
    assert table.loading("a") is None


def test_a_lease_outlives_its_request_and_leaves_its_id_free():
    table = RequestTable()
    leased = add_and_move(table, "a", Phase.PREFILLING, Phase.GENERATING, Phase.LEASED)
    newer = add_and_move(table, "a")
    assert table.in_phase(Phase.LEASED) == {"a": leased}
    table.move(leased, Phase.DONE)
    assert table.get("a") is newer
    assert list(table.unfinished()) == [newer]


def test_an_unexpected_move_is_made_and_logged_once(caplog):
    table = RequestTable()
    for request_id in "a", "b":
        state = add_and_move(table, request_id, Phase.LOAD_FAILED)
        assert state.phase is Phase.LOAD_FAILED
    (record,) = caplog.records
    assert record.levelno == logging.ERROR
    assert "'a' went from waiting to load_failed" in record.getMessage()
