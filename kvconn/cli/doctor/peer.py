"""`--peer`: the path to a listening doctor, a step at a time, so that each fault has its name."""

import re
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from kvconn.cli.child import Child, ChildError
from kvconn.cli.doctor import handoff, meeting
from kvconn.cli.doctor.findings import FAIL, OK, WARN, Finding
from kvconn.cli.doctor.host import ip_of, is_loopback
from kvconn.cli.doctor.settings import Settings
from kvconn.cli.doctor.sides import Decoder
from kvconn.config.secret import VARIABLE, load_secret
from kvconn.errors import TransferError
from kvconn.net import sockets
from kvconn.net.connection import Connection, HungUp

LISTEN = "kvconn doctor --listen"
HOST_FIX = f"Give the prefiller, and `{LISTEN}`, an address that this host can reach as host."
VERSION_FIX = "Install the same kvconn on both hosts."


def read_place(text: str) -> str:
    match = re.fullmatch(r"(?:[\w-]{1,63}(?:\.[\w-]{1,63})*|\[[\da-fA-F:.]+\]):(\d{1,5})", text)
    if not (match and 0 < int(match[1]) < 65536):
        raise ValueError(f"--peer takes the ADDRESS:PORT that `{LISTEN}` prints")
    return text


def check_peer(settings: Settings, place: str) -> Iterator[Finding]:
    options = settings.options
    secret = load_secret(options.secret_file)
    try:
        connection = sockets.dial(place, options.timeout)
    except OSError as error:
        yield _unreachable(place, error)
        return
    with connection:
        try:
            dialled = connection.getpeername()[0]
            link = Connection(connection, meeting.NAME, secret, options.timeout, dialled=True)
        except (HungUp, OSError):
            text = f"{place} takes a connection, but does not answer as `{LISTEN}` does"
            yield _failure("no doctor", text, "Give the address that it prints, not an engine's.")
            return
        except TransferError:
            text = f"{place} has another secret, or is not `{LISTEN}`"
            yield _failure("secret", text, f"Give both the same {VARIABLE} or secret_file.")
            return
        try:
            yield from _visit(link, settings, place, dialled)
        except ChildError as error:
            yield handoff.failed(error)
        except (OSError, TransferError) as error:
            text = f"the link to {place} broke: {str(error) or 'it fell silent'}"
            yield _failure("broken", text, "See what the listener printed, and try again.")


def _visit(link: Connection, settings: Settings, place: str, dialled: str) -> Iterator[Finding]:
    ours = meeting.own_versions()
    theirs = meeting.swap_versions(link, ours)
    text = f"{place} runs kvconn {theirs.package}, and this host {ours.package}"
    if theirs.wire != ours.wire:
        text += f"; their wire versions, {theirs.wire} and {ours.wire}, do not work together"
        yield _failure("version", text, VERSION_FIX)
        return
    if theirs != ours:
        yield Finding("peer", WARN, f"{text}; the wire version is the same", VERSION_FIX)
    welcome = link.receive(meeting.Welcome)
    if obstacle := _obstacle(welcome, dialled, settings.options.timeout):
        yield obstacle
        return
    count = len(welcome.places)
    yield Finding("peer", OK, f"{place} has the same secret, and {count} more of its ports answer")

    def offer() -> str:
        link.send(meeting.WantTicket())
        return link.receive(meeting.Offer).ticket

    with Child(Decoder, settings, {}) as decoder:
        yield from handoff.measure(decoder, offer, welcome.digest, "loads from that host")


def _obstacle(welcome: meeting.Welcome, dialled: str, timeout: float) -> Finding | None:
    ip = ip_of(welcome.places[0])
    if is_loopback(ip) and welcome.network != meeting.own_network():
        text = f"the prefiller tells decoders to dial {ip}, which is loopback on another host"
        return _failure("loopback", text, HOST_FIX)
    with ThreadPoolExecutor(len(welcome.places)) as pool:
        answers = list(pool.map(partial(_answers, timeout), welcome.places))
    if all(answers):
        return None
    if ip != dialled and not any(answers):
        text = f"the prefiller is reached at {dialled}, but tells decoders to dial {ip}"
        return _failure("address", text, f"{HOST_FIX} NAT between the engines does not work.")
    shut = [place for place, answer in zip(welcome.places, answers, strict=True) if not answer]
    return _failure(
        *("firewall", f"{ip} answers on the first port, but not on {_ports(shut)}"),
        'Give the prefiller a range, such as "ports":"9000-9015", and open all of it for TCP.',
    )


def _answers(timeout: float, place: str) -> bool:
    try:
        sockets.dial(place, timeout).close()
    except OSError:
        return False
    return True


def _ports(places: Sequence[str]) -> str:
    return ", ".join(map(str, sorted(int(place.rpartition(":")[2]) for place in places)))


def _unreachable(place: str, error: OSError) -> Finding:
    text = f"cannot connect to {place}: {error.strerror or 'no answer'}"
    if is_loopback(ip_of(place)):
        return _failure("loopback", f"{text}; that address is this host's own", HOST_FIX)
    fix = "Check the address and the route. Behind a firewall, give the listener open --ports."
    if isinstance(error, ConnectionRefusedError):
        fix = f"Run `{LISTEN} --host {ip_of(place)}` there; without --host it is on loopback."
        fix += " If it is running, a firewall rejects the port."
    return _failure("unreachable", text, fix)


def _failure(cause: str, text: str, fix: str) -> Finding:
    return Finding("peer", FAIL, text, fix, {"cause": cause})
