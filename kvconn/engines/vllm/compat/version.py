"""The check that the installed vLLM suits kvconn."""

import logging
import os

log = logging.getLogger("vllm.kvconn")  # kvconn's own loggers have no handler this early.

TESTED = "0.35"
FIX = f'Run: pip install "vllm=={TESTED}.*", or install a kvconn that supports this vLLM.'
WARNED = "_KVCONN_WARNED_OF_VLLM"  # The engine's other processes inherit this variable.


class UnsupportedVllm(RuntimeError):
    """The installed vLLM lacks a name or a hook that the connector needs."""


def installed() -> str:
    import vllm

    return str(vllm.__version__)


def untested() -> str | None:
    """Return a warning's text if kvconn has not been tested with the installed version."""
    if installed().startswith(f"{TESTED}."):
        return None
    return f"vLLM {installed()} is installed, and kvconn is tested only with {TESTED}.x"


def warn_if_untested() -> None:
    """Warn once for the whole engine, however many processes it has."""
    warning = untested()
    if warning and os.environ.get(WARNED) != installed():
        os.environ[WARNED] = installed()
        log.warning("kvconn: %s. %s", warning, FIX)


def load_connector() -> type:
    """Return the connector's class, if vLLM has all that it imports and every hook it overrides."""
    try:
        from kvconn.engines.vllm.connector import KVConnConnector
    except ImportError as error:
        package = (error.name or "").partition(".")[0]
        if package != "vllm":
            raise
        message_without_path = str(error).partition(" (/")[0]
        raise unsupported(message_without_path) from None
    # An override that vLLM never calls would raise nothing, and could leak blocks or worse.
    hooks = [name for name in vars(KVConnConnector) if not name.startswith("_")]
    bases = KVConnConnector.__bases__
    missing = [name for name in hooks if not any(hasattr(base, name) for base in bases)]
    if missing:
        raise unsupported(f"its connector interface has no {', '.join(missing)}")
    return KVConnConnector


def unsupported(reason: str) -> UnsupportedVllm:
    return UnsupportedVllm(f"kvconn cannot work with vLLM {installed()}: {reason}. {FIX}")
