"""A short soak. `python -m tests.soak` runs longer ones."""

import pytest

from tests.helpers.vllm.servers import GPU
from tests.soak import bugs, faults
from tests.soak.report import table
from tests.soak.run import Soak
from tests.soak.settings import parse

pytestmark = [pytest.mark.engine, pytest.mark.long_on_gpu]


@pytest.mark.parametrize("backend", ["auto", "tcp"] if GPU else ["auto"])
def test_a_short_soak_with_every_fault(tmp_path, backend):
    # Among thousands of tokens, bfloat16 alone can exceed the usual tolerance.
    flags = ["--spares=2", "--tolerance=0.3"] if GPU else []
    soak = Soak(parse(["--requests=150", f"--backend={backend}", *flags]), tmp_path)
    soak.run()
    print(table(soak))
    assert not soak.failures
    assert soak.total("at limit")
    assert bugs.WRONG_TOKEN in soak.caught
    if backend == "tcp" or not GPU:  # A decoder that maps its prefiller's GPU does not stream.
        assert bugs.EARLY_PROGRESS in soak.caught
    assert soak.faults().keys() == set(faults.KINDS)
