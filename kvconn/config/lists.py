"""Splitting the options that have an item for each tier of a store, as people type lists."""

import ast
import json
import re
from contextlib import suppress

# A folder's name and a password may hold commas and spaces. So these end a URL only where another
# one begins.
_BETWEEN_URLS = re.compile(r"(?<![\s,])[\s,]++(?=(?:file|rediss?|mooncake|s3)://)", re.IGNORECASE)
_MAX_LITERAL_LENGTH = 1 << 16


def split_urls(value: object) -> list[object]:
    """Return the URLs of a list, of a list that is written as text, or of text with commas."""
    return _split(value, _BETWEEN_URLS)


def split_sizes(value: object) -> list[object]:
    """Like `split_urls`, for sizes."""
    return _split(value, re.compile(","))


def _split(value: object, separator: re.Pattern[str]) -> list[object]:
    if isinstance(value, list | tuple):
        return list(value)
    text = str(value).strip()
    if text.startswith("[") and text.endswith("]"):
        items = _read_literal(text)
        if isinstance(items, list):
            return items
        text = text[1:-1]  # A shell has removed the quotes.
    return list(separator.split(text))


def _read_literal(text: str) -> object:
    """Read a list in JSON or as Python prints one. Return None if it is neither."""
    if len(text) > _MAX_LITERAL_LENGTH:
        return None
    for read in (json.loads, ast.literal_eval):
        with suppress(ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
            return read(text)
    return None
