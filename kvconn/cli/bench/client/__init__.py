"""`kvconn bench --client`: when a client's tokens come through a router, and from a plain engine.

    settings         the flags, and the links
    paths            the ways that a request can take, and their engines
    run              plans the steps of a run, and takes them
    parts            what each step measures
    timing           one streamed request, and what the engines count meanwhile
    deployment       starts the engines and the routers
    shared_weights   lets eight engines fit on one GPU
    network          the network namespace, and the slow link in it
    results          the rows, their file and their tables
    targets          judges the rows
    chart            draws them

docs/benchmarks.md gives the method.
"""
