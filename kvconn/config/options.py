"""The options that docs/configuration.md lists, read as people type them.

Each option has a reader, which turns its text into a value or raises a ValueError that says what
to type instead. The commands use some of the readers for their flags too.
"""

import difflib
import functools
import ipaddress
import os
import re
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from kvconn.config.lists import split_sizes, split_urls
from kvconn.config.retired import refuse_retired
from kvconn.config.secret import NoDefaultSecret, load_secret
from kvconn.config.urls import MAX_PORT, Location, may_hold_password, read_url

TRANSPORTS = ("shm", "nixl", "nccl", "tcp")  # The fastest comes first.
STORE = "store"  # With this value of `backend`, a hand-off goes through the store.

MAX_SECONDS = 3600
MAX_NAMESPACE_LENGTH = 256
MAX_TIERS = 4
MAX_TTL_DAYS = 3650

_LISTS = ("store", "store_size")  # These options have an item for each tier.
_NO_SIZE = ("auto", "none", "null")
_NEEDS_STORE = 'kvconn needs the option store too, such as "file:///dev/shm/kv"'

_SECOND_UNITS = {"": 1, "ms": 1e-3, "s": 1, "sec": 1, "m": 60, "min": 60, "h": 3600}
_TTL_UNITS = {**_SECOND_UNITS, "d": 86400}
_QUANTITY = re.compile(r"(?P<number>(?:\d+\.?\d*|\.\d+)(?:e[+-]?\d+)?)\s*(?P<unit>[a-z]*)")
_WHOLE_NUMBER = re.compile(r"\d{1,9}(\.0)?")  # JSON may have turned 8 into 8.0.
_NAME_OR_IPV4 = re.compile(r"[\w.-]{1,253}")
_IPV6 = re.compile(r"[\da-fA-F.]*:[\da-fA-F.]*:[\da-fA-F.:]*")
_PORT_RANGE = re.compile(r"(?P<first>\d{1,5})(?:\s*(?:-|:|\.\.)\s*(?P<last>\d{1,5}))?")


@dataclass(frozen=True)
class Options:
    """The checked value of every option. It never changes, and threads share it.

    Times are in seconds and sizes in bytes. For `store_pin` and `compress`, None means "auto".
    """

    backend: str = "auto"
    lease: float = 30.0
    timeout: float = 4.0
    map_gpu: bool = True
    ring_size: int = 128 << 20
    secret_file: Path | None = None
    host: str | None = None
    ports: range | None = None
    tcp_sockets: int = 8
    nixl_staging: int = 256 << 20
    nccl_staging: int = 128 << 20
    nccl_peers: int = 16
    store: Location | None = None  # The nearest tier, and often the only one.
    far_stores: tuple[Location, ...] = ()  # The other tiers, with the nearest first.
    store_size: int | None = None  # That of the nearest tier.
    far_sizes: tuple[int | None, ...] = ()  # That of each other tier, or empty if none was given.
    store_namespace: str = ""
    store_pin: bool | None = None
    store_ttl: float | None = None
    store_answers: bool = True
    store_skip_slow: bool = True
    proxy: str | None = None
    url: str | None = None
    compress: bool | None = None
    first_token: bool = True
    push: bool = False
    encrypt: bool = False

    @classmethod
    def parse(cls, settings: Mapping[str, Any]) -> "Options":
        """Read what a user gave. An option whose value is None keeps its default."""
        refuse_retired(settings)
        values = {}
        for key, value in settings.items():
            _check_known(key)
            if value is not None and key not in _LISTS:
                values[key] = _read_option(key, value)
        options = cls(**values)._with_tiers(settings.get("store"), settings.get("store_size"))
        options._check_store()
        options._check_proxy()
        return options

    @functools.cached_property
    def secret(self) -> bytes:
        """The shared secret, which is read on first use and then kept."""
        return load_secret(self.secret_file)

    @property
    def tiers(self) -> tuple["Options", ...]:
        """The options for each tier of the store as if it were the only one, nearest first."""
        if self.store is None:
            return ()
        if self.encrypt:
            _ = self.secret  # It seals every tier, so it is read once for all of them.
        nearest = self.changed(far_stores=(), far_sizes=())
        sizes = self.far_sizes or [None] * len(self.far_stores)
        far = [
            nearest.changed(store=location, store_size=size, store_pin=None)
            for location, size in zip(self.far_stores, sizes, strict=True)
        ]
        return (nearest, *far)

    def changed(self, **values: Any) -> "Options":
        """Return a copy with other values. It keeps a secret that was read, as from a pipe."""
        options = replace(self, **values)
        if "secret" in vars(self):
            vars(options)["secret"] = self.secret
        return options

    def secret_if_available(self) -> bytes | None:
        """Return the secret, or None if none was given and the default one cannot be made.

        This is for code that can use a store without it.
        """
        try:
            return self.secret
        except NoDefaultSecret:
            return None

    def _with_tiers(self, urls: object, sizes: object) -> "Options":
        """Add the options `store` and `store_size`, each of which may be a list."""
        if urls is None:
            if sizes is not None and any(_read_sizes(sizes)):
                raise ValueError(_NEEDS_STORE)
            return self
        locations = _read_locations(urls)
        tier_sizes = _size_of_each_tier(locations, [None] if sizes is None else _read_sizes(sizes))
        far_sizes = tuple(tier_sizes[1:])
        return replace(
            self,
            store=locations[0],
            far_stores=tuple(locations[1:]),
            store_size=tier_sizes[0],
            far_sizes=far_sizes if any(size is not None for size in far_sizes) else (),
        )

    def _check_store(self) -> None:
        has_store_options = self.store_namespace or self.store_pin or self.store_ttl
        if self.store is None and (self.backend == STORE or has_store_options):
            raise ValueError(_NEEDS_STORE)

    def _check_proxy(self) -> None:
        if bool(self.proxy) != bool(self.url):
            raise ValueError(
                "kvconn options proxy and url go together: the proxy's address, and the one at "
                'which it reaches this engine, such as "http://10.0.0.5:8100"'
            )


