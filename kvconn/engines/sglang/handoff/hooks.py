"""The hooks through which SGLang reaches the backend.

SGLang gives a backend neither its pools nor its requests, so hooks pass those on as well.
"""

import pkgutil
from collections.abc import Callable
from functools import partial
from typing import Any

from sglang.srt.disaggregation.base import KVArgs
from sglang.srt.disaggregation.mode import DisaggregationMode
from sglang.srt.disaggregation.utils import KVClassType
from sglang.srt.managers.io_struct import TokenizedGenerateReqInput
from sglang.srt.plugins.hook_registry import HookRegistry, HookType

from kvconn.engines.sglang.handoff.bootstrap import BootstrapServer
from kvconn.engines.sglang.handoff.decode import DecodeManager, Receiver
from kvconn.engines.sglang.handoff.manager import Manager
from kvconn.engines.sglang.handoff.prefill import PrefillManager, Sender
from kvconn.engines.sglang.handoff.settings import read_settings, refuse_unsupported

_GET_CLASS = "sglang.srt.disaggregation.utils.get_kv_class"
_SEND_REQUEST = "sglang.srt.managers.tokenizer_manager.TokenizerManager._send_one_request"
_PREFILL_QUEUE = "sglang.srt.disaggregation.prefill.PrefillBootstrapQueue"
_DECODE_QUEUE = "sglang.srt.disaggregation.decode.DecodePreallocQueue"


def install(backend: object) -> None:
    """Make SGLang use kvconn for `backend`, or raise RuntimeError if a hook does not take."""
    hooks: dict[str, tuple[Callable[..., Any], HookType]] = {
        _GET_CLASS: (partial(_get_class, backend), HookType.AROUND),
        _SEND_REQUEST: (_replace_bad_room, HookType.BEFORE),
        f"{_PREFILL_QUEUE}._init_kv_manager": (_start_manager, HookType.AFTER),
        f"{_PREFILL_QUEUE}.create_sender": (_open_sender, HookType.AFTER),
        f"{_DECODE_QUEUE}._init_kv_manager": (_start_manager, HookType.AFTER),
        f"{_DECODE_QUEUE}.add": (_replace_bad_host, HookType.BEFORE),
        f"{_DECODE_QUEUE}._create_receiver_and_enqueue": (_open_receiver, HookType.AFTER),
    }
    originals = {target: _find(target) for target in hooks}
    for target, (hook, hook_type) in hooks.items():
        HookRegistry.register(target, hook, hook_type)
    HookRegistry.apply_hooks()
    for target, original in originals.items():
        if _find(target) is original:
            raise RuntimeError(
                f"kvconn could not hook {target}. If another plug-in hooks it too, leave that one "
                "out of SGLANG_PLUGINS"
            )


def _find(target: str) -> object:
    try:
        return pkgutil.resolve_name(target)
    except AttributeError:  # `resolve_name` also raises this for a module that fails to import.
        message = f"cannot import {target}; kvconn needs SGLang 1.0, with all that it depends on"
        raise RuntimeError(message) from None


def _get_class(
    ours: object, original: Callable[..., Any], transfer_backend: object, class_type: KVClassType
) -> Any:
    if transfer_backend is not ours:
        return original(transfer_backend, class_type)
    classes = {
        KVClassType.KVARGS: KVArgs,
        KVClassType.MANAGER: _make_manager,
        KVClassType.SENDER: Sender,
        KVClassType.RECEIVER: Receiver,
        KVClassType.BOOTSTRAP_SERVER: BootstrapServer,
    }
    return classes[class_type]


def _make_manager(
    args: KVArgs, mode: DisaggregationMode, server_args: object, is_mla_backend: bool = False
) -> Manager:
    refuse_unsupported(args)
    manager_class = PrefillManager if mode == DisaggregationMode.PREFILL else DecodeManager
    return manager_class(args, read_settings())


def _start_manager(manager: Manager, queue: Any) -> None:
    manager.start(queue.scheduler, queue.token_to_kv_pool, queue.draft_token_to_kv_pool)


def _open_sender(_: None, queue: object, req: Any, *args: object, **kwargs: object) -> None:
    if isinstance(req.disagg_kv_sender, Sender):  # A health check has one of SGLang's own.
        req.disagg_kv_sender.open(req.origin_input_ids)


def _replace_bad_room(manager: object, request: object) -> None:
    """Keep a list of rooms for a single prompt from leaving the HTTP server's process.

    With a data-parallel prefiller, SGLang divides the room on both servers, and a list crashes
    them. The room 0 only fails its request.
    """
    if isinstance(request, TokenizedGenerateReqInput) and isinstance(request.bootstrap_room, list):
        request.bootstrap_room = 0


def _replace_bad_host(queue: object, req: Any, *args: object, **kwargs: object) -> None:
    """SGLang crashes if a client's `bootstrap_host` is no string. An empty one only fails."""
    if not isinstance(req.bootstrap_host, str):
        req.bootstrap_host = ""


def _open_receiver(decode_req: Any, *args: object, **kwargs: object) -> None:
    if isinstance(decode_req.kv_receiver, Receiver):
        decode_req.kv_receiver.open(decode_req.req.origin_input_ids, decode_req.is_rebootstrap)
