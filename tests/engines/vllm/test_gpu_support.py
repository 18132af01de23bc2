"""What the adapter does on a GPU host that lacks something, before the model loads."""

import sys
from types import SimpleNamespace

import pytest
import torch

pytest.importorskip("vllm")

from vllm.config import KVTransferConfig, kv_transfer

from kvconn.engines import vllm as plugin
from kvconn.engines.vllm import cache, connector
from tests.helpers.vllm.versions import since

pytestmark = since("0.34")

PREFILLER = {"kv_connector": "kvconn", "kv_role": "kv_producer"}


def ask_as_vllm_first_does():
    plugin.register()
    return KVTransferConfig(**PREFILLER).kv_cache_access()


@pytest.mark.parametrize(
    ("device", "hip", "message"),
    [("cuda", "6.4", "built for ROCm"), ("cuda", None, "pip install cupy"), ("xpu", None, "'xpu'")],
)
def test_a_host_that_cannot_copy_is_refused_at_once(device, hip, message, monkeypatch):
    monkeypatch.setattr("vllm.platforms.current_platform.device_type", device)
    monkeypatch.setattr(torch.version, "hip", hip)
    monkeypatch.setitem(sys.modules, "cupy", None)
    with pytest.raises((ValueError, ImportError), match=message):
        ask_as_vllm_first_does()


@pytest.fixture
def allocating_vmm_cache(monkeypatch):
    """Be a worker that is about to allocate a VMM cache, in a layout that can be exported."""
    layout = SimpleNamespace(is_block_compact=True)
    settings = SimpleNamespace(
        enable_extensible_kv_cache=True,
        kv_cache_layout="LBNHC",
        get_resolved_kv_cache_layout=lambda: layout,
    )
    config = SimpleNamespace(cache_config=settings)
    monkeypatch.setattr(connector, "get_current_vllm_config_or_none", lambda: config)
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(cache, "_gpu_can_export", cache._gpu_can_export.__wrapped__)


def test_export_is_not_asked_of_a_gpu_that_cannot(allocating_vmm_cache, monkeypatch):
    reasons = {0: None, 1: "operation not supported"}  # By the kinds of handle that are asked for.
    monkeypatch.setattr("vllm.utils.vmm_driver.vmm_unavailable_reason", reasons.get)
    assert ask_as_vllm_first_does() == kv_transfer.KVCacheAccess.IN_PROCESS


@pytest.mark.gpu
def test_export_is_asked_of_a_gpu_that_can(request):
    torch.zeros(1, device="cuda")
    request.getfixturevalue("allocating_vmm_cache")
    assert ask_as_vllm_first_does() == kv_transfer.KVCacheAccess.EXPORTS_FD
