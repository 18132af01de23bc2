"""After a weight update, an engine neither loads from the store nor saves to it."""

import importlib
import inspect
import re
import sys
from operator import attrgetter
from types import ModuleType

import pytest

from tests.helpers.sglang import NEEDS_SGLANG

pytest.importorskip("sglang", reason=NEEDS_SGLANG)

from sglang.srt.runtime_context import get_context

from kvconn.engines.sglang import updates
from tests.helpers.sglang.models import KEY, in_server, save_page, write_model
from tests.helpers.sglang.pools import slots


@pytest.fixture
def runner():
    """Return the module of SGLang's model runner, which takes several seconds to import."""
    return importlib.import_module(updates.RUNNER_MODULE)


@pytest.mark.slow
@pytest.mark.parametrize("change", [{"weight_version": "2"}, {"model_path": "/elsewhere"}])
def test_an_update_that_sglang_records_ends_the_use_of_the_store(attach, pool, tmp_path, change):
    with in_server(model_path=write_model(tmp_path / "model")):
        backend = attach(pool)
        save_page(backend, pool)
        get_context().override("an update", **change)
        assert not backend.exists(KEY)
        assert backend.batch_get_v1([KEY], slots(pool, [1])) == [False]
        assert backend.batch_set_v1(["new"], slots(pool, [1])) == [False]


@pytest.mark.slow
@pytest.mark.parametrize("writer", updates.WEIGHT_WRITERS)
def test_an_update_counts_even_if_it_fails(attach, pool, runner, monkeypatch, caplog, writer):
    monkeypatch.setattr(updates, "_writer_calls", 0)  # This also resets the count afterwards.
    backend = attach(pool)
    save_page(backend, pool)
    assert backend.exists(KEY)
    assert "to watch" not in caplog.text

    method = attrgetter(writer)(runner)
    with in_server(), pytest.raises(AttributeError, match="NoneType"):
        method(None)
    assert not backend.exists(KEY)
    with pytest.raises(ValueError, match="earlier weights"):
        attach(pool)


@pytest.mark.slow
def test_every_method_that_sglang_marks_as_changing_weights_is_watched(runner):
    source = inspect.getsource(runner.WeightUpdater)
    marked = re.findall(r"@_in_weight_scope\s+def (\w+)", source)
    assert marked
    for name in marked:
        assert f"WeightUpdater.{name}" in updates.WEIGHT_WRITERS


def test_an_sglang_whose_updates_cannot_be_watched_gets_a_warning(
    attach, pool, monkeypatch, caplog
):
    monkeypatch.setitem(sys.modules, updates.RUNNER_MODULE, ModuleType("moved"))
    save_page(attach(pool), pool)
    assert "Send a new weight_version" in caplog.text
