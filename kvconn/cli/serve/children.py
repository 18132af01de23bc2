"""One program of `kvconn serve`, through all of its starts.

    State      Ends when                                               Next state
    waiting    its back-off is over, and no neighbour holds it up      starting
               no process can be made, and a restart is planned        waiting
               no process can be made, and no restart is planned       gone
    starting   it answers /health                                      ready
               its process ends, or a restart takes too long           clearing
    ready      its process ends                                        clearing
    clearing   its workers have ended too, and a restart is planned    waiting
               they have ended, and no restart is planned              gone

An engine's workers may outlive it, and would keep its GPU memory and its ports from the next
process. Its neighbours are the engines that share a GPU with it, if vLLM measures memory at start.
"""

import contextlib
import enum
import os
import signal
import ssl
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from pathlib import Path

from kvconn.cli.serve import logs
from kvconn.cli.serve.plan import PROXY, Program
from kvconn.cli.vllm_process import START_SECONDS, ServerProcess, launch

HEALTH_SECONDS = 2
PROGRESS_SECONDS = 60  # During a start, the user hears something at least this often.

# The back-off doubles with each failure, and begins anew once a child has stayed ready for a while.
FIRST_BACK_OFF_SECONDS = 1.0
MAX_BACK_OFF_SECONDS = 60.0
STABLE_SECONDS = 300
MAX_FAILED_STARTS = 5  # A child is given up after this many restarts in a row that never got ready.
# A restart fails once it has taken START_SECONDS, and this many times as long as the last start.
SLOW_START_FACTOR = 3

# Workers get SIGTERM first. Python's resource tracker then outlives them, and removes their files
# from /dev/shm, which would otherwise fill up over many restarts.
WORKER_EXIT_SECONDS = 5
# A worker that is stuck in a driver may survive SIGKILL, so the wait for it has an end.
CLEARING_SECONDS = 60


class State(enum.Enum):
    WAITING = enum.auto()
    STARTING = enum.auto()
    READY = enum.auto()
    CLEARING = enum.auto()
    GONE = enum.auto()


class Child:
    """A Program, its latest process, and its record of failures. The main thread owns it."""

    def __init__(self, program: Program, log_folder: Path) -> None:
        self.program = program
        self.state = State.WAITING
        self.process: ChildProcess | None = None
        self.failed_starts = 0
        self._log = log_folder / f"{program.name}.log"
        self._state_began = time.monotonic()
        self._next_start: float | None = self._state_began
        self._back_off = FIRST_BACK_OFF_SECONDS
        self._start_limit = float("inf")  # A first start may have a model to download.
        self._reported_stage: str | None = None
        self._reported_at = self._state_began

    @property
    def is_gone(self) -> bool:
        """Whether it has ended, and will not start again."""
        return self.state in (State.CLEARING, State.GONE) and self._next_start is None

    def is_due(self) -> bool:
        if self.state is not State.WAITING or self._next_start is None:
            return False
        return time.monotonic() >= self._next_start

    def holds_up(self, other: "Child") -> bool:
        """Return whether `other` must wait, because this child is taking or freeing its GPU."""
        is_neighbour = (
            self.program.name in other.program.after or other.program.name in self.program.after
        )
        return is_neighbour and self.state in (State.STARTING, State.CLEARING)

    def start(self) -> str | None:
        """Start a process. If none can be made, as when memory is short, return why."""
        is_restart = self.process is not None
        self._next_start = None
        try:
            self._log.parent.mkdir(parents=True, exist_ok=True)  # /tmp may have been cleaned.
            self.process = ChildProcess(self.program, self._log, is_restart)
        except OSError as error:
            self.failed_starts += 1
            self._enter(State.GONE)
            return f"{self.program.name} could not start: {error}"
        self._enter(State.STARTING)
        self._reported_stage = None
        self._reported_at = time.monotonic()
        where = f"at {self.program.url}, pid {self.process.process.pid}"
        if self.program.role != PROXY:
            device = f"GPU {','.join(self.program.gpus)}" if self.program.gpus else "the CPU"
            where = f"on {device}, {where}"
        say(f"{self.program.name}: starting {where}")
        return None

    def poll(self) -> str | None:
        """Move on to the next state if it is time. If the child has just failed, return why."""
        process = self.process
        if process is None or self.state in (State.WAITING, State.GONE):
            return None
        if self.state is State.CLEARING:
            self._clear(process)
        elif process.has_ended():
            return self._fail(process, process.explain_exit())
        elif self.state is State.STARTING:
            if self._seconds_in_state() > self._start_limit:
                return self._fail(process, f"it was not ready after {self._start_limit:.0f} s")
            self._follow_start(process)
        return None

    def plan_restart(self) -> float | None:
        """Return the seconds until a child that has failed starts again, or None to give it up."""
        if self.failed_starts >= MAX_FAILED_STARTS:
            return None
        delay = self._back_off
        self._back_off = min(delay * 2, MAX_BACK_OFF_SECONDS)
        self._next_start = time.monotonic() + delay
        if self.state is State.GONE:
            self._enter(State.WAITING)
        return delay

    def _follow_start(self, process: "ChildProcess") -> None:
        seconds = self._seconds_in_state()
        if process.check_ready():
            self.failed_starts = 0
            self._start_limit = max(START_SECONDS, SLOW_START_FACTOR * seconds)
            self._enter(State.READY)
            stage: str | None = "ready"
        else:
            stage = process.startup_stage()
        if stage != self._reported_stage or time.monotonic() - self._reported_at > PROGRESS_SECONDS:
            self._reported_stage = stage
            self._reported_at = time.monotonic()
            say(f"{self.program.name}: {stage or 'starting'} ({seconds:.0f} s)")

    def _fail(self, process: "ChildProcess", reason: str) -> str:
        if self.state is State.STARTING:
            self.failed_starts += 1
        elif self._seconds_in_state() >= STABLE_SECONDS:
            self._back_off = FIRST_BACK_OFF_SECONDS
        process.signal_group(signal.SIGTERM)
        self._enter(State.CLEARING)
        return f"{self.program.name} has stopped: {reason}\n  Its log is {self._log}"

    def _clear(self, process: "ChildProcess") -> None:
        if process.reap_group() or self._seconds_in_state() > CLEARING_SECONDS:
            self._enter(State.GONE if self._next_start is None else State.WAITING)
        elif self._seconds_in_state() > WORKER_EXIT_SECONDS:
            process.signal_group(signal.SIGKILL)

    def _enter(self, state: State) -> None:
        self.state = state
        self._state_began = time.monotonic()

    def _seconds_in_state(self) -> float:
        return time.monotonic() - self._state_began


