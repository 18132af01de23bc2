"""`kvconn doctor` says what will work on this host and on the way to a peer, and how to fix it.

`command` has the flags, `settings` reads them, and `checks` runs the rest in order:

    local     the GPUs, CuPy, NCCL, shared memory, the secret, TLS and the addresses
    rdma      the RDMA devices, and NIXL
    store     one entry written to the store, read and deleted
    engine    vLLM's version, and whether vLLM finds kvconn
    handoff   a real hand-off between two processes, and an encrypted one if the options ask
    pairs     a hand-off for every pair of GPUs, out of plain memory and out of VMM memory
    remote    --listen and --peer, which run a hand-off between two hosts

Each check yields Findings, which `report` prints and `bug_report` writes to a file.
docs/doctor.md is the user's guide.
"""
