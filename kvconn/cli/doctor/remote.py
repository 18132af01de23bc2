"""`--listen` and `--peer`: a hand-off between the doctors on two hosts.

The listener is on the prefiller's host. The other doctor checks the path to it one step at a time,
so that each fault gets its own name:

    step                                                        causes of failure
    1. It connects to the listener.                             unreachable, loopback
    2. Each proves that it holds the secret.                    no doctor, secret, encrypt
    3. They exchange versions.                                  version
    4. It dials every address in the listener's PrefillerInfo.  loopback, address, firewall
    5. It sends a TicketRequest for each load, and loads.       those of any hand-off

If the connection is lost after step 2, the cause is "broken".
"""

import os
import re
import shlex
import socket
import threading
from collections.abc import Iterator
from contextlib import ExitStack, closing, suppress
from importlib import metadata
from typing import NamedTuple

from kvconn.cli.child import Child, ChildError
from kvconn.cli.doctor import handoff
from kvconn.cli.doctor.local import host_of, is_loopback
from kvconn.cli.doctor.report import CHECK_SECONDS, FAIL, OK, WARN, Finding, from_error
from kvconn.cli.doctor.settings import Settings
from kvconn.config import secret
from kvconn.config.options import Options
from kvconn.errors import TransferError
from kvconn.executor import Executor
from kvconn.net import sockets, wire
from kvconn.net.authentication import WrongSecret
from kvconn.net.connection import Connection, HungUp
from kvconn.net.listener import Listener

# A listener's address is part of the handshake. An engine's is random, which a user could not
# type, so doctors use this fixed one.
LISTENER_NAME = "kvconn-doctor"
VERSION_BYTES = 64
NEEDED_PORTS = 3  # The prefiller takes two, and the doctors talk on one.
MAX_SPARE_PORTS = 64

LISTEN = "kvconn doctor --listen"
HOST_FIX = f"Give the prefiller, and `{LISTEN}`, an address that this host can reach as host."
VERSION_FIX = "Install the same kvconn on both hosts."

_HOST_NAME = r"[\w-]{1,63}(?:\.[\w-]{1,63})*"
_IPV6_ADDRESS = r"\[[\da-fA-F:.]+\]"


class Versions(NamedTuple):
    wire: int
    package: str


@wire.message("Welcome")
class PrefillerInfo(NamedTuple):
    """The listener's first message."""

    network: str  # The listener's `_network_id`.
    addresses: tuple[str, ...]  # Every `ip:port` that a decoder must be able to reach.
    digest: bytes  # Of the KV that the prefiller offers.


@wire.message("WantTicket")
class TicketRequest(NamedTuple):
    pass


@wire.message("Offer")
class TicketReply(NamedTuple):
    ticket: str


def own_versions() -> Versions:
    try:
        return Versions(wire.VERSION, metadata.version("kvconn"))
    except metadata.PackageNotFoundError:
        return Versions(wire.VERSION, "unknown")


def _exchange_versions(connection: Connection, ours: Versions) -> Versions:
    """Send and receive raw bytes, since a message of another wire version could not be read."""
    sent = bytes([ours.wire]) + ours.package.encode()
    connection.write(sent.ljust(VERSION_BYTES)[:VERSION_BYTES])
    received = bytearray(VERSION_BYTES)
    connection.read_into(received)
    package = received[1:].decode(errors="replace")
    printable = "".join(filter(str.isprintable, package))
    return Versions(received[0], printable.strip())


def _network_id() -> str:
    """Return a name that two processes share only if they have the same loopback interface."""
    namespace = os.stat("/proc/thread-self/ns/net").st_ino
    return f"{sockets.machine_id()} {namespace}"