class ChildProcess(ServerProcess):
    """One run of a Program, with the workers in its process group. The main thread owns it.

    A restart writes on at the end of the log, which so keeps the crash before it.
    """

    def __init__(self, program: Program, log: Path, is_restart: bool) -> None:
        self._is_proxy = program.role == PROXY
        self._is_restart = is_restart
        if is_restart:
            with contextlib.suppress(OSError), log.open("a") as output:
                print(f"\n--- {time.strftime('%F %T')}: {program.name} starts again", file=output)
        self._log_start = logs.size(log) if is_restart else 0  # Earlier lines explain nothing.
        super().__init__(
            url=program.url,
            log=log,
            arguments=program.command,
            env={**program.env, "PYTHONUNBUFFERED": "1"},
            tls=_trust_any_certificate(),
        )

    def _launch(self, arguments: Sequence[str], env: Mapping[str, str]) -> subprocess.Popen[bytes]:
        return launch(arguments, self.log, env, ends_with_caller=True, append=self._is_restart)

    def check_ready(self) -> bool:
        """Return whether it serves. The proxy does even while it has no healthy engine."""
        status = self.try_call("/health", HEALTH_SECONDS).status
        ready = status is not None if self._is_proxy else status == 200
        if ready:
            self._log_start = logs.size(self.log)
        return ready

    def startup_stage(self) -> str | None:
        return logs.startup_stage(self.log, self._log_start)

    def has_ended(self) -> bool:
        return self.process.returncode is not None or self._exit_status() is not None

    def explain_exit(self) -> str:
        """Say why the process has ended. It must not have been reaped yet."""
        status = self._exit_status()
        if status is None or status.si_code == os.CLD_EXITED:
            return logs.last_error(self.log, self._log_start)
        reason = f"it got signal {status.si_status} ({signal.strsignal(status.si_status)})"
        if status.si_status == signal.SIGKILL:
            reason += "; is the host out of memory?"
        return reason

    def ask_to_stop(self) -> None:
        if not self.has_ended():
            os.kill(self.process.pid, signal.SIGTERM)  # Popen.terminate might reap it.

    def signal_group(self, number: int) -> None:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.process.pid, number)

    def reap_group(self) -> bool:
        """Reap the process and its workers as far as they have ended. Return whether all have.

        The supervisor adopts orphans, so it is the parent of the workers that are left.
        """
        if self.process.poll() is None:
            return False
        try:
            while os.waitid(os.P_PGID, self.process.pid, os.WEXITED | os.WNOHANG):
                pass
        except ChildProcessError:
            self._stopped = True  # Another process may now get the group's id.
            return True
        return False

    def _exit_status(self) -> os.waitid_result | None:
        """Return how the process ended, if it has, without reaping it.

        Until it is reaped, no other process can get its id. So its process group, where workers
        may be left, can still be signalled safely.
        """
        return os.waitid(os.P_PID, self.process.pid, os.WEXITED | os.WNOHANG | os.WNOWAIT)


def _trust_any_certificate() -> ssl.SSLContext:
    """The proxy's certificate names its public address, but it is called at one of this host's."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname = False
    context.verify_mode = ssl.CERT_NONE
    return context


def say(text: str) -> None:
    with contextlib.suppress(OSError):  # After SIGHUP, the terminal may be gone.
        print(text, file=sys.stderr, flush=True)
