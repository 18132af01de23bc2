"""The CUDA sources under NVIDIA's own tools."""

import os
import shutil
import subprocess
import sys

import pytest

from kvconn.copy import kernel
from kvconn.copy.codec import cuda as cuda_codec
from tests.helpers import ROOT

SANITIZED_TESTS = [
    "tests/copy/test_copy.py",
    "tests/copy/test_checksum.py",
    "tests/copy/test_codec.py",
    "tests/store/test_reuse.py::test_random_shapes_and_spans",
]

# It exits with status 0 only if a signal wakes its main thread, which waits as an idle engine does.
IDLE_AFTER_COMPILING = """
import os, queue, signal, threading
from kvconn.copy import kernel

signal.signal(signal.SIGTERM, lambda *_: os._exit(0))
kernel.load(0)
main = threading.main_thread().ident
threading.Timer(1, signal.pthread_kill, (main, signal.SIGTERM)).start()
threading.Timer(10, os._exit, (1,)).start()
queue.Queue().get()
"""

needs_nvcc = pytest.mark.skipif(not shutil.which("nvcc"), reason="needs nvcc")


def compile_without_warnings(source, options, folder):
    binary = folder / "kernels.cubin"
    flags = ["-cubin", "-arch=sm_90", "-Werror=all-warnings", "-o", binary]
    subprocess.run(["nvcc", *options, *flags, source], check=True)
    return binary.read_bytes()


@needs_nvcc
@pytest.mark.slow
def test_the_copy_kernels_compile(tmp_path):
    binary = compile_without_warnings(kernel.source_path(), kernel.OPTIONS, tmp_path)
    assert b"copy_plan" in binary


@needs_nvcc
def test_the_codec_kernels_compile(tmp_path):
    binary = compile_without_warnings(cuda_codec.SOURCE, cuda_codec.OPTIONS, tmp_path)
    assert b"read_streams" in binary


@pytest.mark.gpu
def test_a_signal_wakes_a_process_that_has_compiled_the_kernels(tmp_path):
    env = os.environ | {"CUPY_CACHE_DIR": str(tmp_path)}
    subprocess.run([sys.executable, "-c", IDLE_AFTER_COMPILING], env=env, cwd=ROOT, check=True)


@pytest.mark.gpu
@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("compute-sanitizer"), reason="needs compute-sanitizer")
def test_the_kernels_are_clean_under_compute_sanitizer():
    sanitizer = ["compute-sanitizer", "--error-exitcode=9", "--padding=256"]
    tests = [ROOT / test for test in SANITIZED_TESTS]
    command = [*sanitizer, sys.executable, "-m", "pytest", "-q", "-m", "gpu", *tests]
    # With torch's memory pool off, every tensor is its own allocation and an overrun shows.
    env = os.environ | {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}
    run = subprocess.run(command, env=env, capture_output=True, text=True)
    assert run.returncode == 0, run.stdout[-4000:]
    assert "ERROR SUMMARY: 0 errors" in run.stdout, run.stdout[-4000:]
    assert " passed" in run.stdout
    assert " skipped" not in run.stdout
