"""What a proxy and an engine's HTTP server agree on about health checks and draining."""

import json
from http import HTTPStatus

# The proxy puts this header on the calls that it makes for itself, with one of the two values.
PURPOSE_HEADER = "X-Kvconn-Purpose"
PROBE = "probe"  # A health check or a scrape, which the engine logs only if it fails.
RELEASE = "release"  # A request that frees a prefiller's blocks, so it is served during a drain.

DRAINING = "EngineDraining"
# A draining engine gives this answer to /health, and to each request that it will not start.
DRAINING_STATUS = HTTPStatus.SERVICE_UNAVAILABLE
DRAINING_REPLY = json.dumps(
    {
        "error": {
            "message": "The engine is shutting down, and takes no new requests.",
            "type": DRAINING,
            "param": None,
            "code": DRAINING_STATUS,
        }
    }
).encode()


def says_draining(status: int, content: bytes) -> bool:
    """Return whether an engine's reply says that it is draining, and did not start the request."""
    if status != DRAINING_STATUS:
        return False
    try:
        return bool(json.loads(content)["error"]["type"] == DRAINING)
    except (LookupError, TypeError, ValueError, RecursionError):
        return False