def _check_known(key: str) -> None:
    if key not in _READERS:
        raise ValueError(f"{no_such_option(key, _READERS)} The options are {', '.join(_READERS)}.")


def no_such_option(key: object, known: Iterable[str]) -> str:
    """Return the sentence that refuses an unknown option and names the nearest known one."""
    (nearest,) = difflib.get_close_matches(str(key).lower(), known, n=1, cutoff=0)
    shown = "of that name" if may_hold_password(key) else repr(key)
    return f"kvconn has no option {shown}; the nearest is {nearest!r}."


def _read_option(key: str, value: object) -> Any:
    try:
        return _READERS[key](str(value).strip())
    except ValueError as error:
        # In a store's URL that could not be parsed, the password could be anywhere.
        shown = key if key == "store" or may_hold_password(value) else f"{key}={value!r}"
        raise ValueError(f"kvconn option {shown}: {error}") from None


def _read_locations(value: object) -> list[Location]:
    urls = split_urls(value)
    if not 1 <= len(urls) <= MAX_TIERS:
        raise ValueError(f"kvconn option store: list 1 to {MAX_TIERS} URLs, with the nearest first")
    locations = [_read_option("store", url) for url in urls]
    names = [os.path.normpath(location.folder or str(location)) for location in locations]
    for location, name in zip(locations, names, strict=True):
        if names.count(name) > 1:
            raise ValueError(f"kvconn option store: {location} is listed twice")
    return locations


def _read_sizes(value: object) -> list[int | None]:
    """Read one size or a list of them. None stands for a tier's default."""
    return [
        None if str(size).strip().lower() in _NO_SIZE else _read_option("store_size", size)
        for size in split_sizes(value)
    ]


def _size_of_each_tier(locations: list[Location], sizes: list[int | None]) -> list[int | None]:
    """Match sizes to tiers. A single size is for the nearest tier that takes one."""
    if len(sizes) == 1:
        sized = [tier for tier, location in enumerate(locations) if not _own_limit(location)]
        chosen = sized[0] if sized else 0
        sizes = [sizes[0] if tier == chosen else None for tier in range(len(locations))]
    if len(sizes) != len(locations):
        raise ValueError(
            f"kvconn option store_size: give one size, or one for each URL of store, which has "
            f'{len(locations)}. Write "auto" for a tier that needs none'
        )
    for location, size in zip(locations, sizes, strict=True):
        if size is not None and (limit := _own_limit(location)):
            raise ValueError(f"kvconn option store_size: set {limit} instead")
        if size == 0 and location.scheme == "file":
            raise ValueError("kvconn option store_size: a folder needs 1MiB or more")
    return sizes


def _own_limit(location: Location) -> str | None:
    """Name what limits the size of a store that takes no `store_size`."""
    if location.scheme.startswith("redis"):
        return "Redis's own maxmemory"
    if location.scheme == "s3":
        return "a lifecycle rule on the S3 bucket"
    return None


def read_seconds(low: float) -> Callable[[str], float]:
    """Return a reader for a duration of `low` seconds to an hour."""
    hint = f'use {low:g} to {MAX_SECONDS} seconds, such as 30, "1.5s" or "2min"'
    return lambda text: _read_quantity(text, _SECOND_UNITS, low, MAX_SECONDS, hint)


