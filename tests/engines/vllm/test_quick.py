"""The hand-off in real vLLM that even the quick set of tests runs."""

import pytest

from tests.helpers.models import random_prompt
from tests.helpers.vllm.servers import CHUNK

pytestmark = [pytest.mark.engine, pytest.mark.quick]


@pytest.mark.parametrize("length", [17, 2 * CHUNK + 1])
def test_a_hand_off_gives_right_tokens_and_frees_its_blocks(shared_pair, length):
    shared_pair.hand_off(random_prompt(length, "quick"))
    shared_pair.wait_free()
