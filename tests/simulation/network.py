"""A network that delivers lease messages late, twice, out of order or not at all."""

from kvconn.handoff.protocol.tickets import Ticket
from kvconn.net import wire
from tests.simulation.clock import Process

SECRET = b"s" * 16
LATENCY = 0.001
FAULT_RATES = [0, 0.03, 0.2]


class Network(Process):
    """The prefiller at each address, and this seed's rate of each fault."""

    def __init__(self, clock, rng, timeout):
        super().__init__(clock)
        self._rng = rng
        self._timeout = timeout
        self._uses_wire_format = rng.random() < 1 / 8  # That doubles the cost of a seed.
        self._loss_rate = rng.choice(FAULT_RATES)
        self._duplicate_rate = rng.choice(FAULT_RATES)
        self._late_rate = rng.choice(FAULT_RATES)
        self.listeners = {}
        self.cut_off = set()  # The addresses that nothing reaches for now.
        self.faulty = True

    def request(self, address, request, sender, receive):
        """Send to whoever has the address when the request arrives. A reply goes to `receive`."""
        for delay in self._delays(address):
            self.after(delay, self._arrive, address, request, sender, receive)

    def carry_ticket(self, ticket):
        if not self._uses_wire_format:
            return ticket
        return wire.read_signed(SECRET, Ticket, wire.write_signed(SECRET, ticket))

    def reply(self, prefiller, reply, receiver):
        """Send a reply to the `receiver` that came with a request."""
        process, receive = receiver
        for delay in self._delays(prefiller.address):
            process.after(delay, receive, self.carry(reply))

    def carry(self, message):
        if not self._uses_wire_format:
            return message
        return wire.unseal(SECRET, type(message), wire.seal(SECRET, message))

    def _arrive(self, address, request, sender, receive):
        prefiller = self.listeners[address]
        prefiller.after(0, prefiller.handle, self.carry(request), (sender, receive))

    def _delays(self, address):
        """Return the delay of each copy of a message that arrives."""
        if not self.faulty:
            return [LATENCY]
        if address in self.cut_off or self._rng.random() < self._loss_rate:
            return []
        if self._rng.random() < self._duplicate_rate:
            return [self._delay(), self._delay()]
        return [self._delay()]

    def _delay(self):
        late = self._rng.random() < self._late_rate
        longest = 2 * self._timeout if late else 10 * LATENCY
        return self._rng.random() * longest
