"""Which vLLM is installed, and the check that it suits kvconn."""

import functools
import logging
import os
import re

log = logging.getLogger("vllm.kvconn")  # kvconn's own loggers have no handler this early.

SUPPORTED = ("0.32", "0.33", "0.34", "0.35")
OLDEST = SUPPORTED[0]
NEWEST = SUPPORTED[-1]
FIX = f'Run: pip install "vllm=={NEWEST}.*", or install a kvconn that supports this vLLM.'
WARNED = "_KVCONN_WARNED_OF_VLLM"  # The engine's other processes inherit this variable.

# kvconn's first release ran only on this version, and its identities name none.
_UNNAMED_VERSION = "0.35"
# The first version that calls each of these hooks. The connector can do without them, or
# features.py says what is off.
_HOOKS_SINCE = {
    "unregister_kv_caches": "0.33",
    "restore_kv_caches": "0.33",
    "kv_cache_access": "0.34",
    "may_load_async": "0.34",
    "supports_lookahead_block_hashes": "0.34",
    "supports_transfer_polling": "0.35",
}


class UnsupportedVllm(RuntimeError):
    """The installed vLLM is too old, or lacks a name or a hook that the connector needs."""


def installed() -> str:
    import vllm

    return str(vllm.__version__)


def minor_version() -> str:
    """Return the installed version without its patch number, as in "0.35"."""
    return ".".join(installed().split(".")[:2])


def older_than(version: str) -> bool:
    """Return whether the installed vLLM is older than a version such as "0.35"."""
    return _as_numbers(installed()) < _as_numbers(version)


@functools.cache
def _as_numbers(version: str) -> tuple[int, int]:
    """A build from a checkout with no tags is "dev" or "0.1.dev...", and passes for the newest."""
    numbers = re.match(r"(\d+)\.(\d+)(?!\d|\.dev)", version)
    if numbers is None:
        return _as_numbers(NEWEST)
    return int(numbers[1]), int(numbers[2])


def version_fields() -> dict[str, str]:
    """Return the field of an identity that keeps engines of different minor versions apart.

    A new minor version may change what a page holds, or the default of a setting that counts.
    """
    if minor_version() == _UNNAMED_VERSION:
        return {}
    return {f"vllm ({_UNNAMED_VERSION} if unset)": minor_version()}


def untested() -> str | None:
    """Return a warning's text if kvconn has not been tested with the installed version."""
    if minor_version() in SUPPORTED:
        return None
    return f"vLLM {installed()} is installed, and kvconn is tested only with {OLDEST} to {NEWEST}"


def warn_if_untested() -> None:
    """Warn once for the whole engine, however many processes it has."""
    warning = untested()
    if warning and os.environ.get(WARNED) != installed():
        os.environ[WARNED] = installed()
        log.warning("kvconn: %s. %s", warning, FIX)


def load_connector() -> type:
    """Return the connector's class, if vLLM has all that it imports and every hook it needs."""
    if older_than(OLDEST):
        raise unsupported(f"it supports {OLDEST} to {NEWEST}")
    try:
        from kvconn.engines.vllm.connector import KVConnConnector
    except ImportError as error:
        package = (error.name or "").partition(".")[0]
        if package != "vllm":
            raise
        message_without_path = str(error).partition(" (/")[0]
        raise unsupported(message_without_path) from None
    # An override that vLLM never calls would raise nothing, and could leak blocks or worse.
    hooks = [name for name in vars(KVConnConnector) if _should_be_hook(name)]
    bases = KVConnConnector.__bases__
    missing = [name for name in hooks if not any(hasattr(base, name) for base in bases)]
    if missing:
        raise unsupported(f"its connector interface has no {', '.join(missing)}")
    return KVConnConnector


def _should_be_hook(name: str) -> bool:
    return not name.startswith("_") and not older_than(_HOOKS_SINCE.get(name, OLDEST))


def unsupported(reason: str) -> UnsupportedVllm:
    return UnsupportedVllm(f"kvconn cannot work with vLLM {installed()}: {reason}. {FIX}")
