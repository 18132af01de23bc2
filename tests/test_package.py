"""The package as a user meets it: installed and imported."""

import os
import re
import sys

import pytest
import torch

from kvconn.copy import make_copier
from tests.helpers import ROOT
from tests.helpers.commands import run_python


@pytest.mark.slow
def test_importing_needs_no_gpu_cupy_or_engine():
    # A plain `import kvconn` is lazy, so only importing every public name proves anything.
    code = "import sys, torch; from kvconn import *; "
    code += "print(torch.cuda.is_initialized(), *sys.modules)"
    cuda_started, *modules = run_python("-c", code).split()
    assert cuda_started == "False"
    assert not {"cupy", "vllm", "transformers"} & set(modules)


def test_a_gpu_cache_without_cupy_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "cupy", None)
    with pytest.raises(ImportError, match=r"extra \[cuda1[23]\]"):
        make_copier(torch.device("cuda", 99))


@pytest.mark.network
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_installed_copy_finds_its_kernel_and_runs_the_demo(source, tmp_path):
    if source == "wheel":
        run_python("-m", "build", "--outdir", tmp_path, ROOT)  # It builds the wheel from an sdist.
        (requirement,) = tmp_path.glob("*.whl")
    elif (ROOT / ".git").exists():
        requirement = f"git+{ROOT.as_uri()}"
    else:
        pytest.skip("not a git checkout")
    site = tmp_path / "site"
    run_python("-m", "pip", "install", "--no-deps", "--target", site, requirement)
    env = os.environ | {"PYTHONPATH": str(site)}

    code = "from kvconn.copy.kernel import source_path as p; print(p(), p().read_text())"
    kernel = run_python("-c", code, cwd=tmp_path, env=env)
    assert kernel.startswith(str(site))
    assert "copy_plan" in kernel

    report = run_python(site / "bin/kvconn", "demo", cwd=tmp_path, env=env)
    assert "Paris" in report
    assert re.search(r"same tokens +yes", report)
    assert re.search(r"moved +[1-9][\d,]+ bytes", report)
