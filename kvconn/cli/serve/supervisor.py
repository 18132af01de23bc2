"""Starting the programs of `kvconn serve`, watching them, and stopping them.

    Phase      Ends when                                          Next phase
    starting   every engine is ready, and the proxy agrees        serving
               any child ends, which is an error                  stopping
    serving    the proxy or the last decoder is gone (an error)   stopping
    either     a signal arrives                                   stopping
    stopping   every child has ended, or has been killed          -

A child that ends while they are serving is gone, unless --restart starts it again (children.py).
With --profile, the profilers run while it is serving, and their traces are merged at the very end.

All of this runs on the main thread. A signal raises KeyboardInterrupt there, which ends any wait.
"""

import contextlib
import json
import signal
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from kvconn.cli.serve.children import HEALTH_SECONDS, Child, State, say
from kvconn.cli.serve.plan import Program
from kvconn.cli.vllm_process import HttpReply, adopt_orphans
from kvconn.net.registration import DECODE

POLL_SECONDS = 0.25
EXIT_SECONDS = 10  # How long a child may take to exit, beyond the time that it has to drain.
PROFILE_SECONDS = 1800


class Supervision(NamedTuple):
    """How the programs are to be run."""

    log_folder: Path
    trace_folder: Path | None  # Set if the engines are to be profiled.
    restart: bool
    admin_key: bytes | None  # The proxy asks for it before it starts or stops the profilers.


def supervise(engines: Sequence[Program], proxy: Program, supervision: Supervision) -> None:
    """Run the programs until a signal arrives, or raise ValueError if they cannot go on."""
    adopt_orphans()
    supervisor = Supervisor(engines, proxy, supervision)
    supervisor.handle_signals()
    profiling = False
    say(f"The logs are in {supervision.log_folder}")
    try:
        with contextlib.suppress(KeyboardInterrupt):
            supervisor.start()
            if supervision.trace_folder:
                supervisor.start_profile()
                profiling = True
                say("Profiling until Ctrl-C. A trace grows fast, so keep it to a few requests.")
            say("Ready. Ctrl-C stops it all.")
            print(f"{proxy.url}/v1", flush=True)
            supervisor.watch()
    finally:
        try:
            if profiling:
                say("Writing the profiles. Ctrl-C again gives them up.")
                supervisor.stop_profile()
        finally:
            supervisor.stop()
        if supervision.trace_folder and profiling:
            _merge_traces(supervision.trace_folder)


