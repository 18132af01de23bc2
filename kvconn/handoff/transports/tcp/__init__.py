"""Several sockets side by side, each with a thread at either end."""

from kvconn.handoff.transports.tcp.compression import Compressor
from kvconn.handoff.transports.tcp.stream import ChunkHeader, ChunkTrailer
from kvconn.handoff.transports.tcp.transport import NAME, TcpReader, attend

__all__ = ["NAME", "ChunkHeader", "ChunkTrailer", "Compressor", "TcpReader", "attend"]
