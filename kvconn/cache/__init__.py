"""What a cache is, and what it takes to copy between two of them. Nothing here moves a byte.

Each module builds on the ones before it:

    spec.py      describes one rank's cache as plain data
    tensors.py   makes that description from an engine's tensors
    sharding.py  decides which source rank gives which heads to a destination rank
    plan.py      turns two descriptions and two block tables into a copy
    groups.py    cuts a hybrid cache into plain caches, which plans can handle
    slots.py     describes the slots of a ring or a bounce buffer as a cache

identity.py stands apart. It says when two engines run the same model.
"""
