"""Which of an engine's settings are part of its identity. Unknown means different.

Each engine has a *catalog*, a TOML file that puts its settings in groups of three kinds:

    [[counted]]    The setting joins the identity when it is not at its default.
    [[covered]]    kvconn compares what the setting decides in some other way.
    [[harmless]]   Engines that differ in the setting may share KV.

A group has a `reason`, and names that are separated by white space. Those under the key `names`
stand alone, and those under any other key are members of the *section* of that name. An entry
`name=value` applies to that value alone. A setting that is in no group counts, so a new version of
an engine can cause misses but no wrong KV. See docs/identity.md.
"""

import dataclasses
import enum
import hashlib
import json
import logging
import os
import tomllib
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path, PurePath
from types import FunctionType
from typing import Any, Self

import torch
from pydantic.fields import FieldInfo  # Both vLLM and SGLang need pydantic.

from kvconn.cache.identity import LOG_LINE, as_short_text, model_digest, shown

log = logging.getLogger(__name__)

COUNTED = "counted"
KINDS = (COUNTED, "covered", "harmless")
REQUIRED = object()  # Stands for the default of a field that has none.
MAX_DEPTH = 16  # A value that nests more deeply may refer to itself.


class Catalog:
    """Holds the kind of each setting that is known. It never changes, so threads may share it."""

    def __init__(self, kinds: Mapping[str, str]) -> None:
        self.kinds = kinds
        self.sections = {section for name in kinds for section in _sections_of(name)}

    @classmethod
    def read(cls, path: Path) -> Self:
        kinds = {}
        for kind, groups in tomllib.loads(path.read_text()).items():
            for group in groups:
                if kind not in KINDS or not group.pop("reason", None):
                    raise ValueError(f"{path}: each group needs a reason and a kind in {KINDS}")
                for name in _names_in(group):
                    if name in kinds:
                        raise ValueError(f"{path} lists {name} twice")
                    kinds[name] = kind
        return cls(kinds)

    def unlisted(self, names: Iterable[str]) -> list[str]:
        """Return the names that are in no group and are not those of sections."""
        return [name for name in names if name not in self.kinds and name not in self.sections]

    def may_count(self, name: str) -> bool:
        """Return whether the setting is counted or unknown."""
        return self.kinds.get(name, COUNTED) == COUNTED

    def identity_fields(self, settings: object, defaults: Mapping[str, object]) -> dict[str, str]:
        """Return a field of an identity for each setting that counts and is not at its default.

        `settings` is a dataclass or a mapping. `defaults` are by full name, and take the place of
        those that a dataclass declares.
        """
        fields = {}
        for name, value, declared in self._candidates(settings, prefix=""):
            if isinstance(value, str) and not self.may_count(f"{name}={value}"):
                continue
            if not _is_same(value, defaults.get(name, declared)):
                fields[f"settings.{name}"] = self._describe(name, value)
        return fields

    def _candidates(self, section: Any, prefix: str) -> Iterator[tuple[str, object, object]]:
        """Yield the name, the value and the declared default of each setting that may count."""
        for key, value in _members(section).items():
            name = f"{prefix}{key}"
            if not self.may_count(name):
                continue
            if name in self.sections and _has_members(value):
                yield from self._candidates(value, f"{name}.")
            elif isinstance(section, Mapping):
                yield name, value, REQUIRED
            else:
                yield name, value, defaults_of(type(section), [key])[key]

    def _describe(self, name: str, value: object) -> str:
        try:
            data = as_plain_data(value)
        except ValueError as error:
            log.warning(
                "kvconn: this engine shares KV with no other, because its setting %s cannot be "
                "compared (%s). Leave that setting at its default.",
                name,
                error,
            )
            return f"unique {os.urandom(16).hex()}"
        if name in self.kinds or isinstance(data, bool):
            return as_short_text(data)
        # Identities are logged and sent to peers, and an unknown setting may hold a secret.
        return "#" + hashlib.sha256(json.dumps(data).encode()).hexdigest()[:32]


