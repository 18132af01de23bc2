"""Starting the programs of `kvconn serve`, watching them, and stopping them.

    Phase      Ends when                                     Next phase
    starting   every engine is ready, and the proxy agrees   serving
               any child ends, which is an error             stopping
    serving    the proxy or the last decoder ends (error)    stopping
    either     a signal arrives                              stopping
    stopping   every child has ended, or has been killed     -

With --profile, the profilers run while it is serving, and their traces are merged at the very end.

All of this runs on the main thread. A signal raises KeyboardInterrupt there, which ends any wait.
"""

import contextlib
import json
import os
import signal
import subprocess
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from kvconn.cli.serve import logs
from kvconn.cli.serve.plan import PROXY, Program
from kvconn.cli.vllm_process import ServerProcess, launch
from kvconn.net.registration import DECODE

POLL_SECONDS = 0.25
HEALTH_SECONDS = 2
PROGRESS_SECONDS = 60  # During a start, the user hears something at least this often.
STOP_SECONDS = 10
PROFILE_SECONDS = 1800


def supervise(
    engines: Sequence[Program], proxy: Program, log_folder: Path, trace_folder: Path | None
) -> None:
    """Run the programs until a signal arrives, or raise ValueError if they cannot go on."""
    supervisor = Supervisor(log_folder)
    supervisor.handle_signals()
    profiling = False
    _say(f"The logs are in {log_folder}")
    try:
        with contextlib.suppress(KeyboardInterrupt):
            supervisor.start(engines, proxy)
            if trace_folder:
                supervisor.start_profile()
                profiling = True
                _say("Profiling until Ctrl-C. A trace grows fast, so keep it to a few requests.")
            _say("Ready. Ctrl-C stops it all.")
            print(f"{proxy.url}/v1", flush=True)
            supervisor.watch()
    finally:
        try:
            if profiling:
                _say("Writing the profiles. Ctrl-C again gives them up.")
                supervisor.stop_profile()
        finally:
            supervisor.stop()
        if trace_folder and profiling:
            _merge_traces(trace_folder)


class SupervisedProcess(ServerProcess):
    """A running Program, and how far its start has come. The main thread owns it."""

    def __init__(self, program: Program, log_folder: Path) -> None:
        self.program = program
        self.ready = False
        self._began = time.monotonic()
        self._reported_stage: str | None = None
        self._log_size_when_ready = 0  # What it logged before then cannot explain a later exit.
        super().__init__(
            url=program.url,
            log=log_folder / f"{program.name}.log",
            arguments=program.command,
            env={**program.env, "PYTHONUNBUFFERED": "1"},
        )

    def _launch(self, arguments: Sequence[str], env: Mapping[str, str]) -> subprocess.Popen[bytes]:
        return launch(arguments, self.log, env, ends_with_caller=True)

    def check_ready(self) -> None:
        if self.is_healthy(HEALTH_SECONDS):
            self.ready = True
            with contextlib.suppress(OSError):
                self._log_size_when_ready = self.log.stat().st_size

    def report_progress(self, even_if_unchanged: bool) -> bool:
        """Tell the user which stage the start has reached. Return whether anything was said."""
        stage = "ready" if self.ready else logs.startup_stage(self.log)
        if stage == self._reported_stage and not even_if_unchanged:
            return False
        self._reported_stage = stage
        seconds = time.monotonic() - self._began
        _say(f"{self.program.name}: {stage or 'starting'} ({seconds:.0f} s)")
        return True

    def has_ended(self) -> bool:
        """Return whether the process has ended, without reaping it.

        Until it is reaped, no other process can get its id. So `stop` can still safely kill its
        process group, where workers may be left.
        """
        if self.process.returncode is not None:
            return True
        status = os.waitid(os.P_PID, self.process.pid, os.WEXITED | os.WNOHANG | os.WNOWAIT)
        return status is not None

    def ask_to_stop(self) -> None:
        if not self.has_ended():
            os.kill(self.process.pid, signal.SIGTERM)  # Popen.terminate might reap it.

    def explain_exit(self) -> str:
        """Say why the process ended. Call `stop` first, which collects its exit status."""
        if self.process.returncode < 0:
            number = -self.process.returncode
            reason = f"it got signal {number} ({signal.strsignal(number)})"
            if number == signal.SIGKILL:
                reason += "; is the host out of memory?"
        else:
            reason = logs.last_error(self.log, self._log_size_when_ready)
        return f"{self.program.name} has stopped: {reason}\n  Its log is {self.log}"


