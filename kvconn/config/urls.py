"""Reading the URL of a store or of an HTTP server, and keeping passwords out of messages."""

import os
import re
from dataclasses import dataclass, field
from urllib.parse import unquote

PASSWORD_VARIABLE = "KVCONN_STORE_PASSWORD"
MAX_PORT = 65535

_DEFAULT_PORTS = {"redis": 6379, "rediss": 6379, "mooncake": 50051}
_QUERY_KEYS = {
    "redis": (),
    "rediss": ("ssl_ca_certs", "ssl_certfile", "ssl_keyfile"),
    "mooncake": ("metadata", "protocol", "device", "metrics_port"),
}

# Each setting of an S3 store, under the names that people know from other tools.
_S3_QUERY_KEYS = {
    **dict.fromkeys(("endpoint", "endpoint_url", "endpoint_override"), "endpoint"),
    **dict.fromkeys(("region", "region_name"), "region"),
    **dict.fromkeys(("profile", "profile_name"), "profile"),
}
_S3_CREDENTIALS_FIX = (
    "s3:// takes no credentials; set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or use a profile"
)
_S3_BUCKET = re.compile(r"[\w.-]{3,255}", re.ASCII)
_S3_SETTING_IN_PATH = re.compile(
    r"/endpoint[\w-]*=|[&;](endpoint|region|profile)[\w-]*=", re.IGNORECASE
)
_S3_REGION = re.compile(r"[a-z\d]([a-z\d-]{0,61}[a-z\d])?", re.ASCII | re.IGNORECASE)
_LOOPBACK_HOST = re.compile(r"localhost|127(\.\d+){3}|\[::1\]")
_HOST_AS_BUCKET = re.compile(r"localhost|\d+(\.\d+){3}")
MAX_S3_PREFIX_BYTES = 900  # An object's whole name may have 1,024.

# What follows "scheme://" in a store's URL. Unlike urllib, this takes an unescaped password.
_STORE_SERVER = re.compile(
    r"""
    (?: (?P<user>[^:]*) (?: :(?P<password>.*) )? @ )?
    (?: (?P<name>[\w.-]{1,253}) | \[ (?P<ipv6>[\da-fA-F:.]+) \] )
    (?: :(?P<port>\d{1,5}) )?
    (?: /(?P<database>\d{0,5}) )?
    (?: \?(?P<query>[^@]*) )?
    """,
    re.ASCII | re.DOTALL | re.VERBOSE,
)

# A password that was not escaped may hold any character, so this takes the rest of the line. It
# skips a URL that is plainly just a host, and that ends a quoted value in a dictionary or a list.
_REDIS_URL_IN_TEXT = re.compile(
    r"""
    (?P<scheme> (?:rediss?|valkeys?):// )
    (?! [\w.-]+ (?: :\d+ )? (?: /\d* )? ["'] \]? [,}] )
    (?P<rest>.*)
    """,
    re.IGNORECASE | re.VERBOSE,
)

# Other URLs are common in any log, so one of those counts only if it shows that it has credentials.
_OTHER_URL_IN_TEXT = re.compile(
    r"""
    (?P<scheme>
        # Something before an @, or a user and then something that is not a port.
        :// (?= [^\s/@]*+ @ | [^\s/:\[]*+ : (?! \d+ (?: [\s/"',)] | $ ) ) )
        # The quoted value of one of kvconn's options that has an @, with or without a scheme.
      | \b (?:proxy|url|store) ["']: \s? (?P<quote>["'])
        (?= (?: (?! (?P=quote) [,}] ) [^@] ){0,1000}+ @ ) (?: \w+:// )?
        # An item of the list of stores that has an @. The list may be given as text.
      | \bstore ["']: \s? ["']? \[ (?: \\?["'] [^@"']*+ ["'] , \s? )*+ \\?["']
        (?= (?: (?! ["'] \] ["']? [,}] ) [^@] ){0,1000}+ @ ) (?: \w+:// )?
    )
    (?P<rest>.*)
    """,
    re.VERBOSE,
)
_PASSWORD_IN_QUERY = re.compile(
    r"""
    (?P<key> [?&] [\w.-]{0,30} (?: password | secret | token | key | key[_-]?id ) = )
    [^\s"']+
    """,
    re.IGNORECASE | re.VERBOSE,
)

# Text that has none of the characters that set off a password in a URL, or only a host and port.
_PLAIN_TEXT = re.compile(r"(?:\w+://)?[^:@?%]*+(?::\s*\d{0,6})?(?:/[^:@?%]*)?")

_HTTP_URL = re.compile(
    r"""
    (?: (?P<scheme>https?):// )?
    (?P<host> [\w.-]{1,253} | \[[\da-f:.]{2,45}\] )?
    (?: :(?P<port>\d{1,5}) )?
    (?P<path> /[\w.~/-]{0,255} )?
    """,
    re.ASCII | re.IGNORECASE | re.VERBOSE,
)

