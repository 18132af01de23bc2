"""kvconn's adapter for vLLM. This file is the plugin, which vLLM loads in every process.

Most of those processes never use kvconn, so the plugin only registers the connector's name and
keeps passwords out of the log. The rest is imported when vLLM looks that name up:

    connector   vLLM's hooks, and all that a worker does
    scheduler   a request's way through the scheduler; it calls the next three
    prefill     the prefiller's side of a direct hand-off, with the help of `streams`
    decode      the decoder's side of a direct hand-off
    store       lookups, loads and saves, with the help of `saves`
    answers     saves of generated tokens
    first_token the prefiller's token as the first token, with `token_rules` and `sampling`
    cache       vLLM's cache and block tables in kvconn's terms
    identity    what the engine's KV depends on
    prompt      what a request's KV depends on, with the help of `lora`, `media` and `inputs`
    causality   whether a position's KV depends on later tokens
    updates     weight updates and resets, with the help of `weights`, `weight_sums` and `stale`
    calls       which requests belong to one HTTP call
    legs        what a router asks of a request, and the reply to it
    params      the `kv_transfer_params` that a router carries
    api_server  additions to the HTTP server: `draining`, `intake` and `probes`
    compat      everything that depends on vLLM's version or on its private names
    metrics, kv_events, profiling
"""

import functools
import logging
from contextlib import suppress
from importlib.metadata import entry_points
from typing import Any

from kvconn.config import retired
from kvconn.config.urls import without_passwords
from kvconn.engines.vllm import compat
from kvconn.engines.vllm.compat.offloading import warn_when_replaced

log = logging.getLogger(__name__)

NAME = "kvconn"
CLASS_NAME = "KVConnConnector"  # A MultiConnector finds its children's metrics by this name.
PLUGINS = "vllm.general_plugins"


def register() -> bool:
    """Register the connector with vLLM, and return whether that worked.

    This never raises. An error would stop every vLLM in this environment, with or without kvconn.
    """
    hide_passwords()
    try:
        if compat.is_registered(CLASS_NAME):  # Each lookup of the connector comes here again.
            return True
        names = [NAME, CLASS_NAME]
        # Under the name of the connector that vLLM removed, kvconn explains what replaces it. A
        # name can be registered only once, though, and another plugin may bring that one back.
        if not _has_other_plugins():
            names.append(retired.CONNECTOR)
        for name in names:
            if not compat.is_registered(name):
                compat.register_connector(name, __name__)
        warn_when_replaced((NAME, CLASS_NAME))
    except Exception:
        log.debug("kvconn: cannot register with this vLLM; run `kvconn doctor`", exc_info=True)
        return False
    return True


def __getattr__(name: str) -> type:
    """Give vLLM the connector's class, which it looks up here by the name that the user gave."""
    if name == retired.CONNECTOR:
        raise ValueError(retired.CONNECTOR_ADVICE)
    if name not in (NAME, CLASS_NAME):
        raise AttributeError(name)
    register()  # With `kv_connector_module_path`, vLLM comes here even if plugins are off.
    connector = compat.load_connector()
    compat.warn_if_untested()
    compat.call_first_hook(connector)
    with suppress(ImportError, AttributeError):  # Without the marks, media are never shared.
        compat.mark_hashed_media()

    from kvconn.engines.vllm import api_server
    from kvconn.engines.vllm.cache import check_platform

    check_platform()  # vLLM comes here while it reads its settings, before the model loads.
    api_server.install()
    return connector


def _has_other_plugins() -> bool:
    packages = {plugin.module.partition(".")[0] for plugin in entry_points(group=PLUGINS)}
    return bool(packages - {"vllm", "kvconn"})


def log_through_vllm() -> None:
    """Send kvconn's lines to vLLM's handlers, since vLLM configures only its own logger."""
    ours = logging.getLogger("kvconn")
    theirs = logging.getLogger("vllm")
    if theirs.handlers and not ours.handlers:
        ours.handlers = list(theirs.handlers)
        ours.propagate = False
        ours.setLevel(theirs.getEffectiveLevel())


@functools.cache
def hide_passwords() -> None:
    """Keep a store's password out of vLLM's log.

    vLLM logs its arguments, and the store's URL is among them. It makes its handlers after it has
    loaded the plugins, so this changes each record as it is made and does not filter a handler.
    """
    make_record = logging.getLogRecordFactory()

    def make_safe_record(*args: Any, **kwargs: Any) -> logging.LogRecord:
        record = make_record(*args, **kwargs)
        with suppress(Exception):  # The handler will report a record that cannot be formatted.
            if record.name.startswith("vllm"):
                _remove_passwords(record)
        return record

    logging.setLogRecordFactory(make_safe_record)


def _remove_passwords(record: logging.LogRecord) -> None:
    text = record.getMessage()
    safe_text = without_passwords(text)
    if safe_text != text:
        record.msg = safe_text
        record.args = ()
