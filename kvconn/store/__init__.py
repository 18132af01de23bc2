"""The store: engines save the KV of prompts as entries, and load each other's prefixes.

The scheduler decides what moves, and touches no KV:

    prefixes.py   Prefixes, which an engine adapter calls for each request
    prompt.py     what is remembered of one request
    lookup.py     the threads that take a lookup through the tiers
    search.py     the search for a prompt's longest stored prefix
    sampling.py   that search by samples, where each key costs a request
    speeds.py     whether a tier is worth asking, or computing would be quicker
    save.py       Save, and the record of the saves that have not ended
    ticket.py     the ticket of a hand-off through a store

Each rank moves the KV:

    worker.py     StoreWork, which runs a rank's loads and saves and reports each once
    tasks.py      the queues in which those wait
    reader.py     one load, from entries into the cache
    writer.py     one save, from the cache into entries
    batches.py    the entries of a load or a save that one plan moves
    staging.py    the host memory that entries pass through
    pinning.py    a folder on tmpfs that takes the place of that memory
    copier.py     the copies from one tier to another, in the background

Both sides share the rest:

    keys.py       how a prompt and a cache are cut into entries, and the entries' keys
    entry.py      the bytes of one entry, and their checks
    header.py     what a backend may read of an entry: its version and expiry time
    tiers.py      Tiers, which has a client for each URL of the option `store`
    client.py     StoreClient, which makes every call to one storage backend
    calls.py      the threads that run those calls, and the rule for waiting for one
    backends/     the storage backends: a folder, Redis, Mooncake and S3, and their sealing

`host_pages/` is a second copy path over the same client, for an engine such as SGLang that keeps
pages of KV in host memory and names them itself.
"""
