"""The run of one seed.

First come calls and faults for a while. Then the faults stop, and everything must come to rest with
nothing held. Last come calls without faults, which must all load and get their first tokens.
"""

import math
import random
from collections import Counter
from typing import NamedTuple

from tests.simulation.clock import Clock, Process, promise
from tests.simulation.decoder import Decoder
from tests.simulation.network import Network
from tests.simulation.prefiller import Prefiller


class Prompt(NamedTuple):
    digest: bytes
    tokens: int


class Timing(NamedTuple):
    """The options of the same names, in seconds."""

    timeout: float
    lease: float


MODEL = {"weights": "ours"}
OTHER_MODEL = {"weights": "other"}
PROMPTS = [Prompt(b"prompt %d" % index, tokens=2 + index % 2) for index in range(6)]
TIMINGS = [Timing(0.5, 1.5), Timing(1, 1), Timing(1, 2), Timing(0.5, 3)]
CALLS = 8
CALLS_AT_ONCE = 4
MAX_FAULTS = 7
FAULT_SECONDS = 3  # Calls and faults begin within this time.
REST_SECONDS = 90


class World(Process):
    """The engines, the network, and the clients and routers that send calls through them."""

    def __init__(self, seed):
        super().__init__(Clock())
        self.rng = random.Random(seed)
        self.timeout, self.lease = self.rng.choice(TIMINGS)
        self.network = Network(self.clock, self.rng, self.timeout)
        self.counts = Counter()
        self.engines = {}  # Every prefiller that was ever started, by its id.
        self._open_requests = {}  # The decoder of each, by request id.
        self._old_tickets = []
        self._last_unique = 0
        addresses = [self.unique().decode() for _ in range(self.rng.randint(1, 3))]
        self._prefillers = [Prefiller(self, address, MODEL) for address in addresses]
        self.decoders = [Decoder(self, MODEL) for _ in range(self.rng.randint(1, 3))]

    def run(self):
        """Raise BrokenPromise, or return counts of what happened under the faults."""
        for _ in range(CALLS):
            self.after(self.rng.random() * FAULT_SECONDS, self._call)
        for _ in range(CALLS_AT_ONCE):
            self.after(self.rng.random() * FAULT_SECONDS, self._call_at_once)
        for _ in range(self.rng.randint(0, MAX_FAULTS)):
            self.after(self.rng.random() * FAULT_SECONDS, self._fault)
        self.clock.run(FAULT_SECONDS + self.timeout)
        self.network.faulty = False
        self._come_to_rest()

        counts = self.counts
        self.counts = Counter()
        self._recover()
        self._recover_at_once()
        counts["loaded after the faults"] = self.counts["loaded"]
        counts["events"] = self.clock.events
        return counts

    def unique(self):
        """Return 16 bytes that no other call returns."""
        self._last_unique += 1
        return b"%016d" % self._last_unique

    def choose_host(self):
        return "rare host" if self.rng.random() < 0.25 else "usual host"

    def copy_seconds(self, prefiller):
        """Return how long part of a copy takes.

        Faults at random times seldom meet a copy, so a few copies lose a rank or outlast a lease.
        """
        longest = 0.04
        if self.network.faulty:
            chance = self.rng.random()
            if chance < 0.005:
                self._lose_rank(prefiller)
            elif chance < 0.05:
                longest = 2 * self.lease
        return self.rng.random() * longest

    def ended(self, request_id, outcome):
        decoder = self._open_requests.pop(request_id, None)
        promise(decoder, "a request ended twice")
        self.counts[outcome] += 1

    # Calls under faults.

    def _call(self):
        """Send a prefiller one prompt, several prompts, or several samples of one."""
        rng = self.rng
        count = rng.choice([1, 1, 1, 2, 3])
        if rng.random() < 0.6:
            prompts = rng.choices(PROMPTS, k=count)
        else:
            prompts = [rng.choice(PROMPTS)] * count
        family = b""
        if count > 1 or rng.random() < 0.5:
            family = b"an id that clients reuse" if rng.random() < 0.2 else self.unique()
        prefiller = rng.choice(self._prefillers)
        prefiller.after(0, self._prefill, prefiller, prompts, family, [])

    def _prefill(self, prefiller, prompts, family, tickets):
        """Offer the call's next prompt, and route the call after its last."""
        rng = self.rng
        (writing_seconds,) = rng.choices([0, rng.random() / 2, math.inf], weights=[80, 19, 1])
        prompt = prompts[len(tickets)]
        tickets.append(prefiller.offer(prompt, family, writing_seconds))
        if len(tickets) < len(prompts):
            prefiller.after(rng.random() / 10, self._prefill, prefiller, prompts, family, tickets)
            return
        ticket = rng.choice(tickets)  # A reply has room for only one.
        if ticket:
            self._route(ticket, prompts)

    def _route(self, ticket, prompts):
        """Abandon the call, pass it on to a decoder, or pass it on twice."""
        rng = self.rng
        self._old_tickets.append(ticket)
        (tries,) = rng.choices([0, 1, 2], weights=[5, 80, 15])
        for _ in range(tries):
            late = rng.random() < 0.1
            longest = 1.2 * self.lease if late else 0.05
            self.after(rng.random() * longest, self._decode, ticket, prompts)

    def _decode(self, ticket, prompts):
        rng = self.rng
        decoder = rng.choice(self.decoders)
        chance = rng.random()
        if chance < 0.05:
            decoder.after(0, decoder.reject, ticket)
            return
        if chance < 0.12:
            ticket = rng.choice(self._old_tickets)
        for prompt in prompts:
            backlog_seconds = 0
            if rng.random() < 0.1:
                backlog_seconds = rng.random() * 1.5 * self.lease
            request_id = self._request(decoder, ticket, prompt, backlog_seconds)
            if rng.random() < 0.06:
                decoder.after(rng.random() ** 3 / 2, decoder.abort, request_id)

    def _call_at_once(self):
        """Send both legs of a call, either of which may be late, lost, refused or aborted."""
        rng = self.rng
        prompts = rng.choices(PROMPTS, k=rng.choice([1, 1, 1, 2, 3]))
        call = self.unique().decode()
        prefiller = rng.choice(self._prefillers)
        known = prefiller
        if rng.random() < 0.05:  # The router has the address of another engine, or of an old one.
            known = rng.choice(list(self.engines.values()))
        abort_after = rng.random() / 3 if rng.random() < 0.1 else math.inf
        if rng.random() < 0.95:
            delay = self._leg_seconds()
            for prompt in prompts:
                queue_seconds = rng.random() * (2 * self.lease if rng.random() < 0.1 else 0.05)
                prefiller.after(delay, prefiller.announce, prompt, call, queue_seconds, abort_after)
        if rng.random() < 0.95:
            self.after(self._leg_seconds(), self._decode_at_once, known, call, prompts)

    def _leg_seconds(self):
        return self.rng.random() * (2 * self.timeout if self.rng.random() < 0.1 else 0.02)

    def _decode_at_once(self, prefiller, call, prompts):
        rng = self.rng
        decoder = rng.choice(self.decoders)
        if rng.random() < 0.05:
            decoder.after(0, decoder.reject, _early_ticket(prefiller, call, prompts[0]))
            return
        for prompt in prompts:
            if rng.random() < 0.05:  # The decoder has tokenized it differently.
                prompt = rng.choice(PROMPTS)
            request_id = self._request(decoder, _early_ticket(prefiller, call, prompt), prompt)
            if rng.random() < 0.06:
                decoder.after(rng.random() / 3, decoder.abort, request_id)

    def _request(self, decoder, ticket, prompt, backlog_seconds=0):
        request_id = self.unique().decode()
        self._open_requests[request_id] = decoder
        self.counts["requests"] += 1
        ticket = self.network.carry_ticket(ticket)
        decoder.after(0, decoder.arrive, request_id, ticket, prompt, backlog_seconds)
        return request_id

    # Faults.

    def _fault(self):
        rng = self.rng
        engines = rng.choice([self._prefillers, self.decoders])
        engine = rng.choice(engines)
        processes = [engine, *engine.ranks]
        chance = rng.random()
        seconds = rng.random() ** 2 * 2 * self.lease
        if chance < 0.3:
            rng.choice(processes).pause(seconds)
        elif chance < 0.45:
            for process in processes:
                process.pause(seconds)
        elif chance < 0.6:
            address = rng.choice(self._prefillers).address
            self.network.cut_off.add(address)
            self.after(seconds, self.network.cut_off.discard, address)
        elif chance < 0.8 and engines is self._prefillers:
            self._lose_rank(engine)
        else:
            self._restart(engines, engine)

    def _lose_rank(self, prefiller):
        """Kill one rank. Its scheduler goes on answering for a while, and then restarts."""
        self.rng.choice(prefiller.ranks).kill()
        self.after(self.rng.random() / 2, self._restart, self._prefillers, prefiller)

    def _restart(self, engines, old):
        if not old.alive:
            return
        rng = self.rng
        if not old.paused and rng.random() < 0.3:
            old.close()
        else:
            old.kill()
        if engines is self.decoders:
            new = Decoder(self, MODEL)
        else:
            address = old.address if rng.random() < 0.7 else self.unique().decode()
            model = OTHER_MODEL if rng.random() < 0.2 else MODEL
            new = Prefiller(self, address, model)
        engines[engines.index(old)] = new

    # After the faults.

    def _come_to_rest(self):
        at_rest = self.clock.run(self.clock.now + REST_SECONDS)
        promise(at_rest, "it never came to rest")
        for engine in self._prefillers + self.decoders:
            engine.check_empty()
        for request_id, decoder in list(self._open_requests.items()):
            promise(not decoder.alive, "a request never ended")
            self.ended(request_id, "lost with a decoder")

    def _recover(self):
        """Send a call through every engine, and then one that its decoder drops."""
        for index, old in enumerate(self._prefillers):
            if old.model != MODEL:
                old.close()
                self._prefillers[index] = Prefiller(self, old.address, MODEL)
        for index in range(max(len(self._prefillers), len(self.decoders))):
            prefiller = self._prefillers[index % len(self._prefillers)]
            decoder = self.decoders[index % len(self.decoders)]
            outlasts_lease = index == 0 and self.rng.random() < 0.25
            backlog_seconds = self.lease + 0.3 if outlasts_lease else 0
            prompts = self.rng.choices(PROMPTS[:2], k=self.rng.choice([1, 1, 2]))
            ticket = self._offer_all(prefiller, prompts)
            for prompt in prompts:
                self._request(decoder, ticket, prompt, backlog_seconds)
        must_load = self.counts["requests"]
        self._drop_call(prefiller, decoder)
        self._expect_loads(must_load)

    def _recover_at_once(self):
        """Send both legs of a call at once through every engine, and then one that is refused."""
        rng = self.rng
        self.counts["first tokens"] = 0
        loaded_before = self.counts["loaded"]
        must_load = 0
        for index in range(max(len(self._prefillers), len(self.decoders))):
            prefiller = self._prefillers[index % len(self._prefillers)]
            decoder = self.decoders[index % len(self.decoders)]
            call = self.unique().decode()
            outlasts_lease = index == 0 and rng.random() < 0.25
            queue_seconds = self.lease + self.timeout if outlasts_lease else 0
            delay = rng.choice([0, 0.01])
            for prompt in rng.choices(PROMPTS[:2], k=rng.choice([1, 1, 2])):
                prefiller.after(delay, prefiller.announce, prompt, call, queue_seconds)
                self._request(decoder, _early_ticket(prefiller, call, prompt), prompt)
                must_load += 1
        prefiller.after(delay, prefiller.announce, PROMPTS[0], "refused", 0)
        decoder.reject(_early_ticket(prefiller, "refused", PROMPTS[1]))
        self._expect_loads(loaded_before + must_load)
        promise(self.counts["first tokens"] == must_load, "a first token was lost with no fault")
        promise(not self.counts["second tries"], "a stream failed with no fault")

    def _expect_loads(self, must_load):
        self._come_to_rest()
        promise(self.counts["loaded"] == must_load, "a load failed with no fault")
        promise(not self.counts["leases expired"], "a lease expired with no fault")

    def _drop_call(self, prefiller, decoder):
        """Have a decoder reject or abort a call, which must free its blocks at once."""
        prompts = PROMPTS[:2]
        ticket = self._offer_all(prefiller, prompts)
        if self.rng.random() < 0.5:
            decoder.reject(ticket)
            return
        for prompt in prompts:
            request_id = self._request(decoder, ticket, prompt)
            decoder.after(0, decoder.abort, request_id)

    def _offer_all(self, prefiller, prompts):
        """Offer the prompts of one call, and return the ticket that its reply would carry."""
        family = self.unique()
        tickets = [prefiller.offer(prompt, family, writing_seconds=0) for prompt in prompts]
        return self.rng.choice(tickets)


def _early_ticket(prefiller, call, prompt):
    """Return what a decoder makes of a prefiller's lasting address, for one prompt of a call."""
    ticket = prefiller.lasting_address.unfinished_ticket(call, tokens=(), context=b"")
    return ticket._replace(tokens=prompt.tokens, prompt=prompt.digest)
