"""The worker extension of the DeepSeek engines. Importing it installs the stand-ins."""

import os
import re

import torch
from vllm.v1.worker.gpu.cudagraph_utils import ModelCudaGraphManager
from vllm.v1.worker.gpu.sample import logprob

from kvconn.cache.groups import NULL_BLOCK, BlockTables
from kvconn.engines.vllm.connector import KVConnConnector
from tests.helpers.vllm.deepseek import KERNELS, hopper, layouts, models


def _token_logprobs(logits, tokens):
    """Triton's interpreter would spend more time on these than on all else in a step."""
    return logits.float().log_softmax(-1).gather(1, tokens.long())


if not torch.cuda.is_available():
    torch.compiler.set_stance("force_eager")  # The CPU's runner would compile its logprobs.
    models.replace(logprob, "compute_token_logprobs", _token_logprobs)
models.install_common()
if os.environ[KERNELS] == "torch":
    models.install_torch_kernels()
else:
    hopper.install_vllm_kernels()


def _poison(tensor, blocks):
    """Fill blocks with bytes that are wrong, and yet finite in every format."""
    raw = tensor.view(torch.uint8)
    raw[blocks] = torch.randint(0x30, 0x48, raw.shape[1:], dtype=torch.uint8, device=raw.device)


class Spy:
    """Holds the cache that vLLM gave the connector, and the loads that are running."""

    def __init__(self):
        self.tensors = {}
        self.groups = {}  # The index of each layer's block table.
        self.loads = {}
        self.skipped = []  # The layers that a load leaves poisoned.
        self.drafts = []
        self.full_replays = 0  # Of the model's own graphs, and not the drafter's.

    def after(self, owner, name, observe):
        """Call `observe` with the result and the arguments of each call of a method."""
        method = getattr(owner, name)

        def observed(*args, **kwargs):
            result = method(*args, **kwargs)
            observe(result, *args, **kwargs)
            return result

        setattr(owner, name, observed)

    def note_cache(self, _result, connector, tensors):
        self.tensors = tensors
        for index, group in enumerate(connector._cache_config.kv_cache_groups):
            self.groups |= dict.fromkeys(group.layer_names, index)

    def note_loads(self, _result, _connector, metadata):
        self.loads |= {load.request_id: load for load in metadata.step.loads}

    def undo_skipped_layers(self, results, *_):
        for request_id in results.finished_recving:
            tables = BlockTables.of(self.loads.pop(request_id).blocks)
            for name in self.skipped:
                blocks = [block for block in tables[self.groups[name]] if block != NULL_BLOCK]
                _poison(self.tensors[name], blocks)

    def note_drafts(self, drafts, input_batch, *args, **kwargs):
        """Keep the tensors where they are, since waiting for the GPU could hide a race."""
        rejected = kwargs["num_rejected"] if "num_rejected" in kwargs else args[5]
        lengths = input_batch.seq_lens[: len(drafts)] - rejected[: len(drafts)]
        self.drafts.append(torch.cat([lengths[:, None], drafts], 1))

    def note_full_replay(self, *_):
        self.full_replays += 1


spy = Spy()
spy.after(KVConnConnector, "register_kv_caches", spy.note_cache)
spy.after(KVConnConnector, "bind_connector_metadata", spy.note_loads)
spy.after(KVConnConnector, "get_transfer_results", spy.undo_skipped_layers)
spy.after(ModelCudaGraphManager, "run_fullgraph", spy.note_full_replay)


class Extension:
    """The calls that a test makes through `/collective_rpc`."""

    @torch.inference_mode()
    def poison_cache(self):
        for tensor in spy.tensors.values():
            _poison(tensor, slice(1, None))
        torch.accelerator.synchronize()

    def skip_in_loads(self, pattern):
        """Make loads leave the layers that match `pattern` poisoned."""
        spy.skipped = [name for name in spy.tensors if re.search(pattern, name)]

    def reading_errors(self):
        return layouts.reading_errors(self.device)

    def full_replays(self):
        return spy.full_replays

    def watch_drafts(self):
        spy.after(self.model_runner.speculator, "propose", spy.note_drafts)

    def take_drafts(self):
        """Return each proposal since the last call, as the tokens computed and then the drafts."""
        rows = [row for step in spy.drafts for row in step.tolist()]
        spy.drafts.clear()
        return rows