class DoctorListener:
    """`--listen`: a DoctorPrefiller in a child process, and the port at which doctors call.

    The main thread opens and closes it. Each caller is served on a thread of the Listener, and
    those threads take a lock to use the child.
    """

    def __init__(self, settings: Settings) -> None:
        self._options = settings.options
        self._versions = own_versions()
        self._prefiller_lock = threading.Lock()
        try:
            sockets.check(self._options, NEEDED_PORTS)
        except ValueError as error:
            problem = from_error("listen", error).text  # Its fix is for an engine, not for us.
            raise ValueError(f"{problem}. --listen needs {NEEDED_PORTS} free ports.") from None

        with ExitStack() as stack:
            # The listener starts before the prefiller, so that it gets the first of the ports.
            listener = Listener(self._serve, self._options.secret, self._options, tcp=True)
            stack.callback(listener.close)
            listener.pause()
            self.address = listener.address.partition("@")[2]
            listener.address = LISTENER_NAME

            self._prefiller = stack.enter_context(Child(handoff.DoctorPrefiller, settings, {}))
            self._info = PrefillerInfo(
                network=_network_id(),
                addresses=tuple(self._prefiller.call("addresses", timeout=CHECK_SECONDS)),
                digest=self._prefiller.call("digest", timeout=CHECK_SECONDS),
            )
            stack.callback(self._prefiller.begin, "close")
            stack.callback(listener.pause)  # No caller may still be using the child when it closes.
            listener.resume()
            self._stack = stack.pop_all()

    def invitation(self) -> Finding:
        """Return the finding that tells the user what to run on the other host."""
        command = shlex.join(["kvconn", "doctor", "--peer", self.address])
        text = f"until Ctrl-C. On the decoder's host, run: {command}"
        facts = {"peer": self.address}
        if is_loopback(host_of(self.address)):
            fix = "No other host can reach this address; add --host with one that they can."
            return Finding("listen", WARN, text, fix, facts)
        return Finding("listen", OK, text, facts=facts)

    def wait_for_prefiller_exit(self) -> None:
        self._prefiller.process.join()

    def close(self) -> None:
        self._stack.close()

    def _serve(self, connection: Connection) -> None:
        theirs = _exchange_versions(connection, self._versions)
        if theirs.wire != self._versions.wire:
            return
        with ExitStack() as stack:
            addresses = (*self._info.addresses, *self._open_spare_ports(stack))
            connection.send(self._info._replace(addresses=addresses))
            connection.wait()  # The caller sends nothing until it has tried them all.
        while connection.wait():
            connection.receive(TicketRequest)
            with self._prefiller_lock:
                ticket = self._prefiller.call("offer", timeout=CHECK_SECONDS)
                connection.send(TicketReply(ticket))

    def _open_spare_ports(self, stack: ExitStack) -> list[str]:
        """Listen on the rest of the option `ports`, which a prefiller with more ranks would use."""
        addresses: list[str] = []
        with suppress(ValueError):  # No port is left.
            while self._options.ports and len(addresses) < MAX_SPARE_PORTS:
                server, address = sockets.listen(self._options)
                stack.enter_context(server)
                addresses.append(address)
        return addresses


def read_address(text: str) -> str:
    """Check the value of --peer."""
    match = re.fullmatch(rf"(?:{_HOST_NAME}|{_IPV6_ADDRESS}):(\d{{1,5}})", text)
    if not (match and 0 < int(match[1]) < 65536):
        raise ValueError(f"--peer takes the ADDRESS:PORT that `{LISTEN}` prints")
    return text


def check_peer(settings: Settings, address: str) -> Iterator[Finding]:
    """`--peer`: check the path to the listener at `address`, and load from it."""
    options = settings.options
    try:
        sock = sockets.dial(address, options.timeout)
    except OSError as error:
        yield _describe_unreachable(address, error)
        return
    with sock:
        try:
            dialled_ip = sock.getpeername()[0]
            connection = _authenticate(sock, options, options.encrypt)
        except (HungUp, OSError, WrongSecret) as error:
            yield _describe_refusal(address, options, error)
            return
        try:
            yield from _check_connected_peer(connection, settings, address, dialled_ip)
        except ChildError as error:
            yield handoff.describe_failure(error)
        except (OSError, TransferError) as error:
            text = f"the connection to {address} broke: {str(error) or 'it fell silent'}"
            yield _failure("broken", text, "See what the listener printed, and try again.")


def _authenticate(sock: socket.socket, options: Options, encrypt: bool) -> Connection:
    return Connection(
        sock, LISTENER_NAME, options.secret, options.timeout, dialled=True, encrypt=encrypt
    )


