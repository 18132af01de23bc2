"""A child and all that it starts, which end with the launcher."""

import contextlib
import ctypes
import http.client
import os
import signal
import subprocess
import time
import urllib.error
import urllib.request
from pathlib import Path

from kvconn.cli.serve import logs
from kvconn.cli.serve.plan import Program

_PR_SET_PDEATHSIG = 1


class Process:
    def __init__(self, program: Program, folder: Path) -> None:
        self.program, self.log = program, folder / f"{program.name}.log"
        self.began, self.ready, self.stage = time.monotonic(), False, ""
        self._logged = 0  # by the time it was ready, so of no bearing on a later end
        prctl = ctypes.CDLL(None).prctl
        with self.log.open("w") as output:
            self._child = subprocess.Popen(
                program.command,
                env={**os.environ, **program.env, "PYTHONUNBUFFERED": "1"},
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,  # so that Ctrl-C is ours, and one signal reaches all of it
                preexec_fn=lambda: prctl(_PR_SET_PDEATHSIG, signal.SIGTERM),
            )
        self.pid = self._child.pid

    def check_ready(self) -> None:
        if self.call("/health")[0] == 200:
            self.ready = True
            with contextlib.suppress(OSError):
                self._logged = self.log.stat().st_size

    def ended(self) -> bool:
        """Not reaped, so its id stays its own until `kill`."""
        if self._child.returncode is not None:
            return True
        return bool(os.waitid(os.P_PID, self.pid, os.WEXITED | os.WNOHANG | os.WNOWAIT))

    def ask_to_stop(self) -> None:
        if not self.ended():
            os.kill(self.pid, signal.SIGTERM)

    def kill(self) -> None:
        if self._child.returncode is None:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self.pid, signal.SIGKILL)
            self._child.wait()

    def failure(self) -> str:
        """Of one that has ended."""
        self.kill()
        why = logs.cause(self.log, self._logged)
        if (status := self._child.returncode) < 0:
            why = f"it got signal {-status} ({signal.strsignal(-status)})"
            why += "; is the host out of memory?" if status == -signal.SIGKILL else ""
        return f"{self.program.name} has stopped: {why}\n  Its log is {self.log}"

    def call(self, path: str, post: bool = False, timeout: float = 2) -> tuple[int, bytes]:
        """Status 0 if it does not answer."""
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        try:
            with opener.open(self.program.url + path, b"" if post else None, timeout) as response:
                return response.status, response.read()
        except urllib.error.HTTPError as error:
            return error.code, error.read()
        except (OSError, http.client.HTTPException):
            return 0, b""
