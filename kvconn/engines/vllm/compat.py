"""Whether the installed vLLM has what the connector needs."""

import logging
import os

TESTED = "0.35"
FIX = f'Run: pip install "vllm=={TESTED}.*", or install a kvconn that supports this vLLM.'
WARNED = "_KVCONN_WARNED_OF_VLLM"  # the engine's other processes inherit it

log = logging.getLogger("vllm.kvconn")  # kvconn's own loggers have no handler this early


class UnsupportedVllm(RuntimeError):
    pass


def installed() -> str:
    import vllm

    return str(vllm.__version__)


def untested() -> str | None:
    """What to say of a version that kvconn has not been tested with."""
    if installed().startswith(f"{TESTED}."):
        return None
    return f"vLLM {installed()} is installed, and kvconn is tested only with {TESTED}.x"


def warn_if_untested() -> None:
    if (text := untested()) and os.environ.get(WARNED) != installed():
        os.environ[WARNED] = installed()
        log.warning("kvconn: %s. %s", text, FIX)


def load_connector() -> type:
    """The connector's class, if vLLM has all that it imports and every hook that it overrides."""
    try:
        from kvconn.engines.vllm.connector import KVConnConnector
    except ImportError as error:
        if (error.name or "").partition(".")[0] != "vllm":
            raise
        raise _unsupported(str(error).partition(" (/")[0]) from None
    # An override that vLLM never calls would raise nothing, and could leak blocks or worse.
    hooks = (name for name in vars(KVConnConnector) if not name.startswith("_"))
    bases = KVConnConnector.__bases__
    if missing := [name for name in hooks if not any(hasattr(base, name) for base in bases)]:
        raise _unsupported(f"its connector interface has no {', '.join(missing)}")
    return KVConnConnector


def _unsupported(cause: str) -> UnsupportedVllm:
    return UnsupportedVllm(f"kvconn cannot work with vLLM {installed()}: {cause}. {FIX}")
