"""The real rules of a hand-off under faults, on a simulated clock. A seed decides everything.

Real are `Leases`, `Announcements`, `Claims`, `Streams`, `SessionRules`, `Source`, `PeerJob`, the
lease table and the wire format. Time, threads, sockets, the engines' schedulers and the caches'
memory are simulated. world.py is the place to start reading.
"""
