"""The checks of this host: its GPUs, CuPy, NCCL, shared memory, the secret, TLS and addresses.

Engines may be running meanwhile, so only the check of the copy kernel takes GPU memory.
"""

import ctypes
import ipaddress
import itertools
import os
import shlex
import stat
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import replace
from importlib.metadata import packages_distributions

import torch

from kvconn.cli.doctor.report import FAIL, NOTE, OK, WARN, Finding, from_error
from kvconn.cli.doctor.settings import Settings
from kvconn.config import secret
from kvconn.copy import kernel, memory
from kvconn.handoff.transports.nccl import bindings
from kvconn.net import sockets, tls

NVIDIA_DEVICE = "/dev/nvidiactl"
GPU_MEMORY_FIX = "Choose GPUs with 1 GiB free through CUDA_VISIBLE_DEVICES, or add --device cpu."
HOST_FIX = "Set host to the address at which other hosts reach this one."


def check_gpus(settings: Settings) -> Iterator[Finding]:
    count = _gpu_count(settings)
    if not count:
        yield _explain_no_gpu(settings)
        return
    if not torch.version.cuda:
        yield Finding("gpu", FAIL, "these GPUs are not CUDA's", "kvconn needs NVIDIA GPUs.")
        return
    names = Counter(torch.cuda.get_device_name(index) for index in range(count))
    models = ", ".join(f"{number} x {name}" for name, number in names.items())
    yield Finding("gpu", OK, f"{models}; torch {torch.__version__}", facts={"gpus": count})

    pairs = itertools.combinations(range(count), 2)
    no_access = [f"{a}-{b}" for a, b in pairs if not torch.cuda.can_device_access_peer(a, b)]
    if no_access:
        text = f"no peer access between {', '.join(no_access)}: they use host memory"
        fix = "Give a prefiller and its decoder GPUs that `nvidia-smi topo -p2p r` shows as OK."
        yield Finding("gpu", WARN, text, fix)
    elif count > 1:
        yield Finding("gpu", OK, "every pair has peer access")


def _gpu_count(settings: Settings) -> int:
    if settings.device == "cpu" or not torch.cuda.is_available():
        return 0
    return torch.cuda.device_count()


def _explain_no_gpu(settings: Settings) -> Finding:
    """Having no GPU is a failure only if one was asked for, or if the machine seems to have one."""
    if settings.device == "cpu":
        return Finding("gpu", NOTE, "not checked, with --device cpu")
    text = f"torch {torch.__version__} finds no GPU"
    hidden_on_purpose = os.environ.get("CUDA_VISIBLE_DEVICES") == ""
    seems_to_have_one = os.path.exists(NVIDIA_DEVICE) and not hidden_on_purpose
    if settings.device != "cuda" and not seems_to_have_one:
        return Finding("gpu", NOTE, f"{text}, so the caches here are in host memory")
    if torch.version.cuda:
        fix = f"Check CUDA_VISIBLE_DEVICES, and that `nvidia-smi` shows CUDA {torch.version.cuda}."
    else:
        fix = "Install a CUDA build of torch."
    return Finding("gpu", FAIL, text, f"{fix} For engines on the CPU, add --device cpu.")


def check_cupy(settings: Settings) -> Iterator[Finding]:
    if not (_gpu_count(settings) and torch.version.cuda):
        return
    major = torch.version.cuda.partition(".")[0]
    try:
        cupy = kernel.import_cupy()
    except ImportError as error:
        extra = "cuda12" if major == "12" else "cuda13"
        text = f"a cache on a GPU needs CuPy ({error.__cause__})"
        fix = f"Install kvconn with the extra [{extra}], or run: pip install cupy-{extra}x"
        yield Finding("cupy", FAIL, text, fix)
        return

    wanted = f"cupy-cuda{major}x"
    installed = sorted(set(packages_distributions().get("cupy", ())))
    reinstall = f"Run: pip uninstall {' '.join(installed) or 'cupy'}; pip install {wanted}"
    # A build from source, or conda's, is named plain "cupy".
    if any(name.replace("_", "-") not in (wanted, "cupy") for name in installed):
        text = f"torch uses CUDA {major}; found {', '.join(installed)}"
        yield Finding("cupy", WARN, text, reinstall)

    try:
        kernel.load(0)
    except Exception as error:
        fix = GPU_MEMORY_FIX if is_cuda_out_of_memory(error) else reinstall
        yield Finding("cupy", FAIL, f"the copy kernel does not load: {error}", fix)
    else:
        yield Finding("cupy", OK, f"CuPy {cupy.__version__} compiles the copy kernel")


