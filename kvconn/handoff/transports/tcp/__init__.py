"""The transport that reaches any host, over one socket or, for a large read, several.

transport.py    Both ends, their terms, and the sockets that a decoder opens.
split.py        How a decoder divides a large read among sockets.
stream.py       One socket, and the chunks on it.
buffers.py      The pinned memory that all of a rank's sockets borrow.
bounce.py       The memory on the cache's device through which chunks pass, and the codec.
compression.py  The policies that decide when to compress.
"""

from kvconn.handoff.transports.tcp.stream import ChunkHeader, ChunkTrailer
from kvconn.handoff.transports.tcp.transport import TcpTransport

__all__ = ["ChunkHeader", "ChunkTrailer", "TcpTransport"]
