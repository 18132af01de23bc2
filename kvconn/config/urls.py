"""A store's URL, which is never shown with its password."""

import os
import re
from dataclasses import dataclass, field
from urllib.parse import unquote

PASSWORD_VARIABLE = "KVCONN_STORE_PASSWORD"

_PORTS = {"redis": 6379, "rediss": 6379, "mooncake": 50051}
_SETTINGS = {
    "redis": (),
    "rediss": ("ssl_ca_certs", "ssl_certfile", "ssl_keyfile"),
    "mooncake": ("metadata", "protocol", "device", "metrics_port"),
}
_SERVER = re.compile(
    r"(?:(?P<user>[^:]*)(?::(?P<password>.*))?@)?"
    r"(?:(?P<name>[\w.-]{1,253})|\[(?P<ipv6>[\da-fA-F:.]+)\])(?::(?P<port>\d{1,5}))?"
    r"(?:/(?P<database>\d{0,5}))?(?:\?(?P<query>[^@]*))?",
    re.ASCII | re.DOTALL,
)
# The rest of the line, since a password that was not escaped may hold any character,
# unless the URL is plainly a quoted host.
_SECRETS = re.compile(r"""(?i)((?:rediss?|valkeys?)://)(?![\w.-]+(?::\d+)?(?:/\d*)?["'][,}])(.*)""")


def join_host_port(host: str, port: int) -> str:
    """Return "host:port", with brackets around a host that is an IPv6 address."""
    if ":" in host:
        return f"[{host}]:{port}"
    return f"{host}:{port}"


@dataclass(frozen=True)
class Location:
    scheme: str
    folder: str = ""
    host: str = ""
    port: int = 0
    database: int = 0
    user: str | None = field(default=None, repr=False)
    password: str | None = field(default=None, repr=False)
    settings: dict[str, str] = field(default_factory=dict)

    @property
    def address(self) -> str:
        return join_host_port(self.host, self.port)

    def __str__(self) -> str:
        if self.folder:
            return f"file://{self.folder}"
        return f"{self.scheme}://{self.address}" + f"/{self.database}" * bool(self.database)

    @classmethod
    def parse(cls, url: str) -> "Location":
        """Its errors repeat no part of `url`."""
        scheme, separator, rest = url.strip().partition("://")
        scheme = scheme.lower()
        if not separator or scheme not in ("file", *_PORTS):
            raise ValueError("use file:///folder, redis://host, rediss://host or mooncake://host")
        return cls(scheme, _folder(rest)) if scheme == "file" else _server(scheme, rest)


def without_passwords(text: str) -> str:
    return _SECRETS.sub(_hide, text)


def _hide(match: re.Match[str]) -> str:
    _, at, rest = match[2].rpartition("@")
    if "password=" in rest.lower():
        return f"{match[1]}***@"
    return f"{match[1]}***@{rest}" if at else match[0]


def _folder(rest: str) -> str:
    folder = os.path.expanduser(unquote(re.sub("^localhost/", "/", rest), errors="surrogateescape"))
    if not folder.startswith("/") or not folder.isprintable():
        raise ValueError("give an absolute path after file://, as in file:///dev/shm/kv")
    return folder


def _server(scheme: str, rest: str) -> Location:
    match = _SERVER.fullmatch(rest)
    if not match or not 0 < (port := int(match["port"] or _PORTS[scheme])) < 65536:
        raise ValueError(
            f"give a host and, if need be, a port: {scheme}://10.0.0.5:{_PORTS[scheme]}"
        )
    pairs = [pair.partition("=") for pair in (match["query"] or "").split("&") if pair]
    settings = {name: unquote(value) for name, _, value in pairs}
    if settings.keys() - _SETTINGS[scheme]:
        raise ValueError(f"after ?, {scheme}:// takes {', '.join(_SETTINGS[scheme]) or 'nothing'}")
    user, password = (unquote(match[name] or "") or None for name in ("user", "password"))
    if scheme == "mooncake" and (user or password or match["database"]):
        raise ValueError("mooncake:// takes no user, password or path")
    if scheme != "mooncake":
        password = password or os.environ.get(PASSWORD_VARIABLE, "").strip("\r\n") or None
    if user and not password:
        raise ValueError(f"write {scheme}://:PASSWORD@host, or set {PASSWORD_VARIABLE}")
    host, database = match["name"] or match["ipv6"], int(match["database"] or 0)
    return Location(scheme, "", host, port, database, user, password, settings)


_URL = re.compile(
    r"(?:(?P<scheme>https?)://)?(?P<host>[\w.-]{1,253}|\[[\da-f:.]{2,45}\])?(?::(?P<port>\d{1,5}))?"
    r"(?P<path>/[\w.~/-]{0,255})?",
    re.ASCII | re.IGNORECASE,
)


def read_url(text: str) -> str:
    """One spelling for a server's address, however it was typed."""
    text = text.strip()
    found = _URL.fullmatch(f":{text}" if text.isdecimal() else text)
    if not (found and (found["host"] or found["port"]) and 0 < int(found["port"] or 1) < 65536):
        shown = "a URL with a password" if "@" in text else repr(text[:100])
        raise ValueError(f"{shown} is not a server's address; give one such as http://host:8100")
    scheme, host = (found["scheme"] or "http").lower(), (found["host"] or "localhost").lower()
    port = int(found["port"] or (443 if scheme == "https" else 80))
    path = re.sub(r"/v1(/(chat/)?completions)?$", "", (found["path"] or "").rstrip("/"))
    return f"{scheme}://{'127.0.0.1' if host == 'localhost' else host}:{port}{path}"
