"""The real rules of a hand-off under faults, on a simulated clock. A seed decides everything.

Real are `Leases`, `Claims`, `SessionRules`, `Source`, the lease table and the wire format. Time,
threads, sockets and the caches' memory are simulated. world.py is the place to start reading.
"""
