"""SGLang's transfer backend `kvconn`. See docs/sglang-handoff.md.

SGLang's own backends let the prefiller write into the decoder. Here the decoder reads, under a
lease, as in any of kvconn's hand-offs. SGLang runs a scheduler in every rank, so every rank has a
Producer or a Consumer of its own beside its Connector.

    hooks.py        what is replaced in SGLang, and the check that it was
    settings.py     kvconn's options, and the features of SGLang that are refused
    memory.py       the memory that SGLang registers, as a cache and as rows of metadata
    bootstrap.py    how a decoder finds the ranks of a prefiller
    manager.py      what a rank has in either role
    prefill.py      a prefiller's rank, and its side of one request
    decode.py       a decoder's rank, and its side of one request
"""
