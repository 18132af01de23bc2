"""What kvconn does where SGLang is not installed. The adapter's own tests are in sglang/."""

import importlib.util

import pytest

from kvconn import cli


@pytest.mark.skipif(bool(importlib.util.find_spec("sglang")), reason="SGLang is on the path")
def test_the_benchmark_says_that_it_needs_sglang(capsys):
    assert cli.main(["bench", "--sglang"]) == 1
    assert "needs SGLang" in capsys.readouterr().err
