"""Several sockets side by side, each with a thread at either end."""

from kvconn.backends.tcp.compressor import Compressor
from kvconn.backends.tcp.ends import NAME, TcpReader, attend
from kvconn.backends.tcp.stream import Coming, Sent

__all__ = ["NAME", "Coming", "Compressor", "Sent", "TcpReader", "attend"]
