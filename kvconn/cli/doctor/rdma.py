"""The checks of what the nixl transport needs: an RDMA device that can be opened, and NIXL."""

from collections.abc import Iterator

from kvconn import Connector
from kvconn.cli.bench.sample import Sample
from kvconn.cli.bench.shapes import Shape
from kvconn.cli.doctor.report import FAIL, NOTE, OK, WARN, Finding
from kvconn.cli.doctor.settings import Settings
from kvconn.config.options import Options
from kvconn.handoff.transports.base import Unusable
from kvconn.handoff.transports.nixl import NAME, agent
from kvconn.handoff.transports.nixl.devices import (
    DEVICE_FILES,
    DRIVER_FIX,
    RdmaDevice,
    rdma_support,
)
from kvconn.handoff.transports.nixl.network import environment_allows_tcp

DEVICE_FIX = f"Bring a port up, as `rdma link` shows it, and give the container {DEVICE_FILES}."
INSTALL_FIX = "Install kvconn with the extra [nixl]."
RDMA_FIX = 'Give both engines an RDMA device and the option host, or use "backend":"auto".'

TINY_SHAPE = Shape(layers=1, heads=1, width=64, block_size=16)


def check_rdma(settings: Settings) -> Iterator[Finding]:
    support = rdma_support()
    facts = {"rdma_devices": [device._asdict() for device in support.devices]}
    listing = "; ".join(_describe(device) for device in support.devices)
    if not support.obstacle:
        yield Finding("rdma", OK, listing, facts=facts)
    elif support.devices:
        yield Finding("rdma", WARN, f"{support.obstacle}: {listing}", DEVICE_FIX, facts)
    else:
        yield Finding("rdma", NOTE, support.obstacle, facts=facts)


def _describe(device: RdmaDevice) -> str:
    return f"{device.name} is {device.state}, {device.link_layer}, {device.rate}"


def check_nixl(settings: Settings) -> Iterator[Finding]:
    """A missing NIXL matters only if the engines would use it."""
    options = settings.options
    support = rdma_support()
    no_rdma = support.obstacle or (None if options.host else "host is not set")
    is_forced = options.backend == NAME
    is_wanted = options.backend == "auto" and not support.obstacle and not options.encrypt
    try:
        agent.load()
    except Unusable as error:
        problem = str(error) if support.nixl_installed else "NIXL is not installed"
        if is_forced or is_wanted:
            yield Finding("nixl", FAIL if is_forced else WARN, problem, INSTALL_FIX)
        else:
            yield Finding("nixl", NOTE, f"{problem}, and these engines would not use it")
        return
    if is_forced and no_rdma:
        text = f"NIXL loads, but {no_rdma}; it cannot reach another host"
        yield Finding("nixl", WARN, text, RDMA_FIX)
    elif is_wanted and (no_rdma or options.ports):
        text = "NIXL loads, but auto tries RDMA only if host is set and ports is not"
        yield Finding("nixl", NOTE, text)
    elif is_wanted and environment_allows_tcp():
        text = "NIXL loads, but auto does not try it while UCX_TLS allows tcp"
        yield Finding("nixl", WARN, text, "Unset UCX_TLS.")
    elif is_forced or is_wanted:
        yield _start_ucx(options, level_of_failure=FAIL if is_forced else WARN)
    else:
        yield Finding("nixl", OK, "NIXL loads")


def _start_ucx(options: Options, level_of_failure: str) -> Finding:
    """Start the transport as a rank does. The kernel may list a device that UCX cannot use."""
    cache = Sample(TINY_SHAPE, tokens=1, device="cpu", seed=0).cache
    only_nixl = Options(backend=NAME, host=options.host, secret_file=options.secret_file)
    try:
        Connector(cache, parsed=only_nixl, serve=False).close()
    except ValueError as error:
        problem = str(error).removesuffix(f". {DRIVER_FIX}")
        return Finding("nixl", level_of_failure, f"NIXL cannot use RDMA: {problem}", DRIVER_FIX)
    return Finding("nixl", OK, "NIXL starts with RDMA, and registers host memory")
