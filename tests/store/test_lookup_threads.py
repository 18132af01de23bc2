"""Which thread searches a store on tmpfs."""

import threading

import pytest
import torch

import kvconn
from kvconn.cache.spec import Group
from kvconn.cache.tensors import GroupedCache
from kvconn.store.search import Search
from tests.helpers.peers import MODEL


@pytest.mark.parametrize(
    ("window", "tokens", "is_short"),
    [(None, 8192, True), (None, 8193, False), (1024, 4096, True), (1024, 4112, False)],
)
def test_only_a_short_search_runs_on_the_callers_thread(
    tmpfs, monkeypatch, window, tokens, is_short
):
    threads = []
    run = Search.run

    def note_and_run(search):
        threads.append(threading.current_thread())
        run(search)

    monkeypatch.setattr(Search, "run", note_and_run)
    eight_heads = kvconn.Layer.packed_kv(torch.zeros(4, 8, 16, 16, dtype=torch.uint8))
    cache = GroupedCache([(Group(16, window=window), {"layer": eight_heads})])
    store = f"file://{tmpfs}"
    with (
        kvconn.Connector(cache, store=store) as connector,
        kvconn.Prefixes(MODEL, [connector.endpoint], store=store) as prefixes,
    ):
        prefixes.look_up("r", range(tokens))
        assert prefixes.grant("r").tokens == 0
    (thread,) = threads
    assert (thread is threading.current_thread()) == is_short
