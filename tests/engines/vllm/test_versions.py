"""The plugin in a vLLM that it was not made for, and under other names."""

import logging
import sys
from importlib.metadata import EntryPoint

import pytest

pytest.importorskip("vllm")

import vllm
from vllm.config import KVTransferConfig
from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory
from vllm.distributed.kv_transfer.kv_connector.v1 import base

from kvconn.cli.doctor.engine import check_vllm
from kvconn.cli.doctor.settings import Settings
from kvconn.config.options import Options
from kvconn.engines import vllm as plugin
from kvconn.engines.vllm import compat
from kvconn.engines.vllm.connector import KVConnConnector


@pytest.fixture(autouse=True)
def unregistered(monkeypatch, caplog):
    """Start each test as a process does that has not loaded the plugin."""
    monkeypatch.setattr(KVConnectorFactory, "_registry", {})
    monkeypatch.setattr(plugin, "hide_passwords", lambda: None)
    monkeypatch.setattr(compat.log, "handlers", [caplog.handler])
    monkeypatch.setattr(compat.log, "propagate", False)
    monkeypatch.setenv(compat.WARNED, "")
    monkeypatch.delenv("VLLM_PLUGINS", raising=False)


def load(name="kvconn", **fields):
    """Find the connector's class as vLLM does."""
    plugin.register()
    config = KVTransferConfig(kv_connector=name, kv_role="kv_both", **fields)
    return KVConnectorFactory.get_connector_class(config)


def diagnose(**settings):
    return {found.check: found for found in check_vllm(Settings(Options(), **settings))}


@pytest.mark.parametrize(
    ("version", "tested"),
    [("0.35.2.dev1+gabc", True), ("0.36.0", False), ("0.350.0", False), ("dev", False)],
)
def test_an_untested_version_gets_one_warning_and_only_when_kvconn_is_used(
    version, tested, monkeypatch, caplog
):
    monkeypatch.setattr(vllm, "__version__", version)
    plugin.register()
    assert not caplog.messages
    assert load() is load() is KVConnConnector
    assert len(caplog.messages) == (0 if tested else 1)
    for warning in caplog.messages:
        assert version in warning
        assert "0.35" in warning
    assert diagnose()["vllm"].level == ("ok" if tested else "warn")


def test_a_hook_that_vllm_would_never_call_is_named(monkeypatch):
    monkeypatch.delattr(base.KVConnectorBase_V1, "has_pending_push_work")
    with pytest.raises(RuntimeError, match=r"vLLM 0\.3.* no has_pending_push_work\. .*pip inst"):
        load()
    assert diagnose()["vllm"].level == "fail"


def test_an_import_that_vllm_lacks_is_named(monkeypatch):
    monkeypatch.delitem(sys.modules, KVConnConnector.__module__)
    monkeypatch.delattr(base, "SupportsHMA")
    with pytest.raises(RuntimeError, match=r"vLLM 0\.3.*'SupportsHMA'.*\. Run: pip install"):
        load()


def test_registering_never_stops_vllm(monkeypatch, caplog):
    caplog.set_level(logging.INFO)
    monkeypatch.setitem(sys.modules, KVConnectorFactory.__module__, None)
    assert not plugin.register()
    assert not caplog.messages
    assert diagnose()["plugin"].level == "fail"


def test_the_removed_connector_names_its_successor():
    with pytest.raises(ValueError, match='Use "kv_connector":"kvconn"'):
        load("P2pNcclConnector")


def test_another_plugin_can_have_the_removed_connectors_name(monkeypatch):
    other = EntryPoint("p2p", "p2p_revived:register", plugin.PLUGINS)
    monkeypatch.setattr(plugin, "entry_points", lambda group: [other])
    plugin.register()
    assert list(KVConnectorFactory._registry) == ["kvconn", "KVConnConnector"]


def test_it_loads_under_a_name_that_dynamo_knows(tmp_path, monkeypatch):
    line = "from kvconn.engines.vllm import kvconn as NeuronNixlConnector"
    (tmp_path / "kvconn_for_dynamo.py").write_text(line)
    monkeypatch.syspath_prepend(tmp_path)
    found = load("NeuronNixlConnector", kv_connector_module_path="kvconn_for_dynamo")
    assert found is KVConnConnector


@pytest.mark.parametrize(
    ("allowed", "by_path", "level"),
    [
        ("a,kvconn", False, "ok"),
        ("a, kvconn", False, "fail"),
        ("", False, "fail"),
        ("", True, "ok"),
    ],
)
def test_doctor_reads_vllm_plugins_as_vllm_does(allowed, by_path, level, monkeypatch):
    monkeypatch.setenv("VLLM_PLUGINS", allowed)
    assert diagnose(by_path=by_path)["plugin"].level == level
