"""A short soak. `python -m tests.soak` runs longer ones."""

import pytest

from tests.helpers.vllm.servers import GPU
from tests.soak import bugs, faults
from tests.soak.report import table
from tests.soak.run import Soak
from tests.soak.settings import parse

pytestmark = [pytest.mark.engine, pytest.mark.long_on_gpu]


def test_a_short_soak_with_every_fault(tmp_path):
    # Among thousands of tokens, bfloat16 alone can exceed the usual tolerance.
    flags = ["--spares=2", "--tolerance=0.3", "--backend=tcp"] if GPU else []
    soak = Soak(parse(["--requests=150", *flags]), tmp_path)
    soak.run()
    print(table(soak))
    assert not soak.failures
    assert soak.total("at limit")
    assert soak.caught.keys() == {bugs.WRONG_TOKEN, bugs.EARLY_PROGRESS}
    assert soak.faults().keys() == set(faults.KINDS)
