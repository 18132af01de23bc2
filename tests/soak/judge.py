"""Checks every answer against the model in transformers, on a thread of its own."""

from concurrent.futures import ThreadPoolExecutor

import torch

from tests.helpers.models import shortfall
from tests.helpers.vllm.pairs import Case
from tests.helpers.vllm.servers import GPU

DEVICE = "cuda" if GPU else "cpu"


class Judge:
    def __init__(self, reference, failures, tolerance):
        self.tolerance = Case.tolerance if tolerance is None else tolerance
        self._reference = reference.to(DEVICE)
        self._failures = failures
        self._pool = ThreadPoolExecutor(1, initializer=torch.set_num_threads, initargs=(1,))
        self._verdicts = []

    def submit(self, call, output):
        self._verdicts.append(self._pool.submit(self._judge, call, output))

    def gaps(self):
        """Wait for all checks, and return each answer's shortfall in logits."""
        return [verdict.result() for verdict in self._verdicts]

    def _judge(self, call, output):
        with torch.device(DEVICE):
            gap = shortfall(self._reference, call.prompt, output)
        if not gap <= self.tolerance or len(output) != call.tokens:
            self._failures.append(
                f"wrong answer: {call} trails by {gap:.3g}; {output} after {call.prompt}"
            )
        return gap
