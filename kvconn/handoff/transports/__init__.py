"""The transports, which move bytes from a prefiller's rank to a decoder's.

base.py      The contract that every transport meets.
registry.py  The list of transports, and how one is chosen for each peer.
ring.py      The slots through which a transport streams a load of any length.
spares.py    Buffers and sockets that are kept between uses, and freed when idle.
shm/, nixl/, nccl/ and tcp/ each hold one transport.
"""
