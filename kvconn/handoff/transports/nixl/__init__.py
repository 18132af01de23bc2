"""The transport that reads over RDMA with NIXL, steered over a TCP connection.

transport.py  When a rank may use it, and its two ends.
messages.py   The exchange between the ends.
sender.py     The prefiller's end.
reader.py     The decoder's end.
reads.py      A decoder's reads in flight, and those that it has given up on.
staging.py    The registered memory, and the slots into which it is cut.
agent.py      The NIXL library.
network.py    Which networks UCX may use, and whether it has fallen back to TCP.
devices.py    This machine's RDMA devices.
"""

from kvconn.handoff.transports.nixl.messages import NAME
from kvconn.handoff.transports.nixl.reads import AllSlotsAbandoned
from kvconn.handoff.transports.nixl.transport import NixlTransport

__all__ = ["NAME", "AllSlotsAbandoned", "NixlTransport"]
