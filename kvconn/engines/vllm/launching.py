"""What starting `vllm serve` on loopback takes. It does not import vLLM."""

import contextlib
import random
import socket
import sys

COMMAND = (sys.executable, "-P", "-m", "vllm.entrypoints.cli.main")
ON_LOOPBACK = {
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_LOOPBACK_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
}


def free_port() -> int:
    """Below the ephemeral range, since the server binds it much later."""
    while True:
        with socket.socket() as probe, contextlib.suppress(OSError):
            probe.bind(("127.0.0.1", random.SystemRandom().randrange(10000, 32000)))
            return int(probe.getsockname()[1])
