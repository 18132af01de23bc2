"""One seed: calls and faults for a while, then rest, then calls that must all load."""

import math
import random
from collections import Counter

from tests.simulation.clock import Clock, Process, promise
from tests.simulation.decoder import Decoder
from tests.simulation.network import Network
from tests.simulation.prefiller import Prefiller

MODEL, OTHER_MODEL = {"weights": "ours"}, {"weights": "other"}
PROMPTS = [(b"prompt %d" % i, 2 + i % 2) for i in range(6)]  # and how many tokens each has
CALLS, STORM_SECONDS, REST_SECONDS = 10, 3, 60


class World(Process):
    def __init__(self, seed):
        super().__init__(Clock())
        self.rng = rng = random.Random(seed)
        self.timeout, self.lease = rng.choice([(0.5, 1.5), (1, 1), (1, 2), (0.5, 3)])
        self.network, self.tally = Network(self.clock, rng, self.timeout), Counter()
        self.engines, self._open, self._tickets, self._count = {}, {}, [], 0
        addresses = [self.unique().decode() for _ in range(rng.randint(1, 3))]
        self._prefillers = [Prefiller(self, address, MODEL) for address in addresses]
        self._decoders = [Decoder(self, MODEL) for _ in range(rng.randint(1, 3))]

    def run(self):
        """Raises Broken, or returns counts of what happened."""
        for _ in range(CALLS):
            self.after(self.rng.random() * STORM_SECONDS, self._call)
        for _ in range(self.rng.randrange(8)):
            self.after(self.rng.random() * STORM_SECONDS, self._fault)
        self.clock.run(STORM_SECONDS + self.timeout)
        self.network.calm = True
        self._rest()
        storm, self.tally = self.tally, Counter()
        self._recover()
        storm["loaded after the faults"], storm["events"] = self.tally["loaded"], self.clock.events
        return storm

    def unique(self):
        self._count += 1
        return b"%016d" % self._count

    def copy_seconds(self, prefiller):
        """Faults at random times seldom meet a copy, so some are aimed at one."""
        chance = 1 if self.network.calm else self.rng.random()
        if chance < 0.005:
            self._lose_rank(prefiller)
        return self.rng.random() * (2 * self.lease if 0.005 <= chance < 0.05 else 0.04)

    def ended(self, name, outcome):
        promise(self._open.pop(name, None), "a request ended twice")
        self.tally[outcome] += 1

    def _rest(self):
        promise(self.clock.run(self.clock.now + REST_SECONDS), "it never came to rest")
        for engine in self._prefillers + self._decoders:
            engine.check_empty()
        for name, decoder in list(self._open.items()):
            promise(not decoder.alive, "a request never ended")
            self.ended(name, "lost with a decoder")

    def _recover(self):
        """Every engine takes part. A call may wait longer than a lease; the last is dropped."""
        rng = self.rng
        for index, old in enumerate(self._prefillers):
            if old.model != MODEL:
                old.close()
                self._prefillers[index] = Prefiller(self, old.address, MODEL)
        for index in range(max(len(self._prefillers), len(self._decoders))):
            prefiller = self._prefillers[index % len(self._prefillers)]
            decoder = self._decoders[index % len(self._decoders)]
            prompts = rng.choices(PROMPTS[:2], k=rng.choice([1, 1, 2]))
            ticket = self._offer_all(prefiller, prompts)
            backlog = self.lease + 0.3 if index == 0 and rng.random() < 0.25 else 0
            for prompt in prompts:
                self._request(decoder, ticket, prompt, backlog)
        wanted, ticket = self.tally["requests"], self._offer_all(prefiller, PROMPTS[:2])
        if rng.random() < 0.5:
            decoder.reject(ticket)
        else:
            for prompt in PROMPTS[:2]:
                decoder.after(0, decoder.abort, self._request(decoder, ticket, prompt, 0))
        self._rest()
        promise(self.tally["loaded"] == wanted, "a load failed with no fault")
        promise(not self.tally["leases expired"], "a lease expired with no fault")

    def _offer_all(self, prefiller, prompts):
        family = self.unique()
        return self.rng.choice([prefiller.offer(*prompt, family, 0) for prompt in prompts])

    def _call(self):
        """A plain request, several samples of a prompt, or several prompts."""
        rng = self.rng
        count = rng.choice([1, 1, 1, 2, 3])
        prompts = (
            rng.choices(PROMPTS, k=count) if rng.random() < 0.6 else [rng.choice(PROMPTS)] * count
        )
        family = self.unique() if count > 1 or rng.random() < 0.5 else b""
        if family and rng.random() < 0.2:
            family = b"an id that clients reuse"
        prefiller = rng.choice(self._prefillers)
        prefiller.after(0, self._prefill, prefiller, prompts, family, [])

    def _prefill(self, prefiller, prompts, family, tickets):
        rng = self.rng
        writing = rng.choices([0, rng.random() / 2, math.inf], [80, 19, 1])[0]
        tickets.append(prefiller.offer(*prompts[len(tickets)], family, writing))
        if len(tickets) < len(prompts):
            prefiller.after(rng.random() / 10, self._prefill, prefiller, prompts, family, tickets)
        elif ticket := rng.choice(tickets):  # a reply has room for one
            self._tickets.append(ticket)
            (tries,) = rng.choices([0, 1, 2], [5, 80, 15])  # abandoned, used, retried
            for _ in range(tries):
                late = rng.random() < 0.1
                seconds = rng.random() * (1.2 * self.lease if late else 0.05)
                self.after(seconds, self._decode, ticket, prompts)

    def _decode(self, ticket, prompts):
        rng = self.rng
        decoder, fate = rng.choice(self._decoders), rng.random()
        if fate < 0.05:
            decoder.after(0, decoder.reject, ticket)
            return
        if fate < 0.12:
            ticket = rng.choice(self._tickets)
        for prompt in prompts:
            backlog = rng.random() * 1.5 * self.lease if rng.random() < 0.1 else 0
            name = self._request(decoder, ticket, prompt, backlog)
            if rng.random() < 0.06:
                decoder.after(rng.random() ** 3 / 2, decoder.abort, name)

    def _request(self, decoder, ticket, prompt, backlog):
        name = self.unique().decode()
        self._open[name] = decoder
        self.tally["requests"] += 1
        decoder.after(0, decoder.arrive, name, self.network.carry_ticket(ticket), *prompt, backlog)
        return name

    def _fault(self):
        rng = self.rng
        engines = rng.choice([self._prefillers, self._decoders])
        engine, kind = rng.choice(engines), rng.random()
        seconds = rng.random() ** 2 * 2 * self.lease
        if kind < 0.3:
            rng.choice([engine, *engine.ranks]).pause(seconds)
        elif kind < 0.45:
            for process in engine, *engine.ranks:
                process.pause(seconds)
        elif kind < 0.6:
            address = rng.choice(self._prefillers).address
            self.network.cut.add(address)
            self.after(seconds, self.network.cut.discard, address)
        elif kind < 0.8 and engines is self._prefillers:
            self._lose_rank(engine)
        else:
            self._restart(engines, engine)

    def _lose_rank(self, prefiller):
        """Its scheduler outlives it for a while."""
        prefiller.kill_rank(self.rng.randrange(len(prefiller.ranks)))
        self.after(self.rng.random() / 2, self._restart, self._prefillers, prefiller)

    def _restart(self, engines, old):
        if not old.alive:
            return
        rng, index = self.rng, engines.index(old)
        if old.resumes <= self.clock.now and rng.random() < 0.3:
            old.close()
        else:
            old.kill()
        if engines is self._decoders:
            engines[index] = Decoder(self, MODEL)
        else:
            address = old.address if rng.random() < 0.7 else self.unique().decode()
            engines[index] = Prefiller(self, address, OTHER_MODEL if rng.random() < 0.2 else MODEL)
