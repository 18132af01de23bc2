"""The older versions of vLLM, which scripts/setup installs off the path."""

import os
import sys
from pathlib import Path

import pytest

from kvconn.engines.vllm import compat


def folder(version):
    """Return the folder that holds an older version, and skip the test if there is none."""
    path = Path(sys.prefix) / f"vllm-{version}"
    if not path.is_dir():
        pytest.skip(f"needs vLLM {version}, which scripts/test installs")
    return path


def environment(version):
    """Return the variables under which a new process imports an older version."""
    inherited = os.environ.get("PYTHONPATH", "").split(os.pathsep)
    path = os.pathsep.join(filter(None, [str(folder(version)), *inherited]))
    # vLLM uses Triton with no GPU driver only if it is told that there is no GPU.
    return {"PYTHONPATH": path, "CUDA_VISIBLE_DEVICES": ""}


def since(version):
    """Return a mark for a test of something that vLLM has only from `version` on."""
    return pytest.mark.skipif(compat.older_than(version), reason=f"needs vLLM {version} or later")


def before(version):
    """Return a mark for a test of something that vLLM has dropped in `version`."""
    return pytest.mark.skipif(not compat.older_than(version), reason=f"needs vLLM before {version}")
