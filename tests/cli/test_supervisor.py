"""How `kvconn serve` restarts and stops its children, with small programs in place of engines.

They provoke what an engine seldom does. tests/engines/vllm/test_serve.py restarts real ones.
"""

import json
import os
import re
import signal
import subprocess
import sys
from contextlib import suppress

import psutil
import pytest

from tests.helpers.peers import until

pytestmark = pytest.mark.slow

# A server with a worker that shares its port and ignores SIGTERM. Files in the current folder steer
# it: with NAME.broken it fails to start, with NAME.slow it does not get ready, and with NAME.busy
# it does not end on SIGTERM.
SERVER = """
import http.server, os, signal, sys, time
name, port = sys.argv[1:]

def wait_while(state):
    while os.path.exists(f"{name}.{state}"):
        time.sleep(0.02)

def drain(*_):
    print("draining")
    wait_while("busy")
    os._exit(0)

class Health(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(200)
        self.end_headers()
        self.wfile.write(b'{"prefillers": {"healthy": 1}, "decoders": {"healthy": 1}}')

print("began as", os.getpid())
if os.path.exists(f"{name}.broken"):
    raise ValueError("no such model")
wait_while("slow")
server = http.server.HTTPServer(("127.0.0.1", int(port)), Health)
signal.signal(signal.SIGTERM, signal.SIG_IGN)
if os.fork() == 0:
    time.sleep(600)
signal.signal(signal.SIGTERM, drain)
server.serve_forever()
"""

# This supervises three such servers, of which the two engines share a GPU.
SUPERVISOR = """
import json, pathlib, sys
from kvconn.cli.serve import children, plan, supervisor
from kvconn.cli.vllm_process import free_port
server, restart, back_off, drain_seconds, constants = sys.argv[1:]
plan.EXECUTABLES["server"] = [sys.executable, "-S", "-c", server]
children.FIRST_BACK_OFF_SECONDS = float(back_off)
children.WORKER_EXIT_SECONDS = 0.2
vars(children).update(json.loads(constants))
supervisor.POLL_SECONDS = 0.02
supervisor.EXIT_SECONDS = 0

def program(role, after=()):
    port = free_port()
    url = f"http://127.0.0.1:{port}"
    arguments = [role, str(port)]
    return plan.Program(role, role, url, "server", arguments, float(drain_seconds), after=after)

engines = [program("prefill"), program("decode", after=["prefill"])]
supervision = supervisor.Supervision(pathlib.Path(), None, restart == "True", None)
supervisor.supervise(engines, program("proxy"), supervision)
"""


class Launch:
    def __init__(self, folder, restart, back_off, drain_seconds, constants):
        self.folder = folder
        arguments = [SERVER, str(restart), str(back_off), str(drain_seconds), json.dumps(constants)]
        with (folder / "output.log").open("w") as output:
            command = [sys.executable, "-c", SUPERVISOR, *arguments]
            self.process = subprocess.Popen(command, cwd=folder, stdout=output, stderr=output)

    def log(self, name="output"):
        return (self.folder / f"{name}.log").read_text()

    def wait_for(self, text, times=1, log="output"):
        until(lambda: self.log(log).count(text) >= times, 60)

    def pids(self, name):
        return [int(pid) for pid in re.findall(rf"{name}: starting .*pid (\d+)", self.log())]

    def kill(self, name):
        os.kill(self.pids(name)[-1], signal.SIGKILL)

    def processes_left(self):
        """Return the live processes in the groups of all children that were ever started."""
        groups = self.pids("")
        left = []
        for process in psutil.process_iter():
            with suppress(ProcessLookupError, psutil.NoSuchProcess):
                if os.getpgid(process.pid) in groups and process.status() != psutil.STATUS_ZOMBIE:
                    left.append(process)
        return left

    def wait_for_exit(self, status):
        assert self.process.wait(60) == status, self.log()
        until(lambda: not self.processes_left())


@pytest.fixture
def start(tmp_path):
    launches = []

    def start(restart=True, back_off=0.01, drain_seconds=600, **constants):
        launch = Launch(tmp_path, restart, back_off, drain_seconds, constants)
        launches.append(launch)
        launch.wait_for("Ready.")
        return launch

    yield start
    for launch in launches:
        launch.process.kill()
        launch.process.wait()
        for process in launch.processes_left():
            with suppress(psutil.NoSuchProcess):
                process.kill()


@pytest.mark.parametrize("name", ["decode", "proxy"])
def test_a_child_starts_again_once_its_worker_has_freed_the_port(start, name):
    launch = start()
    (worker,) = psutil.Process(launch.pids(name)[0]).children()
    launch.kill(name)
    launch.wait_for(f"{name}: ready", times=2)
    assert not worker.is_running()
    first, second = launch.pids(name)
    assert re.search(f"began as {first}.*starts again.*began as {second}", launch.log(name), re.S)


