"""Stand-ins that let a CPU take the path on which one GPU reads another's cache in place."""

from kvconn.handoff.transports.shm.messages import Export, Hello


def map_host_memory(monkeypatch):
    """Make decoders map the CPU caches of prefillers that are in this process."""

    def map_same_address_space(rank, connection, source, stack):
        connection.send(Hello(map_gpu=False))
        connection.receive(Export)
        return source

    monkeypatch.setattr("kvconn.handoff.transports.shm.transport._map", map_same_address_space)
