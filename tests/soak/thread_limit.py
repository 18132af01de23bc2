"""A worker extension with which the soak keeps an engine from starting kvconn's threads.

The kernel's own limit does not bind root, so this raises what Python raises at that limit.
"""

import os
import threading

FLAG_VARIABLE = "SOAK_NO_THREADS_FILE"  # No thread can start while the file that it names exists.


def _limit_threads(flag):
    start = threading.Thread.start

    def start_unless_limited(thread):
        if thread.name.startswith("kvconn-") and os.path.exists(flag):
            raise RuntimeError("can't start new thread")
        start(thread)

    threading.Thread.start = start_unless_limited


if FLAG_VARIABLE in os.environ:
    _limit_threads(os.environ[FLAG_VARIABLE])


class Extension:
    """vLLM imports this module to find this class, and the import does the work."""
