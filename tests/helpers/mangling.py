"""Seeded damage to bytes, and to messages that are then signed as if they were sound."""

import math

import msgpack

from kvconn.net import wire

# No string here can be dialled.
ODD = {
    int: [0, 1, -1, 2, 3, 17, -(2**31), 2**31 - 1, 2**32, 2**40, 2**63 - 1, -(2**63), 2**64 - 1],
    float: [0.0, -1.0, 1e-300, 1e300, math.inf, -math.inf, math.nan],
    bytes: [b"", b"\0", b"\xff" * 3, b"\xff" * 4, b"\x7f" * 16, bytes(5000)],
    str: ["", "\0", "é", "a", "%s{}", "x" * 5000, "claim", "find", "release", "held", "writing"],
    bool: [False, True],
    list: [[], [[]], [None], [0, 0]],
    dict: [{}, {"a": "b"}, {"a": 1}, {1: "a"}],
    type(None): [None, msgpack.ExtType(1, b"x"), msgpack.Timestamp(1)],
}


def plain(message):
    return msgpack.unpackb(msgpack.packb(message))


def mangled(rng, data):
    at, noise = rng.randrange(len(data)), rng.randbytes(rng.randint(1, 8))
    flipped = data[:at] + bytes([data[at] ^ 1 << rng.randrange(8)]) + data[at + 1 :]
    return rng.choice([flipped, flipped, data[:at], data[:at] + noise + data[at:], noise])


def mutated(rng, value):
    """With one change somewhere within. Most keep its type, so as to get past the parser."""
    chance = rng.random()
    if isinstance(value, list) and value and chance < 0.95:
        at = rng.randrange(len(value))
        item = [mutated(rng, value[at])] if chance < 0.87 else [value[at]] * rng.choice([0, 2])
        return [*value[:at], *item, *value[at + 1 :]]
    if isinstance(value, dict) and value and chance < 0.7:
        key = rng.choice(list(value))
        return value | {key: mutated(rng, value[key])}
    kind = type(value) if type(value) in ODD and rng.random() < 0.85 else rng.choice(list(ODD))
    return rng.choice(ODD[kind])


def mutated_fields(rng, fields):
    fields = mutated(rng, plain(fields))
    return fields if isinstance(fields, list) else [fields]


def forged(kind, fields):
    """Return a message of class `kind` with any fields at all, which `wire.seal` will sign."""
    return tuple.__new__(kind, fields)


def signed(secret, kind, body):
    return bytes([wire.VERSION]) + wire._signature(secret, kind, body) + body