def test_without_the_flag_the_others_go_on_until_the_last_decoder_ends(start):
    launch = start(restart=False)
    launch.kill("prefill")
    launch.wait_for("The others go on.")
    launch.kill("decode")
    launch.wait_for_exit(1)
    assert len(launch.pids("")) == 3


def test_an_engine_that_cannot_start_is_given_up_after_longer_and_longer_waits(start, tmp_path):
    launch = start()
    (tmp_path / "prefill.broken").touch()
    launch.kill("prefill")
    launch.wait_for("failed to start 5 times, and is given up.\n  The others go on.")
    assert re.findall(r"again in (\S+) s", launch.log()) == ["0.01", "0.02", "0.04", "0.08", "0.16"]
    assert launch.log().count("prefill has stopped: ValueError: no such model") == 5

    (tmp_path / "decode.broken").touch()
    launch.kill("decode")
    launch.wait_for_exit(1)


@pytest.mark.parametrize(("stable_seconds", "second_wait"), [(0, "0.01"), (600, "0.02")])
def test_the_back_off_begins_anew_only_after_a_stable_run(start, stable_seconds, second_wait):
    launch = start(STABLE_SECONDS=stable_seconds)
    for times in 2, 3:
        launch.kill("decode")
        launch.wait_for("decode: ready", times)
    assert re.findall(r"again in (\S+) s", launch.log()) == ["0.01", second_wait]


def test_a_restart_that_never_gets_ready_is_ended(start, tmp_path):
    launch = start(START_SECONDS=0.1, SLOW_START_FACTOR=0, MAX_FAILED_STARTS=2)
    (tmp_path / "decode.slow").touch()
    launch.kill("decode")
    launch.wait_for_exit(1)
    assert launch.log().count("decode has stopped: it was not ready after") == 2


def test_a_restart_that_cannot_be_launched_leaves_the_others_running(start, tmp_path):
    launch = start(MAX_FAILED_STARTS=2)
    (tmp_path / "prefill.log").unlink()
    (tmp_path / "prefill.log").mkdir()
    launch.kill("prefill")
    launch.wait_for("is given up.\n  The others go on.")
    assert launch.log().count("prefill could not start: ") == 2
    launch.process.terminate()
    launch.wait_for_exit(0)


def test_engines_that_share_a_gpu_start_again_in_turn(start, tmp_path):
    launch = start()
    (tmp_path / "decode.slow").touch()
    launch.kill("decode")
    launch.wait_for("decode: starting", times=2)
    launch.kill("prefill")
    launch.wait_for("prefill has stopped")
    for times in 2, 3:  # The proxy waits for no engine, and its restarts let time pass.
        launch.kill("proxy")
        launch.wait_for("proxy: ready", times)
    assert len(launch.pids("prefill")) == 1

    (tmp_path / "decode.slow").unlink()
    launch.wait_for("prefill: ready", times=2)


@pytest.mark.parametrize(("back_off", "starts"), [(600, 1), (0.01, 2)], ids=["back-off", "start"])
def test_a_signal_ends_a_restart(start, tmp_path, back_off, starts):
    launch = start(back_off=back_off)
    (tmp_path / "decode.slow").touch()
    launch.kill("decode")
    launch.wait_for("It starts again")
    launch.wait_for("decode: starting", times=starts)
    launch.process.terminate()
    launch.wait_for_exit(0)
    assert len(launch.pids("decode")) == starts


def test_the_engines_stop_only_once_the_proxy_has_drained(start, tmp_path):
    launch = start()
    (tmp_path / "proxy.busy").touch()
    launch.process.terminate()
    launch.wait_for("draining", log="proxy")
    with pytest.raises(subprocess.TimeoutExpired):
        launch.process.wait(0.5)
    assert "draining" not in launch.log("decode")

    (tmp_path / "proxy.busy").unlink()
    launch.wait_for_exit(0)
    assert "draining" in launch.log("decode")
    assert len(launch.pids("")) == 3


def test_a_second_signal_kills_at_once(start, tmp_path):
    launch = start()
    (tmp_path / "proxy.busy").touch()
    launch.process.terminate()
    launch.wait_for("draining", log="proxy")
    launch.process.terminate()
    launch.wait_for_exit(0)


def test_a_child_is_killed_when_its_time_to_drain_is_up(start, tmp_path):
    launch = start(drain_seconds=0.2)
    (tmp_path / "proxy.busy").touch()
    (tmp_path / "decode.busy").touch()
    launch.process.terminate()
    launch.wait_for_exit(0)