# People paste the URL that they give to an OpenAI client, which ends in one of these.
_API_SUFFIX = re.compile(r"/v1(/(chat/)?completions)?$")


def join_host_port(host: str, port: int) -> str:
    """Return "host:port", with brackets around a host that is an IPv6 address."""
    if ":" in host:
        return f"[{host}]:{port}"
    return f"{host}:{port}"


@dataclass(frozen=True)
class Location:
    """A store's parsed URL, which names a folder, a server or a bucket. It prints no password."""

    scheme: str
    folder: str = ""
    host: str = ""
    port: int = 0
    database: int = 0
    user: str | None = field(default=None, repr=False)
    password: str | None = field(default=None, repr=False)
    settings: dict[str, str] = field(default_factory=dict, repr=False)  # What follows the "?".
    bucket: str = ""
    prefix: str = ""  # The folder within the bucket, with no slash at either end.

    @property
    def address(self) -> str:
        return join_host_port(self.host, self.port)

    @property
    def is_redis(self) -> bool:
        return self.scheme in ("redis", "rediss")

    @property
    def request_per_key(self) -> bool:
        """Whether the store takes a request for each key, so that a lookup should ask for few."""
        return self.scheme == "s3"

    def __str__(self) -> str:
        if self.folder:
            return f"file://{self.folder}"
        if self.bucket:
            endpoint = self.settings.get("endpoint")
            query = f"?endpoint={endpoint}" if endpoint else ""
            return f"s3://{self.bucket}/{self.prefix}".rstrip("/") + query
        if self.database:
            return f"{self.scheme}://{self.address}/{self.database}"
        return f"{self.scheme}://{self.address}"

    @classmethod
    def parse(cls, url: str) -> "Location":
        """Read a store's URL. An error repeats no part of it, since any part may be a password."""
        scheme, separator, rest = url.strip().partition("://")
        scheme = scheme.lower()
        if not separator or scheme not in ("file", "s3", *_DEFAULT_PORTS):
            raise ValueError(
                "use file:///folder, redis://host, rediss://host, mooncake://host "
                "or s3://bucket/prefix"
            )
        if scheme == "file":
            return cls(scheme, folder=_read_folder(rest))
        if scheme == "s3":
            return _read_bucket(rest)
        return _read_server(scheme, rest)


def _read_folder(text: str) -> str:
    path = re.sub("^localhost/", "/", text)
    folder = os.path.expanduser(unquote(path, errors="surrogateescape"))
    if not folder.startswith("/") or not folder.isprintable():
        raise ValueError("give an absolute path after file://, as in file:///dev/shm/kv")
    return folder


def _read_server(scheme: str, text: str) -> Location:
    default_port = _DEFAULT_PORTS[scheme]
    password_fix = f"write {scheme}://:PASSWORD@host, or set {PASSWORD_VARIABLE}"
    # Some clients take the password in the query. What follows an @ in it would pass for the host.
    if scheme != "mooncake" and _PASSWORD_IN_QUERY.search(text):
        raise ValueError(password_fix)
    match = _STORE_SERVER.fullmatch(text)
    if not match or not _is_valid_port(match["port"]):
        raise ValueError(f"give a host and, if need be, a port: {scheme}://10.0.0.5:{default_port}")
    settings = _read_query(scheme, match["query"] or "")

    user = unquote(match["user"] or "")
    password = unquote(match["password"] or "")
    if scheme == "mooncake":
        if user or password or match["database"]:
            raise ValueError("mooncake:// takes no user, password or path")
    elif not password:
        password = os.environ.get(PASSWORD_VARIABLE, "").strip("\r\n")
    if user and not password:
        raise ValueError(password_fix)

    return Location(
        scheme,
        host=match["name"] or match["ipv6"],
        port=int(match["port"] or default_port),
        database=int(match["database"] or 0),
        user=user or None,
        password=password or None,
        settings=settings,
    )


def _read_query(scheme: str, query: str) -> dict[str, str]:
    allowed = _QUERY_KEYS[scheme]
    settings = {}
    for pair in filter(None, query.split("&")):
        key, _, value = pair.partition("=")
        if key not in allowed:
            raise ValueError(f"after ?, {scheme}:// takes {', '.join(allowed) or 'nothing'}")
        settings[key] = unquote(value)
    if "@" in settings.get("metadata", ""):  # Mooncake would write it to the log.
        raise ValueError("metadata takes no user or password")
    return settings


