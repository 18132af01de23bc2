"""Runs the SGLang tests with SGLang on the path, since scripts/setup hides it from vLLM."""

import importlib.util
import os
import subprocess
import sys
from pathlib import Path

import pytest

from kvconn import cli
from tests.helpers import ROOT

VENV = Path(sys.prefix)

pytestmark = pytest.mark.skipif(
    bool(importlib.util.find_spec("sglang")), reason="tests/engines/sglang runs in this process"
)


@pytest.mark.skipif(not (VENV / "vllm.txt").exists(), reason="needs `scripts/setup ... vllm`")
@pytest.mark.parametrize(
    "marks", ["not engine", pytest.param("engine", marks=[pytest.mark.engine])]
)
def test_with_sglang_on_the_path(marks, capsys):
    run = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", "-m", marks, "tests/engines/sglang"],
        cwd=ROOT,
        env=os.environ | {"PYTHONPATH": str(VENV / "sglang")},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )
    assert run.returncode == 0, run.stdout  # it is 5 if no test was found
    summary = run.stdout.splitlines()[-1]
    assert "skipped" not in summary
    with capsys.disabled():
        print(f"\ntests/engines/sglang: {summary}")


def test_the_benchmark_says_that_it_needs_sglang(capsys):
    assert cli.main(["bench", "--sglang"]) == 1
    assert "needs SGLang" in capsys.readouterr().err
