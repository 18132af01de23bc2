"""A worker extension that changes two things in the soak's engines.

They give back what idle peers hold within seconds, so that this happens all through a soak, and so
that leaks can be measured soon after it. They can also be kept from starting kvconn's threads. The
kernel's own limit does not bind root, so this raises what Python raises at that limit.
"""

import os
import threading

from kvconn.handoff import control
from kvconn.handoff.transports import spares

IDLE_SECONDS = 2
FLAG_VARIABLE = "SOAK_NO_THREADS_FILE"  # No thread can start while the file that it names exists.


def _limit_threads(flag):
    start = threading.Thread.start

    def start_unless_limited(thread):
        if thread.name.startswith("kvconn-") and os.path.exists(flag):
            raise RuntimeError("can't start new thread")
        start(thread)

    threading.Thread.start = start_unless_limited


if FLAG_VARIABLE in os.environ:  # This holds in an engine, and not in the soak's own process.
    control.IDLE_SECONDS = IDLE_SECONDS
    spares.KEEP_SECONDS = IDLE_SECONDS
    _limit_threads(os.environ[FLAG_VARIABLE])


class Extension:
    """vLLM imports this module to find this class, and the import does the work."""