class Supervisor:
    """The children, and whether a signal has come. The main thread owns it."""

    def __init__(
        self, engines: Sequence[Program], proxy: Program, supervision: Supervision
    ) -> None:
        self._supervision = supervision
        self._proxy = Child(proxy, supervision.log_folder)
        self._engines = [Child(engine, supervision.log_folder) for engine in engines]
        # The proxy starts first, so that a port in use is found before any model is loaded.
        self._children = [self._proxy, *self._engines]
        self._signalled = False
        self._interruptible = True

    def handle_signals(self) -> None:
        signal.signal(signal.SIGINT, self._on_signal)
        signal.signal(signal.SIGTERM, self._on_signal)
        if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # Under nohup, it stays ignored.
            signal.signal(signal.SIGHUP, self._on_signal)

    def start(self) -> None:
        """Start all programs, and return once the proxy can use every engine."""
        while not self._all_ready():
            self._sleep()
            for child in self._children:
                if failure := self._advance(child):
                    raise ValueError(failure)

    def watch(self) -> None:
        """Report each child that ends, and raise ValueError once no request can be served.

        The proxy passes over a dead engine, and a decoder can work without a prefiller.
        """
        while True:
            self._sleep()
            for child in self._children:
                if failure := self._advance(child):
                    self._handle_failure(child, failure)

    def start_profile(self) -> None:
        reply = self._call_profiler(self._proxy, "/start_profile")
        if reply.status != 200:
            raise ValueError(f"the profilers did not start: {reply.content[:2000]!r}")

    def stop_profile(self) -> None:
        """Have the proxy stop all profilers at once. If it has ended, ask each engine in turn."""
        for child in [self._proxy] if self._proxy.state is State.READY else self._engines:
            self._call_profiler(child, "/stop_profile")

    def stop(self) -> None:
        """Let the children drain, and kill what is left. A signal cuts only the waiting short."""
        try:
            with contextlib.suppress(KeyboardInterrupt):
                say("Stopping once the running requests have finished. Ctrl-C again stops at once.")
                # The proxy goes first, because its running requests still need the engines.
                _drain([self._proxy])
                _drain(self._engines)
        finally:
            with self._uninterrupted():
                for child in self._children:
                    if child.process:
                        child.process.stop()

    def _handle_failure(self, child: Child, failure: str) -> None:
        if self._supervision.restart:
            delay = child.plan_restart()
            if delay is not None:
                say(f"{failure}\n  It starts again in {delay:g} s.")
                return
            failure += f"\n  It has failed to start {child.failed_starts} times, and is given up."
        decoders = [engine for engine in self._engines if engine.program.role == DECODE]
        if self._proxy.is_gone or all(decoder.is_gone for decoder in decoders):
            raise ValueError(failure)
        say(f"{failure}\n  The others go on.")

    def _advance(self, child: Child) -> str | None:
        """Start the child if it is due, or else poll it. If it has just failed, return why."""
        if child.is_due() and not any(other.holds_up(child) for other in self._engines):
            # Python runs hooks around a fork, and would swallow a KeyboardInterrupt in one.
            with self._uninterrupted():
                return child.start()
        return child.poll()

    def _call_profiler(self, child: Child, path: str) -> HttpReply:
        from kvconn.proxy.control import KEY_HEADER  # It needs the extra [proxy].

        if child.process is None or child.state is not State.READY:
            return HttpReply(None, b"")
        if child is self._proxy and self._supervision.admin_key:
            child.process.headers[KEY_HEADER] = self._supervision.admin_key.decode()
        return child.process.try_call(path, PROFILE_SECONDS, data=b"")

    def _all_ready(self) -> bool:
        """Return whether all children are ready, and the proxy has seen the engines so."""
        proxy = self._proxy.process
        if proxy is None or any(child.state is not State.READY for child in self._children):
            return False
        reply = proxy.try_call("/health", HEALTH_SECONDS)
        try:
            health = json.loads(reply.content)
            healthy = health["prefillers"]["healthy"] + health["decoders"]["healthy"]
            return bool(healthy >= len(self._engines))
        except (LookupError, TypeError, ValueError):
            return False

    def _on_signal(self, number: int, frame: object) -> None:
        self._signalled = True
        if self._interruptible:
            raise KeyboardInterrupt

    @contextlib.contextmanager
    def _uninterrupted(self) -> Iterator[None]:
        """Hold back signals in the body of the `with`. The next `_sleep` acts on them."""
        self._interruptible = False
        try:
            yield
        finally:
            self._interruptible = True

    def _sleep(self) -> None:
        if self._signalled:
            raise KeyboardInterrupt
        time.sleep(POLL_SECONDS)


def _drain(children: Sequence[Child]) -> None:
    """Send SIGTERM to the children, and wait until each has ended or has had its time."""
    began = time.monotonic()
    deadlines = {}
    for child in children:
        if child.process:
            child.process.ask_to_stop()
            # One that is still starting has no requests to finish.
            drain_seconds = child.program.drain_seconds if child.state is State.READY else 0
            deadlines[child.process] = began + drain_seconds + EXIT_SECONDS
    for process, deadline in deadlines.items():
        while time.monotonic() < deadline and not process.has_ended():
            time.sleep(0.05)


def _merge_traces(folder: Path) -> None:
    from kvconn.cli.serve import traces  # It imports torch, by way of kvconn.tracing.

    try:
        merged = traces.merge(folder)
    except (OSError, ValueError) as error:  # Raising would hide the error that ended the run.
        say(f"There is no merged trace: {error}")
    else:
        say(f"Open {merged} at https://ui.perfetto.dev")
