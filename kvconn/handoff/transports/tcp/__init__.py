"""The transport that reaches any host, over several sockets with a thread for each at either end.

transport.py    Both ends, and how a decoder splits a read among its sockets.
stream.py       One socket, and the chunks on it.
compression.py  The rank's compressor, and the policies that decide when to use it.
"""

from kvconn.handoff.transports.tcp.stream import ChunkHeader, ChunkTrailer
from kvconn.handoff.transports.tcp.transport import TcpTransport

__all__ = ["ChunkHeader", "ChunkTrailer", "TcpTransport"]
