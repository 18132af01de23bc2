"""Seeded damage to bytes, and to messages that are then signed as if they were sound."""

import math

import msgpack

from kvconn.net import wire

# Values of each type that code tends to forget. No string here is an address that can be reached.
ODD_VALUES = {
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
    """Return a message as nested lists, as msgpack sees it."""
    return msgpack.unpackb(msgpack.packb(message))


def mangled(rng, data):
    """Return `data` with a bit flipped, its end cut off or noise inserted, or just noise."""
    at = rng.randrange(len(data))
    noise = rng.randbytes(rng.randint(1, 8))
    bit = 1 << rng.randrange(8)
    flipped = data[:at] + bytes([data[at] ^ bit]) + data[at + 1 :]
    cut = data[:at]
    lengthened = data[:at] + noise + data[at:]
    return rng.choice([flipped, flipped, cut, lengthened, noise])


def mutated(rng, value):
    """Return `value` with one change within it. Most keep the type, to get past the parser."""
    chance = rng.random()
    if isinstance(value, list) and value and chance < 0.95:
        at = rng.randrange(len(value))
        if chance < 0.87:
            replacement = [mutated(rng, value[at])]
        else:
            replacement = rng.choice([[], [value[at], value[at]]])
        return value[:at] + replacement + value[at + 1 :]
    if isinstance(value, dict) and value and chance < 0.7:
        key = rng.choice(list(value))
        return value | {key: mutated(rng, value[key])}
    keeps_type = type(value) in ODD_VALUES and rng.random() < 0.85
    kind = type(value) if keeps_type else rng.choice(list(ODD_VALUES))
    return rng.choice(ODD_VALUES[kind])


def mutated_fields(rng, message):
    """Return a message's fields with one change, always as a list."""
    fields = mutated(rng, plain(message))
    return fields if isinstance(fields, list) else [fields]


def forged(kind, fields):
    """Return a message of class `kind` with any fields at all, which `wire.seal` will sign."""
    return tuple.__new__(kind, fields)


def signed(secret, kind, body):
    """Return any bytes at all as the body of a well-signed message of class `kind`."""
    return bytes([wire.VERSION]) + wire._signature(secret, kind, body) + body
