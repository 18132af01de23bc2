"""The plug-in's entry point, its options, and what makes start-up fail."""

import os
import re
import subprocess
import sys
from types import SimpleNamespace

import pytest

from tests.helpers import ROOT
from tests.helpers.sglang import NEEDS_SGLANG
from tests.helpers.sglang.servers import plugin_environment

pytest.importorskip("sglang", reason=NEEDS_SGLANG)

from tests.helpers.sglang import cpu  # noqa: F401  Much of SGLang imports only with its stand-ins.

# isort: split
from sglang.srt.plugins.hook_registry import HookRegistry

from kvconn.engines.sglang.handoff import hooks, settings
from tests.helpers.sglang.models import in_server

IN_A_NEW_PROCESS = """
import sys
import tests.helpers.sglang.cpu
from sglang.srt.disaggregation import utils
from sglang.srt.plugins import load_plugins
from sglang.srt.plugins.hook_registry import HookRegistry

try:
    utils.TransferBackend("kvconn")
except ValueError:
    print("refused without the plug-in")
sys.modules["mooncake"] = None
load_plugins()
utils.get_kv_class(utils.TransferBackend("fake"), utils.KVClassType.SENDER)
print(*sorted(name for name in sys.modules if name.startswith("kvconn")))
print(len(HookRegistry._hooks), "hooks")
backend = utils.TransferBackend("kvconn")
print(utils.get_kv_class(backend, utils.KVClassType.SENDER).__module__)
print(utils.get_kv_class(utils.TransferBackend.FAKE, utils.KVClassType.SENDER).__name__)
"""


@pytest.mark.slow
def test_the_plugin_does_nothing_until_kvconn_is_asked_for(tmp_path):
    environment = os.environ | plugin_environment(tmp_path)
    command = [sys.executable, "-c", IN_A_NEW_PROCESS]
    done = subprocess.run(command, env=environment, cwd=ROOT, capture_output=True, text=True)
    assert done.stdout.splitlines()[-5:] == [
        "refused without the plug-in",
        "kvconn kvconn.engines kvconn.engines.sglang kvconn.engines.sglang.plugin",
        "0 hooks",
        "kvconn.engines.sglang.handoff.prefill",
        "FakeKVSender",
    ], done.stderr


@pytest.mark.slow
def test_a_hook_that_does_not_take_is_an_error(monkeypatch):
    def refuse(target, hooks):
        raise TypeError("SGLang only logs this")

    monkeypatch.setattr(HookRegistry, "_hooks", type(HookRegistry._hooks)(list))
    monkeypatch.setattr(HookRegistry, "_patched", set())
    monkeypatch.setattr(HookRegistry, "_apply_target", refuse)
    with pytest.raises(RuntimeError, match="could not hook"):
        hooks.install(object())


def test_options_are_read_as_in_vllm(monkeypatch):
    given = '{"host":"10.0.0.5","timeout":"1.5s","encrypt":"True","store_namespace":7}'
    monkeypatch.setenv(settings.VARIABLE, given)
    options, namespace = settings.read_settings()
    assert (options.host, options.timeout, options.encrypt) == ("10.0.0.5", 1.5, True)
    assert namespace == "7"


@pytest.mark.parametrize(
    "given, message",
    [
        ("host=10.0.0.5", "a JSON object"),
        ('["host"]', "a JSON object"),
        ('{"hots":"10.0.0.5"}', "the nearest is 'host'"),
        ('{"store":"redis://:password@127.0.0.1"}', "store has no effect"),
        ('{"backend":"Store"}', "cannot hand off through a store"),
        ('{"lease":"soon"}', "lease='soon'"),
    ],
)
def test_a_bad_option_is_explained(monkeypatch, given, message):
    monkeypatch.setenv(settings.VARIABLE, given)
    with pytest.raises(ValueError, match=message) as raised:
        settings.read_settings()
    assert "password" not in str(raised.value)


def test_the_manual_lists_every_option_and_refused_flag():
    manual = (ROOT / "docs/sglang-handoff.md").read_text()
    flags = [f"--{name.replace('_', '-')}" for name in settings.UNSUPPORTED_FLAGS]
    assert {*settings.OPTIONS, *flags} <= set(re.findall(r"`([\w-]+)`", manual))


@pytest.mark.parametrize(
    "arguments, named",
    [
        ({"enable_unified_memory": True}, "--enable-unified-memory"),
        ({"pp_size": 2}, "pipeline parallelism"),
        ({"disaggregation_decode_allocation_policy": "prefill_complete"}, "prefill_complete"),
    ],
)
def test_a_feature_that_cannot_be_handed_off_is_refused(arguments, named):
    kv_args = SimpleNamespace(state_types=[])
    with in_server():
        settings.refuse_unsupported(kv_args)
    with in_server(**arguments), pytest.raises(ValueError, match=named):
        settings.refuse_unsupported(kv_args)
