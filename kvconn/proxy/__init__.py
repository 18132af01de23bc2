"""`kvconn proxy`: a stand-in for `vllm serve`, in front of prefillers and decoders.

Each request has two legs. One goes to a prefiller, which computes the prompt's KV, and the other
to a decoder, which loads that KV and answers. The proxy sends both at once where the engines can
take that. Otherwise it sends them in turn, and passes the prefiller's ticket to the decoder. It
never sees KV. An engine behind the proxy is an "upstream".

The HTTP server:
    server.py          the process: its signals and its shutdown
    connections.py     the socket, TLS and the limit on connections
    routes.py          all routes, and what happens around each request
    admission.py       the limits on requests and bodies
    record.py          what has become of a request, for `metrics` and `logs`
    errors.py          the proxy's own error replies

Its routes:
    generation.py      the APIs that hand off, and stored responses
    passthrough.py     vLLM's other routes for clients
    control.py         the routes that control all engines at once
    fleet.py           health, joining and leaving, and the list of engines in `listing`
    engine_metrics.py  all engines' metrics, which `exposition` merges

One request:
    exchange.py        its way through a prefiller and a decoder
    prefill.py         the leg to a prefiller; `release` frees blocks that no decoder will load
    decode.py          the leg to a decoder, whose stream `events` reads
    calls.py           what those two legs share; `tries` limits the engines that they reach
    apis.py            what tells the APIs apart, with the form of their `answers`
    bodies.py          the JSON that each engine is sent
    finder.py          finding the decoder that has a stored response or an adapter
    background.py      the tasks for which no client waits

The upstreams:
    balancer.py        which there are, also through `dns`, and which one gets a request
    affinity.py        guessing what one has in its prefix cache
    upstream.py        the state and the open calls of one; `monitor` checks its health
    pacing.py          feeding it a burst
    questions.py       asking a decoder what it can do
    client.py          HTTP to them

One asyncio event loop, on the main thread, owns every object in this package, so there are no
locks. Other threads only write the log and look up names. The package imports neither torch nor
NumPy. This module does not import the extra [proxy] either, because `kvconn proxy --help` shows the
defaults below and must work without the extra.
"""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

# The values of --legs. A request's two legs are its calls to a prefiller and to a decoder.
AT_ONCE = "at-once"
IN_TURN = "in-turn"
# The values of --hand-off.
ALWAYS = "always"
AUTO = "auto"


class ProxySettings(NamedTuple):
    """The values of the proxy's command-line flags."""

    host: str = "127.0.0.1"
    port: int = 8000
    prefill: Sequence[str] = ()  # The URLs of the prefillers that are known from the start.
    decode: Sequence[str] = ()  # The same for decoders.
    prefill_dns: Sequence[str] = ()  # URLs whose host names stand for all of their addresses.
    decode_dns: Sequence[str] = ()
    secret: bytes | None = None  # Without a secret, no engine can join or leave.
    max_body: int = 32 << 20
    timeout: float = 5.0  # How long an engine may leave health checks unanswered.
    step_timeout: float = 120.0  # How long one step of an engine's model may take.
    legs: str = AT_ONCE
    hand_off: str = ALWAYS
    # With AUTO, a prompt is handed off only if this many of its tokens are new to the decoder.
    hand_off_tokens: int = 512
    max_requests: int = 1 << 14  # How many requests may be under way at once.
    max_total_body: int = 1 << 30  # The same limit for the sum of their bodies' sizes.
    shutdown_delay: float = 0.0  # How long new requests are still served after a signal.
    shutdown_timeout: float = 30.0  # How long running requests may go on after that.
    ssl_certfile: Path | None = None  # With this, the proxy serves TLS.
    ssl_keyfile: Path | None = None  # It is needed unless the key is in the certificate's file.
    admin_key: bytes | None = None  # With this, the routes that control engines need the key.
    control_routes: bool = False
    access_log: bool = True
