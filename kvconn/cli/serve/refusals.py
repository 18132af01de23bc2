"""The flags of vLLM that `kvconn serve` does not pass on to its engines, and the reasons."""

from kvconn.cli.serve.flags import Flag

_NO_HTTP = "the proxy needs one HTTP server for each engine"
_NO_KV = "an engine that only encodes media has no KV to hand off"
_FOR_THE_PROXY = "it is for the proxy, so give it to kvconn serve and not to one role"
_ONLY_PLAIN_TLS = (
    "the proxy's TLS has only --ssl-certfile and --ssl-keyfile, so put a server such as nginx in "
    "front of it"
)

# Each of these takes a value.
REFUSED_OPTIONS = {
    # These would replace the connector.
    "--kv-transfer-config": "give kvconn's options with --option KEY=VALUE",
    "--kv-offloading-size": (
        "vLLM would replace kvconn with its offloading connector. To keep KV in host memory, use "
        "--store file:///dev/shm/kv --option store_size=SIZE"
    ),
    # These concern the address that clients use, which is the proxy's.
    "--host": _FOR_THE_PROXY,
    "--port": f"the engines' ports are picked for them; {_FOR_THE_PROXY}",
    "--ssl-certfile": _FOR_THE_PROXY,
    "--ssl-keyfile": _FOR_THE_PROXY,
    "--uds": "the proxy listens only on TCP; use --host and --port",
}
REFUSED_SWITCHES = {
    "--headless": _NO_HTTP,
    "--grpc": _NO_HTTP,
    "--data-parallel-multi-port-external-lb": _NO_HTTP,
    "--mm-encoder-only": _NO_KV,
}
# Without a certificate these do nothing, as in vLLM. With one, they would promise checks that the
# proxy does not make.
TLS_OPTIONS = ("--ssl-ca-certs", "--ssl-cert-reqs", "--ssl-ciphers")
TLS_SWITCH = "--enable-ssl-refresh"
# Only some values of these are refused.
API_SERVERS_FLAG = "--api-server-count"
ENCODER_CACHE_FLAG = "--ec-transfer-config"


def check_not_refused(flag: Flag, tls: bool) -> None:
    """Raise ValueError if the engines must not get this flag, which has its full name."""
    reason = _reason(flag, tls)
    if reason:
        raise flag.error(f"{flag.name} cannot be passed on: {reason}")


def _reason(flag: Flag, tls: bool) -> str | None:
    value = " ".join(flag.values)
    if flag.name == API_SERVERS_FLAG and value == "0":
        return _NO_HTTP
    if flag.name == ENCODER_CACHE_FLAG and "ec_producer" in value:
        return _NO_KV
    if flag.is_null:
        return None
    if flag.name == "--ssl-cert-reqs" and value == "0":  # It asks for no client certificate.
        return None
    if tls and flag.name in (*TLS_OPTIONS, TLS_SWITCH):
        return _ONLY_PLAIN_TLS
    return REFUSED_OPTIONS.get(flag.name) or REFUSED_SWITCHES.get(flag.name)
