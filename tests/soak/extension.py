"""A worker extension that adapts the soak's engines.

They give back what idle peers hold within seconds, so that this happens all through a soak, and so
that leaks can be measured soon after it. They can also be kept from starting kvconn's threads. The
kernel's own limit does not bind root, so this raises what Python raises at that limit.

The model is so small that a prefill would end before its decoder could follow it, so steps that
stream are slowed. The engines can also have the bugs in bugs.py.
"""

import os
import threading
import time

from kvconn.connector import Connector
from kvconn.handoff import control
from kvconn.handoff.transports import spares
from tests.soak import bugs

IDLE_SECONDS = 2
STREAMED_STEP_SECONDS = 0.03
FLAG_VARIABLE = "SOAK_NO_THREADS_FILE"  # No thread can start while the file that it names exists.


def _limit_threads(flag):
    start = threading.Thread.start

    def start_unless_limited(thread):
        if thread.name.startswith("kvconn-") and os.path.exists(flag):
            raise RuntimeError("can't start new thread")
        start(thread)

    threading.Thread.start = start_unless_limited


def _slow_streamed_steps():
    bind = Connector.bind

    def bind_slowly(connector, step):
        bind(connector, step)
        if step.streams:
            time.sleep(STREAMED_STEP_SECONDS)

    Connector.bind = bind_slowly


if FLAG_VARIABLE in os.environ:  # This holds in an engine, and not in the soak's own process.
    control.IDLE_SECONDS = IDLE_SECONDS
    spares.KEEP_SECONDS = IDLE_SECONDS
    _limit_threads(os.environ[FLAG_VARIABLE])
    bugs.install()
    _slow_streamed_steps()


class Extension:
    """vLLM imports this module to find this class, and the import does the work."""
