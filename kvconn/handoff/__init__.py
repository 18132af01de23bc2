"""The hand-off: a decoder pulls a prompt's KV from a prefiller, under a lease.

1. Offer. The prefiller's scheduler puts the blocks under a lease and gives out a ticket
   (producer.py, protocol/leases.py).
2. Claim. The decoder's scheduler presents the ticket before it allocates any block, and gets a
   grant or a miss (consumer.py, protocol/claims.py).
3. Copy. Each of the decoder's ranks reads its heads from the prefiller's ranks (session/,
   transports/).
4. Confirm. Each rank then checks that the lease still holds (protocol/loading.py).
5. Release. The decoder's scheduler gives the lease up, and the prefiller reuses the blocks.

Lease messages travel over ZeroMQ (control.py). On one host, a table in shared memory saves most
of those round trips (lease_table.py).
"""
