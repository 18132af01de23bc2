"""The plugin in a vLLM that it was not made for, and under other names."""

import logging
import sys
from importlib.metadata import EntryPoint
from types import SimpleNamespace

import pytest

pytest.importorskip("vllm")

import vllm
from PIL import Image
from vllm.config import KVTransferConfig
from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory
from vllm.distributed.kv_transfer.kv_connector.v1 import base
from vllm.lora.request import LoRARequest
from vllm.multimodal.parse import MultiModalDataParser
from vllm.multimodal.processing.inputs import ProcessorInputs
from vllm.plugins import load_general_plugins
from vllm.v1.engine.input_processor import InputProcessor

from kvconn.cli.doctor.engine import check_vllm
from kvconn.cli.doctor.settings import Settings
from kvconn.config.options import Options
from kvconn.engines import vllm as plugin
from kvconn.engines.vllm import compat
from kvconn.engines.vllm.connector import KVConnConnector
from tests.helpers.models import random_prompt
from tests.helpers.vllm.configs import engine_config, write_model
from tests.helpers.vllm.rig_kinds import PLAIN
from tests.helpers.vllm.versions import before, since


@pytest.fixture(autouse=True)
def unregistered(monkeypatch, caplog):
    """Start each test as a process does that has not loaded the plugin."""
    load_general_plugins()  # vLLM does this only once, and later tests need the real registry.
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
    [
        ("0.35.2.dev1+gabc", True),
        ("0.32.1", True),
        ("0.36.0", False),
        ("0.350.0", False),
        ("dev", False),
        ("0.1.dev20+gabc", False),  # This is a build from a checkout with no tags.
    ],
)
@since(compat.NEWEST)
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


@pytest.mark.parametrize("version", ["0.31.1", "0.9.2"])
def test_a_version_that_is_too_old_is_refused(version, monkeypatch):
    monkeypatch.setattr(vllm, "__version__", version)
    with pytest.raises(RuntimeError, match=rf"vLLM {version}: it supports 0.32 to 0.35. Run: pip"):
        load()
    assert diagnose()["vllm"].level == "fail"


def test_doctor_names_the_features_that_are_off():
    expected = {
        "0.32": ["sleep mode", "profiling", "loading while", "polling", "the first token"],
        "0.33": ["loading while", "polling", "the first token"],
        "0.34": ["polling"],
        "0.35": [],
    }[compat.minor_version()]
    notes = [found for found in check_vllm(Settings(Options())) if found.check == "feature"]
    for note, name in zip(notes, expected, strict=True):
        assert note.text.startswith(name)
        assert note.level == "note"


def read_settings(folder, options, in_multi_connector=False, **arguments):
    """Do what `vllm serve` does before it starts any process."""
    plugin.register()
    transfer = {"kv_connector": "kvconn", "kv_role": "kv_both"}
    transfer["kv_connector_extra_config"] = options
    if in_multi_connector:
        children = {"connectors": [transfer]}
        transfer = transfer | {"kv_connector": "MultiConnector"}
        transfer["kv_connector_extra_config"] = children
    transfer_config = KVTransferConfig(**transfer)
    return engine_config(write_model(folder), kv_transfer_config=transfer_config, **arguments)


@before("0.34")
@pytest.mark.parametrize("in_multi_connector", [False, True])
def test_a_bad_option_fails_before_the_model_loads(tmp_path, in_multi_connector):
    with pytest.raises(ValueError, match="timeout"):
        read_settings(tmp_path, {"timeuot": 5}, in_multi_connector)


@pytest.mark.parametrize("setting", ["enable_sleep_mode", "enable_cumem_allocator"])
def test_sleep_mode_is_refused_where_vllm_would_not_announce_a_sleep(
    tmp_path, setting, monkeypatch
):
    for check in "is_sleep_mode_available", "is_cumem_allocator_available":
        monkeypatch.setattr(f"vllm.platforms.current_platform.{check}", lambda: True)
    if hasattr(base.KVConnectorBase_V1, "unregister_kv_caches"):
        compat.check_settings(read_settings(tmp_path, {}, **{setting: True}))
        return
    with pytest.raises(ValueError, match=r"sleep mode .* Remove --enable-sleep-mode .* vLLM 0\.33"):
        read_settings(tmp_path, {}, **{setting: True})


def test_two_adapters_of_one_name_give_an_image_different_names():
    load()
    processor = SimpleNamespace(lora_config=SimpleNamespace(enable_tower_connector_lora=True))
    adapters = LoRARequest("same", 1, "first"), LoRARequest("same", 2, "second")
    names = {InputProcessor._get_mm_identifier(processor, "hash", each) for each in adapters}
    assert len(names) == 2
    assert InputProcessor._get_mm_identifier(processor, "hash", None) == "hash"


def test_a_clients_uuid_cannot_be_the_name_of_another_image():
    def name(color, uuid=None):
        images = MultiModalDataParser().parse_mm_data({"image": Image.new("RGB", (4, 4), color)})
        inputs = ProcessorInputs([1], images, {"image": [uuid]})
        return inputs.get_mm_hashes("model", "sha256")["image"]

    load()
    [red] = name("red")
    assert name("red") == [red]
    assert name("blue", uuid=red) != [red]
    assert name("blue", uuid="latest.png") == name("red", uuid="latest.png")


@pytest.mark.parametrize("store", [False, True], ids=["hand-off", "store"])
def test_prompt_logprobs_load_nothing_even_if_the_prefix_cache_may_be_read(rig, store):
    plugin.register()
    prefiller = rig(PLAIN, store)
    decoder = rig(PLAIN, store)
    prompt = random_prompt(100, "scored")
    prefiller.decode(prompt)
    prefiller.clear_prefix_cache()  # This waits for the save.

    def loaded(**sampling):
        params = {} if store else prefiller.prefill(prompt)
        request = decoder.submit(prompt, inputs={"sampling": sampling}, **params)
        tokens = decoder.run(request).loaded_tokens
        decoder.clear_prefix_cache()
        return tokens

    assert loaded(skip_reading_prefix_cache=False) >= 96
    assert loaded(skip_reading_prefix_cache=False, prompt_logprobs=1) == 0
    prefiller.drain()


@before("0.34")
def test_the_log_names_runner_v1_even_if_the_first_token_is_off_anyway(rig, monkeypatch, caplog):
    caplog.set_level(logging.INFO, compat.log.name)
    monkeypatch.setattr("vllm.config.VllmConfig.use_v2_model_runner", False)
    plugin.register()
    rig(PLAIN, first_token=False)
    assert compat.RUNNER_V1 in caplog.text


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