def _names_in(group: Mapping[str, str]) -> Iterator[str]:
    for section, names in group.items():
        prefix = "" if section == "names" else f"{section}."
        for name in names.split():
            yield prefix + name


def _sections_of(name: str) -> list[str]:
    parts = name.split(".")
    return [".".join(parts[:count]) for count in range(1, len(parts))]


def _has_members(value: object) -> bool:
    if isinstance(value, type):
        return False
    return isinstance(value, Mapping) or dataclasses.is_dataclass(value)


def _members(value: Any) -> Mapping[str, object]:
    if isinstance(value, Mapping):
        return value
    return {field.name: getattr(value, field.name, None) for field in dataclasses.fields(value)}


def _is_same(value: object, default: object) -> bool:
    if value is default:
        return True
    try:
        return as_plain_data(value) == as_plain_data(default)
    except ValueError:
        return False


def defaults_of(cls: Any, names: Iterable[str] | None = None) -> dict[str, object]:
    """Return the defaults of a dataclass or a msgspec.Struct, for `names` or for all its fields.

    Making a default can have effects, such as probing the devices, so ask only for those needed.
    """
    if dataclasses.is_dataclass(cls):
        fields = {field.name: field for field in dataclasses.fields(cls)}
        return {name: _default_of_field(fields[name]) for name in names or fields}
    defaults = dict.fromkeys(cls.__struct_fields__, REQUIRED)
    # A Struct lists the defaults of its last fields, and wraps those that a factory makes.
    for name, default in zip(reversed(defaults), reversed(cls.__struct_defaults__), strict=False):
        defaults[name] = default.factory() if hasattr(default, "factory") else default
    return {name: defaults[name] for name in names or defaults}


def _default_of_field(field: dataclasses.Field[Any]) -> object:
    if field.default_factory is not dataclasses.MISSING:
        return field.default_factory()
    if isinstance(field.default, FieldInfo):
        if field.default.is_required():
            return REQUIRED
        return field.default.get_default(call_default_factory=True)
    return REQUIRED if field.default is dataclasses.MISSING else field.default


def as_plain_data(value: Any, depth: int = 0) -> object:
    """Return JSON data that is the same in every process, or raise ValueError if there is none.

    An object's `repr` will not do, since it may hold an address or leave a field out.
    """
    if depth > MAX_DEPTH:
        raise ValueError("it is nested too deeply")
    if isinstance(value, enum.Enum):
        return value.name
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, PurePath | torch.dtype | torch.device):
        return str(value)
    if _has_members(value):
        return {str(key): as_plain_data(item, depth + 1) for key, item in _members(value).items()}
    if isinstance(value, list | tuple):
        return [as_plain_data(item, depth + 1) for item in value]
    if isinstance(value, set | frozenset):
        return sorted((as_plain_data(item, depth + 1) for item in value), key=json.dumps)
    # A lambda or a closure has "<" in its name, and shares that name with others.
    if isinstance(value, type | FunctionType) and "<" not in value.__qualname__:
        return f"{value.__module__}.{value.__qualname__}"
    raise ValueError(f"it holds an object of the type {type(value).__name__}")


def log_identity(identity: Mapping[str, str]) -> None:
    """Log what counts, so that an operator can compare two engines.

    The model's config has too many fields for one line, so they are listed only for debugging.
    """
    config = {name: value for name, value in identity.items() if name.startswith("config.")}
    summary = {name: value for name, value in identity.items() if name not in config}
    if config:
        summary["config"] = "#" + model_digest(config).hex()[:16]
    log.info("%s %s: %s", LOG_LINE, model_digest(identity).hex()[:16], _as_line(summary))
    log.debug("kvconn: the model's config in that identity: %s", _as_line(config))


def _as_line(fields: Mapping[str, str]) -> str:
    return ", ".join(f"{name}={shown(value)}" for name, value in sorted(fields.items()))
