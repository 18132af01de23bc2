"""One run of `kvconn bench --client`: its steps, and their order."""

import time
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import NamedTuple

from kvconn.cli.bench.client import paths
from kvconn.cli.bench.client.deployment import Deployment
from kvconn.cli.bench.client.network import Network, shaped_network
from kvconn.cli.bench.client.parts import ERRORS, Bench
from kvconn.cli.bench.client.results import FailureRow, LinkRow, Row, SetupRow, line, save
from kvconn.cli.bench.client.settings import (
    NIXL,
    ROUTER,
    SECOND_TURN,
    SHARING,
    SHM,
    STEADY,
    THROUGHPUT,
    TOKENS,
    Link,
    Settings,
)
from kvconn.cli.bench.report import Output
from kvconn.cli.bench.sides import describe_hardware


class Step(NamedTuple):
    part: str
    link: Link
    paths: Sequence[str]


def plan(settings: Settings) -> list[Step]:
    """Return the steps of a run, with the headline figures first.

    tcp's links go from fast to slow, because `compress` is slow to notice that a link has sped up.
    """
    tcp_links = sorted(set(settings.links) - {SHM}, key=lambda link: -link.gbit)
    steps = []

    def add(part: str, link: Link, *names: str) -> None:
        if part in settings.parts and link in settings.links:
            steps.append(Step(part, link, names))

    on_shm = _paths_on_shm(settings)
    if on_shm and SHM in settings.links:
        steps.append(Step(TOKENS, SHM, [paths.PLAIN, *on_shm]))
    for link in tcp_links:
        add(TOKENS, link, paths.PLAIN, paths.AT_ONCE, paths.IN_TURN)
        if link == tcp_links[0]:  # On a slower one, the link would bound these figures.
            add(THROUGHPUT, link, paths.PREFILLER_ALONE, paths.AT_ONCE, paths.IN_TURN)
            add(SHARING, link, paths.PLAIN, paths.IN_TURN)
            add(STEADY, link, paths.PLAIN, paths.AT_ONCE)
    add(SECOND_TURN, SHM, paths.PLAIN, paths.AUTO, paths.AT_ONCE)
    peers = [paths.NIXL] if NIXL in settings.parts else []
    add(STEADY, SHM, paths.PLAIN, paths.AT_ONCE, *peers)
    if not steps:
        raise ValueError(
            "these parts do not run on these links: throughput and sharing need a tcp link, "
            "and nixl, router and second-turn need --link shm"
        )
    return steps


def _paths_on_shm(settings: Settings) -> list[str]:
    names = []
    if TOKENS in settings.parts:
        names += [paths.AT_ONCE, paths.IN_TURN]
    if NIXL in settings.parts:
        names.append(paths.NIXL)
    if ROUTER in settings.parts:
        names.append(paths.ROUTER)
    if settings.other_kvconn and TOKENS in settings.parts:
        names.append(paths.OTHER)
    if settings.other_kvconn and ROUTER in settings.parts:
        names.append(paths.OTHER_ROUTER)
    return names


def measure(settings: Settings, device: str, output: Output, file: Path | None) -> list[Row]:
    """Take all steps. Each row is shown and saved as it comes."""
    steps = plan(settings)
    rows: list[Row] = []
    if file:
        save(rows, file)  # A file that cannot be written is refused before any engine starts.
    if settings.logs:
        _make_folder(settings.logs)
    output.progress("Starting the engines, which takes a few minutes.")
    began = time.monotonic()
    for row in _take_steps(settings, steps, device):
        rows.append(row)
        output.progress(f"{time.monotonic() - began:4.0f} s  {line(row)}")
        if file:
            save(rows, file)
    return rows


def _take_steps(settings: Settings, steps: Sequence[Step], device: str) -> Iterator[Row]:
    model = settings.model
    wanted = [(name, step.link) for step in steps for name in step.paths]
    engines = {engine for name, link in wanted for engine in paths.engines(name, link)}
    is_shaped = any(step.link.is_shaped for step in steps)
    otherwise = "measure only --link shm and --link tcp"
    with (
        shaped_network(otherwise) if is_shaped else nullcontext(Network()) as network,
        Deployment(settings, network.prefiller_ports) as servers,
    ):
        began = time.monotonic()
        servers.start(wanted)
        seconds = round(time.monotonic() - began, 1)
        hardware = describe_hardware(device)
        yield SetupRow(model, hardware, len(engines), seconds, settings.rate, settings.options)
        for server, error in servers.failures.items():
            yield FailureRow(model, server, error)

        link = None
        for step in steps:
            try:
                if step.link != link:
                    link = step.link
                    network.use(link)
                    if link != SHM:
                        shapes = network.shapes if link.is_shaped else Network.shapes
                        yield LinkRow(model, link.name, round(network.measure(link), 3), shapes)
            except ERRORS as error:
                yield FailureRow(model, f"the link {step.link.name}", str(error))
            yield from Bench(settings, servers, network, step.link).measure(step.part, step.paths)


def _make_folder(folder: Path) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise ValueError(f"--logs cannot make {str(folder)!r}: {error.strerror}") from None