def is_cuda_out_of_memory(error: Exception) -> bool:
    """Recognize CUDA's own error string, which torch, CuPy and the driver all quote.

    No type will do: torch 2.4 raises a plain RuntimeError when a CUDA context does not fit.
    """
    return "out of memory" in str(error).lower()


def check_nccl(settings: Settings) -> Iterator[Finding]:
    if not _gpu_count(settings):
        return
    version = ctypes.c_int()
    try:
        bindings.load().ncclGetVersion(ctypes.byref(version))
    except ValueError as error:
        finding = from_error("nccl", error, "Only the nccl transport needs it; tcp serves instead.")
        yield finding._replace(level=FAIL if settings.options.backend == "nccl" else WARN)
    else:
        major, rest = divmod(version.value, 10000)
        minor, patch = divmod(rest, 100)
        yield Finding("nccl", OK, f"NCCL {major}.{minor}.{patch}")


def check_memory(settings: Settings) -> Iterator[Finding]:
    size = settings.options.ring_size
    amount = f"{size / 2**20:g} MiB of anonymous shared memory"
    try:
        with ExitStack() as stack:
            memory.create_shared_memory("kvconn-doctor", size, stack)
    except OSError as error:
        level = FAIL if settings.options.backend in ("auto", "shm") else WARN
        fix = 'Lower ring_size, let the container call memfd_create, or set "backend":"tcp".'
        yield Finding("memory", level, f"cannot take {amount}: {error.strerror}", fix)
    else:
        yield Finding("memory", OK, f"{amount} for a ring; the size of /dev/shm does not limit it")


def check_secret(settings: Settings) -> Iterator[Finding]:
    options = settings.options
    try:
        _ = options.secret  # As in an engine, this creates the default file if it is missing.
    except ValueError as error:
        yield from_error("secret", error)
        return
    if options.secret_file is None and secret.VARIABLE in os.environ:
        yield Finding("secret", OK, f"from {secret.VARIABLE}")
        return
    path = options.secret_file or secret.default_path()
    if path.stat().st_mode & (stat.S_IROTH | stat.S_IWOTH):
        text = f"{path} is open to other users, who could then read the KV cache"
        yield Finding("secret", WARN, text, f"Run: chmod o-rw {shlex.quote(str(path))}")
    else:
        yield Finding("secret", OK, f"from {path}")


def check_tls(settings: Settings) -> Iterator[Finding]:
    if not settings.options.encrypt:
        return
    try:
        tls.check_available()
    except ValueError as error:
        yield from_error("tls", error)
    else:
        yield Finding("tls", OK, "OpenSSL loads, so engines can encrypt")


def check_network(settings: Settings) -> Iterator[Finding]:
    options = settings.options
    try:
        server, address = sockets.listen(replace(options, ports=None))
    except ValueError as error:
        yield from_error("network", error, HOST_FIX)
        return
    server.close()

    ip = host_of(address)
    if not is_loopback(ip):
        yield Finding("network", OK, f"a prefiller listens on {ip}")
    elif options.host in (None, "localhost", ip):
        yield Finding("network", OK, f"a prefiller listens on {ip}, for this host alone")
    else:
        text = f"{options.host} is {ip} here, which no other host can reach"
        yield Finding("network", WARN, text, HOST_FIX)

    try:
        sockets.check_prefiller(options)
    except ValueError as error:
        # This is only a warning, because a running engine may be what holds the ports.
        yield from_error("network", error, "Choose other ports.")._replace(level=WARN)


def host_of(address: str) -> str:
    """Return the host in `host:port`, without the brackets of an IPv6 address."""
    return address.rpartition(":")[0].strip("[]")


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"
