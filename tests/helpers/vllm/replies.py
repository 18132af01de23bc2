"""Replies of the OpenAI API, in a form in which those of two engines can be compared."""

import json

import pytest

# These differ from call to call, or describe the engine's settings.
_OWN_FIELDS = {"id", "created", "system_fingerprint"}
# A stream sends these in pieces. It may repeat any other string.
_PIECED_STRINGS = {"text", "content", "reasoning", "arguments"}


def path_of(body):
    return "/v1/chat/completions" if "messages" in body else "/v1/completions"


def ask(server, body):
    """Return the reply's fields. A stream's chunks are joined, as timing decides where they end."""
    text = server.call(path_of(body), body)
    if not body.get("stream"):
        return _without_own_fields(json.loads(text))
    return join_stream(text.splitlines())


def join_stream(lines):
    *chunks, last = [line.removeprefix("data: ") for line in lines if line.strip()]
    assert last.strip() == "[DONE]"
    reply = {}
    for chunk in chunks:
        _add_chunk(reply, _without_own_fields(json.loads(chunk)))
    return reply


def approximately(value, tolerance):
    """Return what equals `value` in every field, with each float within `tolerance`."""
    if isinstance(value, dict):
        return {key: approximately(item, tolerance) for key, item in value.items()}
    if isinstance(value, list):
        return [approximately(item, tolerance) for item in value]
    return pytest.approx(value, abs=tolerance) if isinstance(value, float) else value


def _without_own_fields(value):
    if isinstance(value, dict):
        return {k: _without_own_fields(item) for k, item in value.items() if k not in _OWN_FIELDS}
    if isinstance(value, list):
        return [_without_own_fields(item) for item in value]
    return value


def _add_chunk(whole, chunk):
    for key, value in chunk.items():
        if value is None:
            whole.setdefault(key, None)
        elif key in ("choices", "tool_calls"):
            by_index = {item["index"]: item for item in whole.get(key) or []}
            for item in value:
                _add_chunk(by_index.setdefault(item["index"], {}), item)
            whole[key] = [by_index[index] for index in sorted(by_index)]
        elif isinstance(value, dict):
            whole[key] = whole.get(key) or {}
            _add_chunk(whole[key], value)
        elif whole.get(key) and (isinstance(value, list) or key in _PIECED_STRINGS):
            whole[key] += value
        else:
            whole[key] = value
