"""Settings, read as people type them."""

import difflib
import functools
import ipaddress
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from kvconn.config.retired import refuse_retired
from kvconn.config.secret import load_secret
from kvconn.config.urls import Location, read_url, without_passwords

TRANSPORTS = ("shm", "nccl", "tcp")  # fastest first
STORE = "store"


@dataclass(frozen=True)
class Options:
    backend: str = "auto"
    lease: float = 30.0
    timeout: float = 4.0
    map_gpu: bool = True
    ring_size: int = 128 << 20
    secret_file: Path | None = None
    host: str | None = None
    ports: range | None = None
    tcp_sockets: int = 8
    nccl_staging: int = 128 << 20
    nccl_peers: int = 16
    store: Location | None = None
    store_size: int | None = None
    store_namespace: str = ""
    store_pin: bool | None = None
    proxy: str | None = None
    url: str | None = None
    compress: bool | None = None

    @classmethod
    def parse(cls, settings: Mapping[str, Any]) -> "Options":
        refuse_retired(settings)
        values = {}
        for key, value in settings.items():
            if key not in _READERS:
                (nearest,) = difflib.get_close_matches(str(key).lower(), _READERS, 1, 0)
                raise ValueError(
                    f"kvconn has no option {key!r}; the nearest is {nearest!r}. "
                    f"The options are {', '.join(_READERS)}."
                )
            try:
                if value is not None:
                    values[key] = _READERS[key](str(value).strip())
            except ValueError as error:
                shown = key if key == STORE else without_passwords(f"{key}={value!r}")
                raise ValueError(f"kvconn option {shown}: {error}") from None
        options = cls(**values)
        options._check_store()
        if bool(options.proxy) != bool(options.url):
            raise ValueError(
                "kvconn options proxy and url go together: the proxy's address, and the one at "
                'which it reaches this engine, such as "http://10.0.0.5:8100"'
            )
        return options

    @functools.cached_property
    def secret(self) -> bytes:
        """The shared secret, which is read on first use and then kept."""
        return load_secret(self.secret_file)

    def _check_store(self) -> None:
        if self.store is None:
            if self.backend == STORE or self.store_size or self.store_namespace or self.store_pin:
                raise ValueError('kvconn needs the option store too, such as "file:///dev/shm/kv"')
        elif self.store_size is not None and self.store.scheme.startswith("redis"):
            raise ValueError("kvconn option store_size: set Redis's own maxmemory instead")
        elif self.store_size == 0 and self.store.scheme == "file":
            raise ValueError("kvconn option store_size: a folder needs 1MiB or more")


def _backend(text: str) -> str:
    if text.lower() not in ("auto", *TRANSPORTS, STORE):
        raise ValueError(f"choose one of auto, {', '.join(TRANSPORTS)}, {STORE}")
    return text.lower()


def _flag(text: str, hint: str = "use true or false") -> bool:
    if text.lower() in ("true", "yes", "on", "1"):
        return True
    if text.lower() in ("false", "no", "off", "0"):
        return False
    raise ValueError(hint)


def _flag_or_auto(text: str) -> bool | None:
    return None if text.lower() == "auto" else _flag(text, "use auto, true or false")


def _quantity(text: str, units: Mapping[str, float], low: float, high: float, hint: str) -> float:
    match = re.fullmatch(r"((?:\d+\.?\d*|\.\d+)(?:e[+-]?\d+)?)\s*([a-z]*)", text.lower())
    if match and match[2] in units and low <= (value := float(match[1]) * units[match[2]]) <= high:
        return value
    raise ValueError(hint)


def read_seconds(low: float) -> Callable[[str], float]:
    units = {"": 1, "ms": 1e-3, "s": 1, "sec": 1, "m": 60, "min": 60, "h": 3600}
    hint = f'use {low:g} to 3600 seconds, such as 30, "1.5s" or "2min"'
    return lambda text: _quantity(text, units, low, 3600, hint)


def read_bytes(text: str, low: int, high: int, hint: str) -> int:
    units = {"": 1, "b": 1}
    for power, letter in enumerate("kmgt", 1):
        units |= {letter + suffix: 1000**power for suffix in ("", "b")}
        units |= {letter + suffix: 1024**power for suffix in ("i", "ib")}
    return int(_quantity(text, units, low, high, hint))


def _size(text: str) -> int:
    return read_bytes(text, 64 << 10, 4 << 30, 'use 64KiB to 4GiB, such as "64MiB"')


def _store_size(text: str) -> int:
    hint = 'use 1MiB to 1024TiB, such as "64GiB"'
    return 0 if text == "0" else read_bytes(text, 1 << 20, 1 << 50, hint)


def _namespace(text: str) -> str:
    if len(text) > 256:
        raise ValueError("use at most 256 characters")
    return text


def _count(high: int) -> Callable[[str], int]:
    def read(text: str) -> int:
        if not (re.fullmatch(r"\d{1,9}(\.0)?", text) and 1 <= float(text) <= high):
            raise ValueError(f"use a whole number from 1 to {high}")
        return int(float(text))

    return read


def read_host(text: str) -> str:
    host = text.removeprefix("[").removesuffix("]")
    if "/" in host and "//" not in host:
        return str(ipaddress.ip_network(host, strict=False))
    if not re.fullmatch(r"[\w.-]{1,253}|[\da-fA-F.]*:[\da-fA-F.]*:[\da-fA-F.:]*", host):
        raise ValueError(
            'give an IP address, a subnet or a name, with no scheme or port: "10.0.0.5"'
        )
    return host


def _ports(text: str) -> range:
    if match := re.fullmatch(r"(\d{1,5})(?:\s*(?:-|:|\.\.)\s*(\d{1,5}))?", text):
        first, last = int(match[1]), int(match[2] or match[1])
        if 0 < first <= last <= 65535:
            return range(first, last + 1)
    raise ValueError('give a range within 1 to 65535, such as "9000-9015"')


def _path(text: str) -> Path:
    if not text:
        raise ValueError("give the path of a file")
    return Path(text).expanduser()


_READERS: dict[str, Callable[[str], Any]] = {
    "backend": _backend,
    "lease": read_seconds(1),
    "timeout": read_seconds(0.1),
    "map_gpu": _flag,
    "ring_size": _size,
    "secret_file": _path,
    "host": read_host,
    "ports": _ports,
    "tcp_sockets": _count(64),
    "nccl_staging": _size,
    "nccl_peers": _count(256),
    "store": Location.parse,
    "store_size": _store_size,
    "store_namespace": _namespace,
    "store_pin": _flag_or_auto,
    "compress": _flag_or_auto,
    "proxy": read_url,
    "url": read_url,
}