def _read_bucket(text: str) -> Location:
    if "@" in text or _PASSWORD_IN_QUERY.search(text):
        raise ValueError(_S3_CREDENTIALS_FIX)
    path, _, query = text.partition("?")
    bucket, *folders = path.split("/")
    # A server that is named in the wrong place would be ignored, and requests would go to Amazon.
    if _S3_SETTING_IN_PATH.search(path):
        raise ValueError("put a ? before the first setting: s3://bucket/prefix?region=eu-west-1")
    if not _S3_BUCKET.fullmatch(bucket) or _HOST_AS_BUCKET.fullmatch(bucket):
        raise ValueError(
            "give a bucket and, if need be, a server: s3://bucket/prefix?endpoint=http://host:9000"
        )
    prefix = unquote("/".join(filter(None, folders)))
    # Servers and proxies disagree on what such parts of a path mean.
    has_dots = not {".", ".."}.isdisjoint(prefix.split("/"))
    if has_dots or not prefix.isprintable() or len(prefix.encode()) > MAX_S3_PREFIX_BYTES:
        raise ValueError(
            f"give a prefix of at most {MAX_S3_PREFIX_BYTES} bytes of plain text, without . or .."
        )
    return Location("s3", bucket=bucket, prefix=prefix, settings=_read_s3_query(query))


def _read_s3_query(query: str) -> dict[str, str]:
    settings = {}
    for pair in filter(None, query.split("&")):
        key, _, value = pair.partition("=")
        name = _S3_QUERY_KEYS.get(key.strip().lower().replace("-", "_"))
        if name is None:
            raise ValueError("after ?, s3:// takes endpoint, region and profile, joined by &")
        # An empty value is what a template leaves for a variable that is not set.
        if value := unquote(value).strip():
            settings[name] = value
    if "endpoint" in settings:
        settings["endpoint"] = _read_endpoint(settings["endpoint"])
    if "region" in settings and not _S3_REGION.fullmatch(settings["region"]):
        raise ValueError("give a region by its code, as in region=eu-west-1")
    return settings


def _read_endpoint(text: str) -> str:
    """Return an S3 server's URL. Without a scheme it uses TLS, unless it is on this machine."""
    match = _HTTP_URL.fullmatch(text)
    if not match or not match["host"] or not _is_valid_port(match["port"]):
        raise ValueError("give a server's address as the endpoint, as in endpoint=http://host:9000")
    host = match["host"].lower()
    default_scheme = "http" if _LOOPBACK_HOST.fullmatch(host) else "https"
    scheme = (match["scheme"] or default_scheme).lower()
    port = f":{match['port']}" if match["port"] else ""
    path = (match["path"] or "").rstrip("/")
    return f"{scheme}://{host}{port}{path}"


def _is_valid_port(digits: str | None) -> bool:
    """Say whether a URL's port is in range or was left out."""
    return digits is None or 0 < int(digits) <= MAX_PORT


def without_passwords(text: str) -> str:
    """Hide the credentials of every URL in `text`, such as a line of a log."""
    text = _REDIS_URL_IN_TEXT.sub(_hide_password, text)
    if "@" in text:
        text = _OTHER_URL_IN_TEXT.sub(_hide_password, text)
    return _PASSWORD_IN_QUERY.sub(r"\g<key>***", text)


def may_hold_password(value: object) -> bool:
    """Say whether a message must not repeat a value that a user gave and kvconn has refused.

    A mistyped URL may have its password anywhere, so `without_passwords` could miss it.
    """
    return not _PLAIN_TEXT.fullmatch(str(value))


def _hide_password(match: re.Match[str]) -> str:
    _, at_sign, after_credentials = match["rest"].rpartition("@")
    # Some clients take a password in the query, and what follows an @ there is no host.
    query_secret = _PASSWORD_IN_QUERY.search(match["rest"])
    if "password=" in match["rest"].lower() or (query_secret and at_sign):
        return f"{match['scheme']}***@"
    if at_sign:
        return f"{match['scheme']}***@{after_credentials}"
    return match[0]


def read_url(text: str) -> str:
    """Return the one spelling of an HTTP server's address, however it was typed.

    A bare port such as "8100" means this machine, and becomes "http://127.0.0.1:8100".
    """
    text = text.strip()
    match = _HTTP_URL.fullmatch(f":{text}" if text.isdecimal() else text)
    if not match or not (match["host"] or match["port"]) or not _is_valid_port(match["port"]):
        shown = (
            "the text, which may hold a password," if may_hold_password(text) else repr(text[:100])
        )
        raise ValueError(f"{shown} is not a server's address; give one such as http://host:8100")
    scheme = (match["scheme"] or "http").lower()
    host = (match["host"] or "localhost").lower()
    if host == "localhost":
        host = "127.0.0.1"
    default_port = 443 if scheme == "https" else 80
    port = int(match["port"] or default_port)
    path = _API_SUFFIX.sub("", (match["path"] or "").rstrip("/"))
    return f"{scheme}://{host}:{port}{path}"
