"""`--listen`: a prefiller of random bytes, for a doctor on another host."""

import shlex
import threading
from contextlib import ExitStack, closing, suppress

from kvconn.cli.child import Child
from kvconn.cli.doctor import meeting
from kvconn.cli.doctor.findings import OK, WARN, Finding
from kvconn.cli.doctor.host import ip_of, is_loopback
from kvconn.cli.doctor.isolation import SECONDS
from kvconn.cli.doctor.settings import Settings
from kvconn.cli.doctor.sides import Prefiller
from kvconn.config.secret import load_secret
from kvconn.net import sockets
from kvconn.net.connection import Connection
from kvconn.net.listener import Listener

PORTS = 3  # a prefiller's two, and the one at which doctors meet
MAX_SPARE_PORTS = 64


class Listening:
    def __init__(self, settings: Settings) -> None:
        self._options = options = settings.options
        self._versions, self._lock = meeting.own_versions(), threading.Lock()
        try:
            sockets.check(options, PORTS)
        except ValueError as error:
            cause = str(error).partition(". ")[0]
            raise ValueError(f"{cause}. --listen needs {PORTS} free ports.") from None
        with ExitStack() as stack:
            # First, so that it has the first of the ports.
            listener = Listener(self._attend, load_secret(options.secret_file), options, tcp=True)
            stack.enter_context(closing(listener)).pause()
            self.place, listener.address = listener.address.partition("@")[2], meeting.NAME
            self._prefiller = stack.enter_context(Child(Prefiller, settings, {}))
            places = tuple(self._prefiller.call("places", timeout=SECONDS))
            digest = self._prefiller.call("digest", timeout=SECONDS)
            self._welcome = meeting.Welcome(meeting.own_network(), places, digest)
            stack.callback(self._prefiller.begin, "close")
            stack.callback(listener.pause)
            listener.resume()
            self._stack = stack.pop_all()

    def invitation(self) -> Finding:
        command = shlex.join(["kvconn", "doctor", "--peer", self.place])
        text = f"until Ctrl-C. On the decoder's host, run: {command}"
        if not is_loopback(ip_of(self.place)):
            return Finding("listen", OK, text, facts={"peer": self.place})
        fix = "No other host can reach this address; add --host with one that they can."
        return Finding("listen", WARN, text, fix, {"peer": self.place})

    def wait(self) -> None:
        """Until the prefiller dies."""
        self._prefiller.process.join()

    def close(self) -> None:
        self._stack.close()

    def _attend(self, link: Connection) -> None:
        if meeting.swap_versions(link, self._versions).wire != self._versions.wire:
            return
        with ExitStack() as stack:
            places = *self._welcome.places, *self._spare_ports(stack)
            link.send(self._welcome._replace(places=places))
            link.wait()  # until the peer has tried them
        while link.wait():
            link.receive(meeting.WantTicket)
            with self._lock:
                link.send(meeting.Offer(self._prefiller.call("offer", timeout=SECONDS)))

    def _spare_ports(self, stack: ExitStack) -> list[str]:
        """The rest of the range, which a prefiller with more ranks would use."""
        places: list[str] = []
        with suppress(ValueError):  # none is left
            while self._options.ports and len(places) < MAX_SPARE_PORTS:
                server, place = sockets.listen(self._options)
                stack.enter_context(server)
                places.append(place)
        return places