class Supervisor:
    """The children that are running, and whether a signal has come. The main thread owns it."""

    def __init__(self, log_folder: Path) -> None:
        self._log_folder = log_folder
        self._children: list[SupervisedProcess] = []  # The proxy comes first.
        self._signalled = False
        self._interruptible = True

    def handle_signals(self) -> None:
        signal.signal(signal.SIGINT, self._on_signal)
        signal.signal(signal.SIGTERM, self._on_signal)
        if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # Under nohup, it stays ignored.
            signal.signal(signal.SIGHUP, self._on_signal)

    def start(self, engines: Sequence[Program], proxy: Program) -> None:
        """Start all programs, and return once the proxy can use every engine."""
        # The proxy goes first, so that a port in use is found before any model is loaded.
        proxy_process = self._start_child(proxy)
        waiting = list(engines)
        last_report = time.monotonic()
        while waiting or not self._all_ready(proxy_process):
            waiting = self._start_unblocked(waiting)
            self._sleep()
            for child in self._children:
                if child.has_ended():
                    child.stop()
                    raise ValueError(child.explain_exit())

            report_is_due = time.monotonic() - last_report > PROGRESS_SECONDS
            for engine in self._engines():
                if not engine.ready:
                    engine.check_ready()
                    if engine.report_progress(even_if_unchanged=report_is_due):
                        last_report = time.monotonic()

    def watch(self) -> None:
        """Report each child that ends, and raise ValueError once no request can be served.

        The proxy passes over a dead engine, and a decoder can work without a prefiller.
        """
        while True:
            self._sleep()
            ended = [child for child in self._children if child.has_ended()]
            for child in ended:
                child.stop()
                self._children.remove(child)
                roles_left = {other.program.role for other in self._children}
                if PROXY not in roles_left or DECODE not in roles_left:
                    raise ValueError(child.explain_exit())
                _say(f"{child.explain_exit()}\n  The others go on.")

    def start_profile(self) -> None:
        (proxy,) = self._proxies()
        reply = proxy.try_call("/start_profile", PROFILE_SECONDS, data=b"")
        if reply.status != 200:
            raise ValueError(f"the profilers did not start: {reply.content[:2000]!r}")

    def stop_profile(self) -> None:
        """Have the proxy stop all profilers at once. If it has ended, ask each engine in turn."""
        for child in self._proxies() or self._engines():
            child.try_call("/stop_profile", PROFILE_SECONDS, data=b"")

    def stop(self) -> None:
        """Ask the children to stop, and kill what is left. A signal cuts only the waiting short."""
        try:
            with contextlib.suppress(KeyboardInterrupt):
                _say("Stopping.")
                # The proxy goes first, because its running requests still need the engines.
                _stop_gracefully(self._proxies())
                _stop_gracefully(self._engines())
        finally:
            with self._uninterrupted():
                for child in self._children:
                    child.stop()

    def _proxies(self) -> list[SupervisedProcess]:
        """Return a list that holds the proxy, unless it has ended."""
        return [child for child in self._children if child.program.role == PROXY]

    def _engines(self) -> list[SupervisedProcess]:
        return [child for child in self._children if child.program.role != PROXY]

    def _start_unblocked(self, waiting: Sequence[Program]) -> list[Program]:
        """Start the engines that wait for no other engine any more, and return the rest."""
        ready = {engine.program.name for engine in self._engines() if engine.ready}
        still_waiting = []
        for program in waiting:
            if not ready.issuperset(program.after):
                still_waiting.append(program)
                continue
            pid = self._start_child(program).process.pid
            device = f"GPU {','.join(program.gpus)}" if program.gpus else "the CPU"
            _say(f"{program.name}: starting on {device}, at {program.url}, pid {pid}")
        return still_waiting

    def _start_child(self, program: Program) -> SupervisedProcess:
        # Python runs hooks around a fork, and would swallow a KeyboardInterrupt raised in one.
        with self._uninterrupted():
            child = SupervisedProcess(program, self._log_folder)
            self._children.append(child)
        return child

    def _all_ready(self, proxy: SupervisedProcess) -> bool:
        """Return whether the engines started so far are ready, and the proxy has seen them so."""
        engines = self._engines()
        if not all(engine.ready for engine in engines):
            return False
        reply = proxy.try_call("/health", HEALTH_SECONDS)
        try:
            health = json.loads(reply.content)
            healthy = health["prefillers"]["healthy"] + health["decoders"]["healthy"]
            return bool(healthy >= len(engines))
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


def _stop_gracefully(children: Sequence[SupervisedProcess]) -> None:
    """Send SIGTERM to the children, and wait up to STOP_SECONDS for them to end."""
    deadline = time.monotonic() + STOP_SECONDS
    for child in children:
        child.ask_to_stop()
    while time.monotonic() < deadline and not all(child.has_ended() for child in children):
        time.sleep(0.05)


def _merge_traces(folder: Path) -> None:
    from kvconn.cli.serve import traces  # It imports torch, by way of kvconn.tracing.

    try:
        merged = traces.merge(folder)
    except (OSError, ValueError) as error:  # Raising would hide the error that ended the run.
        _say(f"There is no merged trace: {error}")
    else:
        _say(f"Open {merged} at https://ui.perfetto.dev")


def _say(text: str) -> None:
    with contextlib.suppress(OSError):  # After SIGHUP, the terminal may be gone.
        print(text, file=sys.stderr, flush=True)