def _describe_refusal(address: str, options: Options, error: Exception) -> Finding:
    if _differs_in_encryption(address, options):
        which = "this host" if options.encrypt else address
        text = f"the secret is the same, but only {which} has the option encrypt"
        return _failure("encrypt", text, "Give both the same value of encrypt.")
    if isinstance(error, WrongSecret):
        text = f"{address} has another secret, or is not `{LISTEN}`"
        return _failure("secret", text, f"Give both the same {secret.VARIABLE} or secret_file.")
    text = f"{address} takes a connection, but does not answer as `{LISTEN}` does"
    return _failure("no doctor", text, "Give the address that it prints, not an engine's.")


def _differs_in_encryption(address: str, options: Options) -> bool:
    """Try the handshake that the options do not ask for, and send nothing after it."""
    try:
        with sockets.dial(address, options.timeout) as sock:
            _authenticate(sock, options, not options.encrypt)
    except (OSError, TransferError, ValueError):  # A host without OpenSSL raises ValueError.
        return False
    return True


def _check_connected_peer(
    connection: Connection, settings: Settings, address: str, dialled_ip: str
) -> Iterator[Finding]:
    ours = own_versions()
    theirs = _exchange_versions(connection, ours)
    text = f"{address} runs kvconn {theirs.package}, and this host {ours.package}"
    if theirs.wire != ours.wire:
        text += f"; their wire versions, {theirs.wire} and {ours.wire}, do not work together"
        yield _failure("version", text, VERSION_FIX)
        return
    if theirs.package != ours.package:
        yield Finding("peer", WARN, f"{text}; the wire version is the same", VERSION_FIX)

    info = connection.receive(PrefillerInfo)
    failure = _check_addresses(info, dialled_ip, settings.options.timeout)
    if failure:
        yield failure
        return
    text = f"{address} has the same secret, and {len(info.addresses)} more of its ports answer"
    if connection.encrypted:
        text += "; the connection is encrypted with TLS 1.3"
    yield Finding("peer", OK, text)

    def offer() -> str:
        connection.send(TicketRequest())
        return connection.receive(TicketReply).ticket

    with Child(handoff.DoctorDecoder, settings, {}) as decoder:
        yield from handoff.measure(decoder, offer, info.digest, subject="loads from that host")


def _check_addresses(info: PrefillerInfo, dialled_ip: str, timeout: float) -> Finding | None:
    """Return a failure unless this host can reach every address that the prefiller gives out."""
    ip = host_of(info.addresses[0])
    if is_loopback(ip) and info.network != _network_id():
        text = f"the prefiller tells decoders to dial {ip}, which is loopback on another host"
        return _failure("loopback", text, HOST_FIX)

    # All are dialled at once, because a firewall that drops packets costs a timeout for each.
    with closing(Executor("kvconn-doctor", len(info.addresses))) as executor:
        attempts = {each: executor.submit(_answers, each, timeout) for each in info.addresses}
        silent = [address for address, attempt in attempts.items() if not attempt.result()]
    if not silent:
        return None
    if ip != dialled_ip and len(silent) == len(attempts):
        text = f"the prefiller is reached at {dialled_ip}, but tells decoders to dial {ip}"
        return _failure("address", text, f"{HOST_FIX} NAT between the engines does not work.")
    ports = sorted(int(address.rpartition(":")[2]) for address in silent)
    text = f"{ip} answers on the first port, but not on {', '.join(map(str, ports))}"
    fix = 'Give the prefiller a range, such as "ports":"9000-9015", and open all of it for TCP.'
    return _failure("firewall", text, fix)


def _answers(address: str, timeout: float) -> bool:
    try:
        sockets.dial(address, timeout).close()
    except OSError:
        return False
    return True


def _describe_unreachable(address: str, error: OSError) -> Finding:
    host = host_of(address)
    text = f"cannot connect to {address}: {error.strerror or 'no answer'}"
    if is_loopback(host):
        return _failure("loopback", f"{text}; that address is this host's own", HOST_FIX)
    if isinstance(error, ConnectionRefusedError):
        fix = (
            f"Run `{LISTEN} --host {host}` there; without --host it is on loopback. "
            "If it is running, a firewall rejects the port."
        )
    else:
        fix = "Check the address and the route. Behind a firewall, give the listener open --ports."
    return _failure("unreachable", text, fix)


def _failure(cause: str, text: str, fix: str) -> Finding:
    return Finding("peer", FAIL, text, fix, facts={"cause": cause})
