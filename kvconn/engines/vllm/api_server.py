"""What kvconn adds to each of vLLM's API servers, so that it works well behind a proxy."""

from kvconn.engines.vllm import log_through_vllm
from kvconn.engines.vllm.compat.server import HttpServer, wrap_http_server
from kvconn.engines.vllm.draining import Drain
from kvconn.engines.vllm.probes import without_logged_probes


def install() -> None:
    """Prepare the additions. This does nothing in a process that serves no HTTP."""
    wrap_http_server(_wrap)


def _wrap(server: HttpServer) -> HttpServer:
    log_through_vllm()
    # A drain's refusals do not pass through the inner application, so they are all logged.
    drain = Drain(server._replace(app=without_logged_probes(server.app)))
    return HttpServer(drain, drain.stop_engine)
