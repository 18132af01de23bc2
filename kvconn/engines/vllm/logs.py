"""kvconn's lines in vLLM's log, and a store's password out of it."""

import functools
import logging
from contextlib import suppress
from typing import Any

from kvconn.config.urls import without_passwords


def log_through_vllm() -> None:
    ours, theirs = logging.getLogger("kvconn"), logging.getLogger("vllm")
    if theirs.handlers and not ours.handlers:
        ours.handlers, ours.propagate = list(theirs.handlers), False
        ours.setLevel(theirs.getEffectiveLevel())


@functools.cache
def hide_passwords() -> None:
    """vLLM logs its arguments, the store's URL among them, through handlers that it makes later."""
    make = logging.getLogRecordFactory()

    def make_hidden(*args: Any, **kwargs: Any) -> logging.LogRecord:
        record = make(*args, **kwargs)
        with suppress(Exception):  # the handler reports a record that cannot be formatted
            text = record.getMessage() if record.name.startswith("vllm") else ""
            if (hidden := without_passwords(text)) != text:
                record.msg, record.args = hidden, ()
        return record

    logging.setLogRecordFactory(make_hidden)
