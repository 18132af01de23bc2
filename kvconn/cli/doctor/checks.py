"""The command's flags, and the order of its checks."""

import argparse
import signal
from contextlib import closing

from kvconn.cli.child import ChildError
from kvconn.cli.doctor import engine, gpus, handoff, host, peer, store
from kvconn.cli.doctor.findings import NOTE, Finding, Report
from kvconn.cli.doctor.isolation import Check, run_checks
from kvconn.cli.doctor.listening import Listening
from kvconn.cli.doctor.settings import Settings, read_settings
from kvconn.config.options import STORE

CHECKS: dict[str, Check] = {
    "gpu": gpus.check_gpus,
    "cupy": gpus.check_cupy,
    "nccl": gpus.check_nccl,
    "memory": host.check_memory,
    "secret": host.check_secret,
    "network": host.check_network,
    "store": store.check_store,
    "vllm": engine.check_vllm,
}


def run(args: argparse.Namespace, flags: dict[str, str | None]) -> int:
    settings = read_settings(args.kv_transfer_config, flags, args.device)
    place = None if args.peer is None else peer.read_place(args.peer.strip())
    report = Report(args.json)
    report.add(run_checks(CHECKS, settings))
    if reason := _against_hand_off(settings, report.failed(), args.listen):
        report.add([Finding(handoff.CHECK, NOTE, f"not tried: {reason}")])
        return report.finish()
    count = report.fact("gpus") or 0
    # The trial's bytes must reach no store, nor its prefiller a proxy.
    settings = settings.without("store", "proxy", "url")._replace(device="cuda" if count else "cpu")
    if args.listen:
        return _listen(settings, report)
    report.add(peer.check_peer(settings, place) if place else handoff.check_here(settings, count))
    return report.finish()


def _against_hand_off(settings: Settings, failed: set[str], listens: bool) -> str | None:
    if settings.options.backend == STORE:
        return "these engines hand off through the store, and do not connect to each other"
    needed = ["gpu", "cupy", "secret", *["network"] * listens]
    return next((f"it needs the {name} check to pass" for name in needed if name in failed), None)


def _listen(settings: Settings, report: Report) -> int:
    try:
        listening = Listening(settings)
    except (ChildError, ValueError) as error:
        report.add([handoff.failed(error)._replace(check="listen")])
        return report.finish()
    for number in signal.SIGINT, signal.SIGTERM:  # a shell's `&` leaves the first ignored
        signal.signal(number, signal.default_int_handler)
    with closing(listening):
        report.add([listening.invitation()])
        report.finish()
        listening.wait()
    raise ValueError("the listener's prefiller has died; run it again")
