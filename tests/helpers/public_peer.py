"""A small engine on the released public API, which runs under any version of kvconn.

It is a program: `public_peer.py DEVICE BLOCK_SIZE OPTIONS`. Each line of its input is a JSON list
that names a method and its arguments, and each line of its output is the result.
"""

import argparse
import inspect
import json
import sys
import time
from contextlib import ExitStack

import torch

import kvconn
from kvconn import cli

MODEL = kvconn.model_identity({"layers": 2}, weights="test")
TOKENS = 600
SLOTS = 1024


def prompt(seed):
    return [seed, *range(1, TOKENS)]


def make_kv(seed):
    """Return random KV that depends only on the seed, and that compression can shrink."""
    generator = torch.Generator().manual_seed(seed)

    def noise(*shape):
        return torch.randn(TOKENS, *shape, generator=generator).bfloat16()

    return {"attention": (noise(4, 64), noise(4, 64)), "mla": noise(576)}


class Peer(ExitStack):
    """One rank with a cache that starts out poisoned, in the roles that its options allow."""

    def __init__(self, device, block_size, options):
        super().__init__()
        count = SLOTS // block_size
        poison = {"fill_value": torch.nan, "dtype": torch.bfloat16, "device": device}
        layers = {
            "attention": kvconn.Layer.packed_kv(torch.full((count, 4, block_size, 128), **poison)),
            "mla": kvconn.Layer.mla(torch.full((count, block_size, 576), **poison)),
        }
        self.cache = kvconn.KVCache(layers)
        self.blocks = list(reversed(range(count)))
        self.rank = self.enter_context(kvconn.Connector(self.cache, **options))
        ranks = [self.rank.endpoint]
        self.producer = self.enter_context(kvconn.Producer(MODEL, ranks, **options))
        self.consumer = self.enter_context(kvconn.Consumer(MODEL, ranks, **options))
        if "store" in options:
            self.prefixes = self.enter_context(kvconn.Prefixes(MODEL, ranks, **options))

    def location(self):
        return kvconn.__file__

    def offer(self, seed):
        kvconn.put_kv(self.cache, self.blocks, make_kv(seed))
        return self.producer.offer("request", prompt(seed), self.blocks, context=b"salt")

    def load(self, seed, ticket):
        self.consumer.claim("request", ticket, prompt(seed), context=b"salt")
        backend = self._load(seed, self.consumer.grant("request"))
        self.consumer.release("request")
        return backend

    def why_missed(self, seed, ticket):
        try:
            self.consumer.claim("request", ticket, prompt(seed), context=b"salt")
            self.consumer.grant("request")
        except kvconn.TransferError as error:
            return str(error)
        return "it was granted"

    def ended(self):
        deadline = time.monotonic() + 10
        while not (ended := self.producer.ended()) and time.monotonic() < deadline:
            time.sleep(0.01)
        return ended

    def save(self, seed):
        """Store a prompt, and return the ticket for a hand-off through the store."""
        kvconn.put_kv(self.cache, self.blocks, make_kv(seed))
        self.prefixes.look_up("request", prompt(seed), marks=[(300, b"image")])
        save = self.prefixes.save("request", self.blocks, TOKENS, hand_off=True)
        self.rank.bind(kvconn.Step(saves=[save]))
        self.rank.start_saves()
        self.rank.clear()
        self.prefixes.report(*self.rank.poll_saves(timeout=30))
        assert self.prefixes.ended() == [(save, None)]
        return self.prefixes.offer("request")

    def load_stored(self, seed, ticket):
        self.prefixes.look_up("request", prompt(seed), marks=[(300, b"image")], ticket=ticket)
        return self._load(seed, self.prefixes.grant("request"))

    def why_not_stored(self, seed, ticket):
        try:
            self.prefixes.look_up("request", prompt(seed), marks=[(300, b"image")], ticket=ticket)
        except kvconn.TransferError as error:
            return str(error)
        return "it was looked up"

    def signatures(self):
        """Return the parameters of every public function, constructor and method."""
        found = {}
        for name in kvconn.__all__:
            public = getattr(kvconn, name)
            members = {name: public}
            for member, value in inspect.getmembers(public, inspect.isroutine):
                if not member.startswith("_") and not inspect.ismethoddescriptor(value):
                    members[f"{name}.{member}"] = value
            for label, member in members.items():
                found[label] = _parameters(member)
        return found

    def flags(self):
        """Return every flag of every command, such as "store verify --repair"."""
        parsers = []

        def capture(parser, *_):
            parsers.append(parser)
            raise SystemExit

        argparse.ArgumentParser.parse_known_args = capture
        try:
            cli.main([])
        except SystemExit:
            return list(_flags(parsers[0], ""))

    def _load(self, seed, grant):
        """Load a whole prompt, compare every bit, and return the back end that it came over."""
        assert grant.tokens == TOKENS
        self.rank.bind(kvconn.Step([kvconn.Load("request", grant, self.blocks)]))
        self.rank.start_loads()
        self.rank.clear()
        (result,) = self.rank.poll(timeout=60)
        assert not result.error, result.error
        loaded = kvconn.get_kv(self.cache, self.blocks, TOKENS)
        torch.testing.assert_close(loaded, make_kv(seed), rtol=0, atol=0, check_device=False)
        return result.backend


def _parameters(function):
    if function is kvconn.TransferError:  # A class that inherits its constructor has no signature.
        return []
    return [
        [parameter.name, parameter.kind.name, parameter.default is not parameter.empty]
        for parameter in inspect.signature(function).parameters.values()
        if not parameter.name.startswith("_")
    ]


def _flags(parser, command):
    for action in parser._actions:
        for flag in action.option_strings:
            yield f"{command} {flag}".strip()
        if isinstance(action, argparse._SubParsersAction):
            for name, subparser in action.choices.items():
                yield from _flags(subparser, f"{command} {name}")


def main():
    device, block_size, options = sys.argv[1:]
    with Peer(device, int(block_size), json.loads(options)) as peer:
        for line in sys.stdin:
            method, *args = json.loads(line)
            print("result", json.dumps(getattr(peer, method)(*args)), flush=True)


if __name__ == "__main__":
    main()
