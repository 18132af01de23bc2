"""The plug-in that every SGLang process loads. It adds the transfer backend `kvconn`.

It only makes the name known. The backend is imported and installed when SGLang first looks that
name up, so a server that uses another backend runs none of it.

SGLang only logs the errors of a plug-in and of its hooks. But without this plug-in SGLang refuses
the name, and an error in the lookup reaches SGLang's caller. Either way, start-up fails.
"""

import functools
from typing import Any

NAME = "kvconn"


def register() -> None:
    """Let `--disaggregation-transfer-backend` take the value `kvconn`."""
    from sglang.srt.disaggregation.utils import TransferBackend
    from sglang.srt.server_args import add_disagg_transfer_backend_choices

    # An enum cannot gain members, but it calls `_missing_` for a value that it lacks.
    look_up_other = TransferBackend._missing_

    def look_up(value: object) -> Any:
        return _backend(TransferBackend) if value == NAME else look_up_other(value)

    TransferBackend._missing_ = staticmethod(look_up)
    add_disagg_transfer_backend_choices([NAME])


@functools.cache
def _backend(backends: type) -> Any:
    """Install the backend, and return the member of SGLang's enum that stands for it."""
    from kvconn.engines.sglang.handoff.hooks import install

    member: Any = object.__new__(backends)
    member._name_ = NAME.upper()
    member._value_ = NAME
    install(member)
    return member
