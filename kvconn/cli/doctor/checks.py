"""The order of the doctor's checks, and the child process in which the local ones run.

A broken driver or library can crash or hang the process that touches it. The doctor must live to
report that, so the checks of this host run in a child.
"""

import logging
import signal
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import closing
from functools import partial
from pathlib import Path

from kvconn.cli.child import Child, ChildError, print_to_stderr
from kvconn.cli.doctor import bug_report, engine, handoff, local, pairs, rdma, remote, store
from kvconn.cli.doctor.report import CHECK_SECONDS, FAIL, NOTE, Finding, Report
from kvconn.cli.doctor.settings import Settings
from kvconn.config.options import STORE

Check = Callable[[Settings], Iterable[Finding]]

CHECKS: dict[str, Check] = {
    "gpu": local.check_gpus,
    "cupy": local.check_cupy,
    "nccl": local.check_nccl,
    "rdma": rdma.check_rdma,
    "nixl": rdma.check_nixl,
    "memory": local.check_memory,
    "secret": local.check_secret,
    "tls": local.check_tls,
    "network": local.check_network,
    "store": store.check_store,
    "vllm": engine.check_vllm,
}
CRASH_FIX = "Fix what it names, or what was printed above; engines would fail in the same way."


def run(
    settings: Settings, as_json: bool, listen: bool, peer: str | None, report_file: Path | None
) -> int:
    """Check this host, then try a hand-off, and return the exit status."""
    if peer is not None:
        peer = remote.read_address(peer.strip())
    save = None
    if report_file:
        bug_report.check_writable(report_file)
        save = partial(bug_report.write, report_file, settings.options)
    report = Report(as_json, save)
    report.add(run_in_child(CHECKS, settings))

    obstacle = _obstacle_to_hand_off(settings, report.failed(), listen)
    if obstacle:
        report.add([Finding(handoff.CHECK, NOTE, f"not tried: {obstacle}")])
        return report.finish()

    gpus = report.fact("gpus") or 0
    settings = _for_hand_off(settings, gpus)
    if listen:
        return _listen(settings, report)
    if peer:
        report.add(remote.check_peer(settings, peer))
    else:
        report.add(handoff.check_local_hand_off(settings, gpus))
        report.add(handoff.check_encryption(settings, gpus))
        report.add(pairs.check_gpu_pairs(settings, gpus))
    return report.finish()


class _CheckRunner:
    """The object in the child process."""

    def __init__(self) -> None:
        print_to_stderr()
        logging.disable(logging.ERROR)  # vLLM logs a traceback for each extra that it lacks.

    def run(self, check: Check, settings: Settings) -> list[Finding]:
        return list(check(settings))


def run_in_child(checks: Mapping[str, Check], settings: Settings) -> Iterator[Finding]:
    """Run the checks in order. A child takes seconds to start, so it is kept until one fails it."""
    waiting = list(checks)
    while waiting:
        try:
            with Child(_CheckRunner) as child:
                while waiting:
                    name = waiting.pop(0)
                    yield from child.call("run", checks[name], settings, timeout=CHECK_SECONDS)
        except ChildError as error:
            yield Finding(name, FAIL, f"the check did not finish: {str(error).strip()}", CRASH_FIX)


def _obstacle_to_hand_off(settings: Settings, failed: set[str], listen: bool) -> str | None:
    if settings.options.backend == STORE:
        return "these engines hand off through the store, and do not connect to each other"
    needed = ["gpu", "cupy", "secret", "tls"]
    if listen:
        needed.append("network")
    for name in needed:
        if name in failed:
            return f"it needs the {name} check to pass"
    return None


def _for_hand_off(settings: Settings, gpus: int) -> Settings:
    """Return settings under which the test hand-off writes to no store and joins no proxy."""
    options = settings.options.changed(
        store=None,
        far_stores=(),
        store_size=None,
        far_sizes=(),
        store_ttl=None,
        store_namespace="",
        store_pin=None,
        proxy=None,
        url=None,
    )
    return settings._replace(options=options, device="cuda" if gpus else "cpu")


def _listen(settings: Settings, report: Report) -> int:
    """Print the report, and then serve other doctors until Ctrl-C."""
    try:
        listener = remote.DoctorListener(settings)
    except (ChildError, ValueError) as error:
        report.add([handoff.describe_failure(error, check="listen")])
        return report.finish()
    # A shell starts a background job with SIGINT ignored, so its handler has to be set too.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.default_int_handler)
    with closing(listener):
        report.add([listener.invitation()])
        report.finish()
        listener.wait_for_prefiller_exit()
    raise ValueError("the listener's prefiller has died; run it again")
