"""How a LoRA adapter is identified, and when it is in doubt."""

import contextlib
import os
import time
from types import SimpleNamespace

import pytest

from kvconn.engines.vllm import lora
from kvconn.errors import TransferError
from tests.helpers.models import write_adapter
from tests.helpers.peers import until

TICK = 0.02  # A file's times move in steps that are shorter than this.


@pytest.fixture
def adapters():
    with contextlib.closing(lora.Adapters(loads_late=True)) as adapters:
        yield adapters


def request(path, adapter_id, in_place=False):
    return SimpleNamespace(lora_path=str(path), lora_int_id=adapter_id, load_inplace=in_place)


def doubt(adapters, *arguments):
    """Return why an adapter is in doubt, or "" if it is not."""
    try:
        adapters.identify(request(*arguments))
    except TransferError as error:
        return str(error)
    return ""


def test_an_adapter_is_known_by_its_content_until_its_files_change(adapters, tmp_path):
    here = write_adapter(tmp_path / "here", 1)
    first = adapters.identify(request(here, 1))
    assert first.storable
    assert first == adapters.identify(request(write_adapter(tmp_path / "there", 1), 2))
    other = adapters.identify(request(write_adapter(tmp_path / "other", 20), 3))
    assert other != first

    write_adapter(tmp_path / "here", 20)
    assert "has changed" in doubt(adapters, here, 1)
    assert adapters.identify(request(here, 4)) == other._replace(storable=False)


def test_an_id_keeps_its_first_path_unless_it_is_loaded_in_place(adapters, tmp_path):
    old = write_adapter(tmp_path / "old", 1)
    new = write_adapter(tmp_path / "new", 2)
    assert not doubt(adapters, old, 1)
    assert "has changed" in doubt(adapters, new, 1)
    assert not doubt(adapters, new, 1, True)
    assert "has changed" in doubt(adapters, old, 1)


def test_an_adapter_that_is_newer_than_the_engine_is_not_stored(tmp_path, monkeypatch):
    for name in "kept", "swapped", "spare":
        write_adapter(tmp_path / name, 1)
    time.sleep(TICK)
    monkeypatch.setattr(lora, "_STARTED_NS", time.time_ns())
    time.sleep(TICK)
    (tmp_path / "swapped").rename(tmp_path / "old")
    (tmp_path / "spare").rename(tmp_path / "swapped")
    (tmp_path / "link").symlink_to("kept")
    write_adapter(tmp_path / "new", 1)
    with contextlib.closing(lora.Adapters(loads_late=False)) as adapters:
        for number, name in enumerate(["kept", "swapped", "link", "new"]):
            assert adapters.identify(request(tmp_path / name, number)).storable == (name == "kept")


def test_a_name_on_the_hub_stands_for_the_files_in_the_cache(adapters, tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    repository = tmp_path / "models--someone--adapter"
    snapshot = write_adapter(repository / "snapshots" / "abc", 1)
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text("abc")
    local = adapters.identify(request(snapshot, 1))
    assert adapters.identify(request("someone/adapter", 2)) == local._replace(storable=False)
    assert "cannot read" in doubt(adapters, "someone/absent", 3)
    assert "cannot read" in doubt(adapters, "no\0path", 4)


def test_what_changed_while_a_read_hung_stays_in_doubt(adapters, tmp_path, monkeypatch):
    steady = write_adapter(tmp_path / "steady", 1)
    edited = write_adapter(tmp_path / "edited", 1)
    pipe = tmp_path / "adapter_config.json"
    os.mkfifo(pipe)
    time.sleep(TICK)
    with monkeypatch.context() as patch:
        patch.setattr(lora, "READ_SECONDS", 0.05)
        for number, path in enumerate([tmp_path, steady, edited]):
            assert "has taken over" in doubt(adapters, path, number)
    time.sleep(TICK)
    write_adapter(tmp_path / "edited", 2)  # The workers may hold either version.
    pipe.write_text("{}")
    until(lambda: not doubt(adapters, steady, 1))
    assert "has changed" in doubt(adapters, edited, 2)


def test_an_engine_remembers_a_limited_number_of_adapters(adapters, tmp_path, monkeypatch):
    monkeypatch.setattr(lora, "MAX_ADAPTERS", 2)
    path = write_adapter(tmp_path / "a", 1)
    refused = [bool(doubt(adapters, path, number)) for number in (1, 2, 3, 4, 1)]
    assert refused == [False, False, True, True, False]
    assert "has seen 2 adapters" in doubt(adapters, write_adapter(tmp_path / "b", 2), 1, True)
    assert "has changed" in doubt(adapters, path, 1)
