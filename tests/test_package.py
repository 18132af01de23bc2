"""The package as a user meets it: installed, imported and run."""

import json
import os
import re
import subprocess
import sys

import pytest
import torch

from kvconn import cli
from kvconn.cli import demo
from kvconn.copy import make_copier
from tests.helpers import ROOT


def python(*args, **kwargs):
    run = subprocess.run(
        [sys.executable, *map(str, args)], capture_output=True, text=True, **kwargs
    )
    assert run.returncode == 0, run.stdout + run.stderr
    return run.stdout


def test_importing_needs_no_gpu_cupy_or_engine():
    code = "import sys, torch, kvconn; print(torch.cuda.is_initialized(), *sys.modules)"
    initialised, *modules = python("-c", code).split()
    assert initialised == "False" and not {"cupy", "vllm", "transformers"} & set(modules)


def test_a_gpu_cache_without_cupy_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "cupy", None)
    with pytest.raises(ImportError, match=r"extra \[cuda1[23]\]"):
        make_copier(torch.device("cuda", 99))


@pytest.mark.network
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_installed_copy_finds_its_kernel_and_runs_the_demo(source, tmp_path):
    if source == "wheel":
        python("-m", "build", "--outdir", tmp_path, ROOT)  # by way of an sdist
        (requirement,) = tmp_path.glob("*.whl")
    elif (ROOT / ".git").exists():
        requirement = f"git+{ROOT.as_uri()}"
    else:
        pytest.skip("not a git checkout")
    site = tmp_path / "site"
    python("-m", "pip", "install", "--no-deps", "--target", site, requirement)
    outside = {"cwd": tmp_path, "env": os.environ | {"PYTHONPATH": str(site)}}

    code = "from kvconn.copy.kernel import source_path as p; print(p(), p().read_text())"
    kernel = python("-c", code, **outside)
    assert kernel.startswith(str(site)) and "copy_plan" in kernel

    report = python(site / "bin/kvconn", "demo", **outside)
    assert "Paris" in report and re.search(r"same tokens +yes", report)
    assert re.search(r"moved +[1-9][\d,]+ bytes", report)


class Spoiled(demo.DemoEngine):
    def load(self, ticket):
        outcome = super().load(ticket)
        self.past.layers[0].values.neg_()
        return outcome


@pytest.mark.network
def test_the_demo_fails_when_the_tokens_differ(monkeypatch, capsys):
    monkeypatch.setattr(demo, "DemoEngine", Spoiled)
    assert cli.main(["demo", "--tokens=8"]) == 1
    assert re.search(r"same tokens +NO", capsys.readouterr().out)


def test_the_demo_names_a_missing_model(tmp_path, capsys):
    assert cli.main(["demo", "--model", str(tmp_path / "no such model")]) == 1
    assert "no such model" in capsys.readouterr().err


def test_bench_prints_only_json():
    shapes = "--shape=llama-8b-block-outer", "--shape=deepseek-v3"
    rows = json.loads(
        python("-m", "kvconn", "bench", "--json", "--tokens=64", "--repeat=2", *shapes)
    )
    assert {row["shape"] for row in rows if row["backend"] == "shm-ring"} == {
        "llama-8b-block-outer",
        "deepseek-v3",
    }
    assert [row["shape"] for row in rows if row["backend"] == "tcp"] == ["llama-8b-block-outer"]
    stored = [row["measure"] for row in rows if row["backend"] == "store"]
    assert stored == ["save", "load", "find 10k", "find 100k"]
    assert all(row["exact"] and row["ms"] > 0 for row in rows)
    assert all(row["gbps"] > 0 and row["limit_gbps"] > 0 for row in rows if row["bytes"])


def test_bench_draws_each_size_beside_the_limit(tmp_path):
    picture, flags = tmp_path / "a chart.SVG", ["--tokens=256", "--repeat=1", "--json"]
    rows = json.loads(
        python("-m", "kvconn", "bench", "--shape=llama-70b-tp8", "--plot", picture, *flags)
    )
    assert [row["tokens"] for row in rows if row["backend"].startswith("shm")] == [64, 256]
    assert all(text in picture.read_text() for text in ("kvconn shm", "limit of shm", "GB/s"))
    assert ("NIXL" in picture.read_text()) == any(row["backend"] == "nixl" for row in rows)


@pytest.mark.parametrize(("name", "cause"), [("chart", "ends in"), ("no/chart.png", "folder")])
def test_bench_refuses_a_picture_before_it_measures(name, cause, tmp_path, capsys):
    assert cli.main(["bench", "--plot", str(tmp_path / name)]) == 1
    error = capsys.readouterr().err
    assert cause in error and "[1/" not in error


@pytest.mark.parametrize("flag", ["--shape=llama-8b", "--backend=tcp", "--tokens=9"])
def test_bench_refuses_a_flag_that_would_do_nothing(flag, capsys):
    assert cli.main(["bench", "--proxy", flag]) == 1
    assert flag.partition("=")[0] in capsys.readouterr().err


@pytest.mark.parametrize("backend", ["shm", "tcp", pytest.param("nccl", marks=pytest.mark.gpu)])
def test_a_round_trip_on_two_gpus_or_what_there_is(backend):
    count = min(torch.cuda.device_count(), 2)
    for flags in [[], ["--see-all"]] if count == 2 else [[]]:
        report = python(ROOT / "examples/round_trip.py", "--backend", backend, *flags)
        print(report)
        assert ["on the CPU", "on one GPU", "two GPUs"][count] in report
        assert report.count(f"5248000 bytes over {backend}") == 2 and "every bit" in report


def test_the_hand_off_example():
    assert "133120 bytes arrived exactly" in python(ROOT / "examples/handoff.py")


def test_the_store_example():
    assert "327680 bytes arrived exactly, over store" in python(ROOT / "examples/store.py")
