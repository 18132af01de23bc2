"""Tickets and leases. Events and the time come in, messages go out; no I/O, no clock."""
