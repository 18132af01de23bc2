"""Starting the fleet, watching it, and ending it."""

import contextlib
import json
import signal
import sys
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

from kvconn.cli.serve import logs, traces
from kvconn.cli.serve.plan import Program
from kvconn.cli.serve.process import Process
from kvconn.net.registration import DECODE

POLL_SECONDS = 0.25
QUIET_SECONDS = 60
STOP_SECONDS = 10
PROFILE_SECONDS = 1800
SIGNALS = signal.SIGINT, signal.SIGTERM, signal.SIGHUP


def run_fleet(engines: Sequence[Program], proxy: Program, folder: Path, traced: Path | None) -> int:
    fleet, profiling = Fleet(folder), False
    for number in SIGNALS:
        if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # as by nohup
            signal.signal(number, fleet.signalled)
    _say(f"The logs are in {folder}")
    try:
        with contextlib.suppress(KeyboardInterrupt):
            fleet.start(engines, proxy)
            if traced:
                fleet.start_profile()
                profiling = True
                _say("Profiling until Ctrl-C. A trace grows fast, so keep it to a few requests.")
            _say("Ready. Ctrl-C stops it all.")
            print(f"{proxy.url}/v1", flush=True)
            fleet.watch()
    finally:
        try:
            if profiling:
                _say("Writing the profiles. Ctrl-C again gives them up.")
                fleet.stop_profile()
        finally:
            fleet.stop()
        if traced and profiling:
            try:
                _say(f"Open {traces.merge(traced)} at https://ui.perfetto.dev")
            except (OSError, ValueError) as error:  # which must not hide why the fleet ended
                _say(f"There is no merged trace: {error}")
    return 0


class Fleet:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._running: list[Process] = []
        self._signalled, self._may_interrupt = False, True

    def signalled(self, *_: object) -> None:
        self._signalled = True
        if self._may_interrupt:
            raise KeyboardInterrupt

    def start(self, engines: Sequence[Program], proxy: Program) -> None:
        """The proxy goes first, so that a port in use is known at once."""
        self._launch(proxy)
        waiting, said = list(engines), time.monotonic()
        while waiting or not self._all_ready(len(engines)):
            ready = {process.program.name for process in self._running if process.ready}
            for program in [p for p in waiting if ready.issuperset(p.after)]:
                waiting.remove(program)
                process = self._launch(program)
                where = f"GPU {','.join(program.gpus)}" if program.gpus else "the CPU"
                _say(f"{program.name}: starting on {where}, at {program.url}, pid {process.pid}")
            self._nap()
            for process in self._running:
                if process.ended():
                    raise ValueError(process.failure())
            starting = [process for process in self._running[1:] if not process.ready]
            overdue = time.monotonic() - said > QUIET_SECONDS
            if any([_advance(process, overdue) for process in starting]):
                said = time.monotonic()

    def watch(self) -> None:
        """The proxy passes over a dead engine, so only the last decoder's end is the end."""
        while True:
            self._nap()
            for process in [process for process in self._running if process.ended()]:
                failure = process.failure()
                self._running.remove(process)
                if not {"proxy", DECODE} <= {other.program.role for other in self._running}:
                    raise ValueError(failure)
                _say(f"{failure}\n  The others go on.")

    def start_profile(self) -> None:
        status, answer = self._running[0].call("/start_profile", True, PROFILE_SECONDS)
        if status != 200:
            raise ValueError(f"the profilers did not start: {answer[:2000]!r}")

    def stop_profile(self) -> None:
        """The proxy reaches all at once. Without it, each engine is asked in turn."""
        for process in self._running:
            process.call("/stop_profile", True, PROFILE_SECONDS)
            if process.program.role == "proxy":
                return

    def stop(self) -> None:
        """Another signal cuts the waiting short, but never the killing."""
        try:
            with contextlib.suppress(KeyboardInterrupt):
                _say("Stopping.")
                for processes in self._running[:1], self._running[1:]:  # the proxy drains first
                    deadline = time.monotonic() + STOP_SECONDS
                    for process in processes:
                        process.ask_to_stop()
                    while time.monotonic() < deadline and not all(p.ended() for p in processes):
                        time.sleep(0.05)
        finally:
            with self._undisturbed():
                for process in self._running:
                    process.kill()

    def _launch(self, program: Program) -> Process:
        with self._undisturbed():  # a fork's hooks would swallow the interrupt
            self._running.append(Process(program, self._folder))
        return self._running[-1]

    @contextlib.contextmanager
    def _undisturbed(self) -> Iterator[None]:
        self._may_interrupt = False
        try:
            yield
        finally:
            self._may_interrupt = True

    def _nap(self) -> None:
        if self._signalled:
            raise KeyboardInterrupt
        time.sleep(POLL_SECONDS)

    def _all_ready(self, count: int) -> bool:
        if not all(process.ready for process in self._running[1:]):
            return False
        with contextlib.suppress(LookupError, TypeError, ValueError):
            health = json.loads(self._running[0].call("/health")[1])
            return bool(health["prefillers"]["healthy"] + health["decoders"]["healthy"] >= count)
        return False


def _advance(process: Process, anyway: bool) -> bool:
    """Whether it had anything to say."""
    process.check_ready()
    stage = "ready" if process.ready else logs.stage(process.log) or ""
    if stage == process.stage and not anyway:
        return False
    process.stage, seconds = stage, time.monotonic() - process.began
    _say(f"{process.program.name}: {stage or 'starting'} ({seconds:.0f} s)")
    return True


def _say(text: str) -> None:
    with contextlib.suppress(OSError):  # the terminal may be gone
        print(text, file=sys.stderr, flush=True)
