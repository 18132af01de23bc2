"""Carries control messages late, twice, out of order or not at all."""

from kvconn.handoff.protocol.tickets import Ticket
from kvconn.net import wire
from kvconn.net.wire import read_signed, write_signed
from tests.simulation.clock import Process

SECRET = b"s" * 16
LATENCY = 0.001


class Network(Process):
    def __init__(self, clock, rng, timeout):
        super().__init__(clock)
        self._rng, self._timeout = rng, timeout
        self._signed = rng.random() < 1 / 8  # it doubles the cost of a seed
        self._loss, self._twice, self._late = (rng.choice([0, 0.03, 0.2]) for _ in range(3))
        self.listeners, self.cut, self.calm = {}, set(), False

    def request(self, address, request, process, receive):
        """Whoever has the address when it arrives gets it. A reply goes to `receive`."""
        for delay in self._delays(address):
            self.after(delay, self._arrive, address, request, process, receive)

    def carry_ticket(self, ticket):
        return read_signed(SECRET, Ticket, write_signed(SECRET, ticket)) if self._signed else ticket

    def _arrive(self, address, request, process, receive):
        prefiller = self.listeners[address]
        prefiller.after(0, self._answer, prefiller, self._carry(request), process, receive)

    def _answer(self, prefiller, request, process, receive):
        if reply := prefiller.handle(request):
            for delay in self._delays(prefiller.address):
                process.after(delay, receive, self._carry(reply))

    def _carry(self, message):
        if self._signed:
            return wire.unseal(SECRET, type(message), wire.seal(SECRET, message))
        return message

    def _delays(self, address):
        if self.calm:
            return [LATENCY]
        random = self._rng.random
        if address in self.cut or random() < self._loss:
            return []
        return [
            random() * (2 * self._timeout if random() < self._late else 10 * LATENCY)
            for _ in range(1 + (random() < self._twice))
        ]
