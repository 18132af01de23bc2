"""The rules of a hand-off, without I/O, threads or a clock.

Callers pass in events and the time, and carry out what comes back. The simulation in
tests/simulation/ can therefore run this very code under faults, and replay any failure exactly.
"""
