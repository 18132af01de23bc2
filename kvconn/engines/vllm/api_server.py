"""What kvconn adds to each of vLLM's API servers, so that it works well behind a proxy."""

from kvconn.engines.vllm import log_through_vllm
from kvconn.engines.vllm.compat.server import HttpServer, wrap_http_server
from kvconn.engines.vllm.draining import Drain
from kvconn.engines.vllm.intake import with_paced_intake
from kvconn.engines.vllm.probes import without_logged_probes


def install() -> None:
    """Prepare the additions. This does nothing in a process that serves no HTTP."""
    wrap_http_server(_wrap)


def _wrap(server: HttpServer) -> HttpServer:
    log_through_vllm()
    app = with_paced_intake(without_logged_probes(server.app))
    drain = Drain(server._replace(app=app))  # It is outermost, to count the requests that wait.
    return server._replace(app=drain, stop_engine=drain.stop_engine)