def read_bytes(text: str, low: int, high: int, hint: str) -> int:
    """Read a size such as "1.5GB" or "64MiB". A bad one raises ValueError with `hint`."""
    units = {"": 1, "b": 1}
    for power, letter in enumerate("kmgt", start=1):
        units[letter] = units[f"{letter}b"] = 1000**power
        units[f"{letter}i"] = units[f"{letter}ib"] = 1024**power
    return int(_read_quantity(text, units, low, high, hint))


def read_host(text: str) -> str:
    """Read an IP address, a subnet or a host's name."""
    host = text.removeprefix("[").removesuffix("]")
    is_subnet = "/" in host and "//" not in host
    if is_subnet:
        with suppress(ValueError):  # Its message would repeat the text, which may be a URL.
            return str(ipaddress.ip_network(host, strict=False))
    if not (_NAME_OR_IPV4.fullmatch(host) or _IPV6.fullmatch(host)):
        raise ValueError(
            'give an IP address, a subnet or a name, with no scheme or port: "10.0.0.5"'
        )
    return host


def _read_quantity(
    text: str, units: Mapping[str, float], low: float, high: float, hint: str
) -> float:
    match = _QUANTITY.fullmatch(text.lower())
    if not match or match["unit"] not in units:
        raise ValueError(hint)
    value = float(match["number"]) * units[match["unit"]]
    if not low <= value <= high:
        raise ValueError(hint)
    return value


def _read_backend(text: str) -> str:
    choices = ("auto", *TRANSPORTS, STORE)
    if text.lower() not in choices:
        raise ValueError(f"choose one of {', '.join(choices)}")
    return text.lower()


def _read_flag(text: str, hint: str = "use true or false") -> bool:
    if text.lower() in ("true", "yes", "on", "1"):
        return True
    if text.lower() in ("false", "no", "off", "0"):
        return False
    raise ValueError(hint)


def _read_flag_or_auto(text: str) -> bool | None:
    if text.lower() == "auto":
        return None
    return _read_flag(text, "use auto, true or false")


def _read_buffer_size(text: str) -> int:
    return read_bytes(text, 64 << 10, 4 << 30, 'use 64KiB to 4GiB, such as "64MiB"')


def _read_store_size(text: str) -> int:
    if text == "0":  # A rank may use a Mooncake store without contributing memory to it.
        return 0
    return read_bytes(text, 1 << 20, 1 << 50, 'use 1MiB to 1024TiB, such as "64GiB"')


def _read_ttl(text: str) -> float:
    hint = f'use 1 second to {MAX_TTL_DAYS} days, such as "30min", "12h" or "7d"'
    return _read_quantity(text, _TTL_UNITS, 1, MAX_TTL_DAYS * _TTL_UNITS["d"], hint)


def _read_namespace(text: str) -> str:
    if len(text) > MAX_NAMESPACE_LENGTH:
        raise ValueError(f"use at most {MAX_NAMESPACE_LENGTH} characters")
    return text


def _read_count(text: str, high: int) -> int:
    if not _WHOLE_NUMBER.fullmatch(text) or not 1 <= float(text) <= high:
        raise ValueError(f"use a whole number from 1 to {high}")
    return int(float(text))


def _read_ports(text: str) -> range:
    match = _PORT_RANGE.fullmatch(text)
    if match:
        first = int(match["first"])
        last = int(match["last"] or first)
        if 0 < first <= last <= MAX_PORT:
            return range(first, last + 1)
    raise ValueError(f'give a range within 1 to {MAX_PORT}, such as "9000-9015"')


def _read_path(text: str) -> Path:
    if not text or "://" in text:
        raise ValueError("give the path of a file")
    return Path(text).expanduser()


_READERS: dict[str, Callable[[str], object]] = {
    "backend": _read_backend,
    "lease": read_seconds(1),
    "timeout": read_seconds(0.1),
    "map_gpu": _read_flag,
    "ring_size": _read_buffer_size,
    "secret_file": _read_path,
    "host": read_host,
    "ports": _read_ports,
    "tcp_sockets": functools.partial(_read_count, high=64),
    "nixl_staging": _read_buffer_size,
    "nccl_staging": _read_buffer_size,
    "nccl_peers": functools.partial(_read_count, high=256),
    "store": Location.parse,
    "store_size": _read_store_size,
    "store_namespace": _read_namespace,
    "store_pin": _read_flag_or_auto,
    "store_ttl": _read_ttl,
    "store_answers": _read_flag,
    "store_skip_slow": _read_flag,
    "compress": _read_flag_or_auto,
    "first_token": _read_flag,
    "push": _read_flag,
    "encrypt": _read_flag,
    "proxy": read_url,
    "url": read_url,
}
