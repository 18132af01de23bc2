"""The nixl transport on real verbs: this runs the tests of guest.py in a virtual machine."""

import subprocess
import sys

import pytest

from tests.helpers import ROOT
from tests.helpers.commands import run_python

UNAVAILABLE = 77  # scripts/soft-roce exits with this if it cannot get its packages.
PYTEST = ["-m", "pytest", "-v", "-p", "no:cacheprovider", "tests/verbs/guest.py"]


@pytest.mark.network
@pytest.mark.slow
@pytest.mark.timeout(1200)  # The script ends the guest after 900 s.
def test_hand_offs_over_soft_roce(monkeypatch):
    pytest.importorskip("nixl")
    # The guest cannot write bytecode, and would take minutes to compile torch. This writes it.
    monkeypatch.delenv("PYTHONDONTWRITEBYTECODE", raising=False)
    run_python(*PYTEST, "--collect-only", cwd=ROOT)

    # In the guest, each plugin would take seconds to import, and torch's idle threads would spin.
    environment = ["env", "PYTEST_DISABLE_PLUGIN_AUTOLOAD=1", "OMP_NUM_THREADS=1"]
    pytest_flags = ["-p", "pytest_timeout", "--color=no", "--durations=0", "-rP"]
    command = [ROOT / "scripts/soft-roce", *environment, sys.executable, *PYTEST, *pytest_flags]
    guest = subprocess.run(command, cwd=ROOT, stderr=subprocess.PIPE, text=True)
    if guest.returncode == UNAVAILABLE:
        pytest.skip(guest.stderr.splitlines()[-1])
    assert guest.returncode == 0, guest.stderr
