"""The inputs of a request that kvconn does not know to be harmless.

inputs.toml lists every input of the supported vLLM. Any other, such as a field of a later vLLM or
an extra argument for a plugin, might change the KV. So it becomes part of the prompt's identity
whenever it is not at its default.
"""

import dataclasses
import functools
import inspect
import json
from collections.abc import Iterator
from pathlib import Path

import msgspec

from kvconn.engines.settings import Catalog, as_plain_data, defaults_of
from kvconn.engines.vllm import compat
from kvconn.errors import Cause, TransferError

CATALOG = Catalog.read(Path(__file__).with_suffix(".toml"))

_Inputs = Iterator[tuple[str, object]]


def other_inputs(request: compat.Request) -> str | None:
    """Encode the inputs that count beside those of prompt.py, or return None if there are none.

    This raises a TransferError if one has a value that two engines could not compare.
    """
    encoded = {}
    for name, value in _changed_inputs(request):
        try:
            encoded[name] = json.dumps(as_plain_data(value), sort_keys=True)
        except (ValueError, TypeError, RecursionError):
            message = f"kvconn cannot compare the request's input {name[:100]!r}; leave it out"
            raise TransferError(message, cause=Cause.OTHER_PROMPT) from None
    return json.dumps(encoded, sort_keys=True) if encoded else None


def input_defaults(cls: type) -> dict[str, object]:
    """Return a class's inputs. Those of a plain class are the arguments of its constructor."""
    if dataclasses.is_dataclass(cls) or issubclass(cls, msgspec.Struct):
        return defaults_of(cls)
    parameters = inspect.signature(cls).parameters.values()
    return {
        parameter.name: parameter.default
        for parameter in parameters
        if parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
    }


def _changed_inputs(request: compat.Request) -> _Inputs:
    yield from _changed_fields("Request", request)
    if request.sampling_params:
        yield from _changed_fields("SamplingParams", request.sampling_params)
        for key, value in (request.sampling_params.extra_args or {}).items():
            name = f"extra_args.{key}"
            if CATALOG.may_count(name):
                yield name, value
    if request.pooling_params:
        yield from _changed_fields("PoolingParams", request.pooling_params)
    if request.lora_request:
        yield from _changed_fields("LoRARequest", request.lora_request)
    for index, item in enumerate(request.mm_features or ()):
        yield from _changed_fields("MultiModalFeatureSpec", item, f"[{index}]")
        yield from _changed_fields("PlaceholderRange", item.mm_position, f"[{index}]")


def _changed_fields(section: str, holder: object, suffix: str = "") -> _Inputs:
    cls: type = type(holder)
    for field, default in _fields_that_count(section, cls):
        # An argument that is kept under another name has no value that could be compared.
        value = getattr(holder, field, NotImplemented)
        if not _is_default(value, default):
            yield f"{section}.{field}{suffix}", value


def _is_default(value: object, default: object) -> bool:
    # Comparing the types first keeps an array from being compared element by element.
    return value is default or (type(value) is type(default) and (value == default) is True)


@functools.cache
def _fields_that_count(section: str, cls: type) -> list[tuple[str, object]]:
    defaults = input_defaults(cls).items()
    return [(field, value) for field, value in defaults if CATALOG.may_count(f"{section}.{field}")]
