import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.helpers import ROOT


@pytest.mark.gpu
@pytest.mark.skipif(not shutil.which("compute-sanitizer"), reason="needs compute-sanitizer")
def test_the_kernel_is_clean_under_compute_sanitizer():
    sanitizer = ["compute-sanitizer", "--error-exitcode=9", "--padding=256"]
    tests = [
        sys.executable,
        "-m",
        "pytest",
        "-q",
        "-m",
        "gpu",
        Path(__file__).parent / "test_copy.py",
        Path(__file__).parent / "test_codec.py",
        ROOT / "tests/store/test_reuse.py::test_random_shapes_and_spans",
    ]
    # With torch's pool off, every tensor is its own allocation and an overrun shows.
    env = os.environ | {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}
    run = subprocess.run(sanitizer + tests, env=env, capture_output=True, text=True)
    assert run.returncode == 0 and "ERROR SUMMARY: 0 errors" in run.stdout, run.stdout[-4000:]
    assert " passed" in run.stdout and " skipped" not in run.stdout
