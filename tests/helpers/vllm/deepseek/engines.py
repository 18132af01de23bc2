"""A prefiller and a decoder of one DeepSeek model, and the same engine with no connector."""

import json
import math
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import NamedTuple

import pytest

from tests.helpers.models import VOCAB
from tests.helpers.store.places import place
from tests.helpers.vllm.deepseek import KERNELS
from tests.helpers.vllm.fleets import settle
from tests.helpers.vllm.servers import GPU, Server

DRAFT_TOKENS = 3
ANSWER_TOKENS = 8
LOGPROBS = 20
# With vLLM's kernels, a token may trail the best by this logprob. A random one trails by about 3.7.
TOLERANCE = 0.5

_COMMON = {
    "vocab_size": VOCAB,
    "max_position_embeddings": 4096,
    "dtype": "bfloat16",
    "hidden_size": 128,
    "moe_intermediate_size": 128,
    "q_lora_rank": 64,
    "num_attention_heads": 2,
    "index_n_heads": 4,
    "index_topk": 16,
    "num_nextn_predict_layers": 1,
}
# vLLM's kernels take only sizes like those of the real models.
_FOR_VLLM_KERNELS = {
    "hidden_size": 1024,
    "q_lora_rank": 512,
    "num_attention_heads": 16,
    "index_n_heads": 64,
    "index_topk": 128,
}
_CONFIGS = {
    "v32": {
        "model_type": "deepseek_v32",
        "architectures": ["DeepseekV32ForCausalLM"],
        "num_hidden_layers": 2,
        "intermediate_size": 128,
        "first_k_dense_replace": 3,  # It has no experts, not even in the drafter.
    },
    "v4": {
        "model_type": "deepseek_v4",
        "architectures": ["DeepseekV4ForCausalLM"],
        "num_hidden_layers": 3,
        "compress_ratios": [0, 4, 128],
        "o_groups": 2,
        "o_lora_rank": 128,
    },
}
# On a CPU vLLM would choose other classes, which have no drafter for V4.
_CLASSES = {
    "DeepseekV32ForCausalLM": "vllm.models.deepseek_v32.nvidia.model:DeepseekV32ForCausalLM",
    "DeepseekV32MTPModel": "vllm.models.deepseek_v32.nvidia.mtp:DeepseekV32MTP",
    "DeepseekV4ForCausalLM": "vllm.models.deepseek_v4.nvidia.model:DeepseekV4ForCausalLM",
    "DeepSeekV4MTPModel": "vllm.models.deepseek_v4.nvidia.mtp:DeepSeekV4MTP",
}


@dataclass(frozen=True)
class Setup:
    model: str
    mtp: bool = False
    kernels: str = "torch"
    more_flags: tuple = ()

    @property
    def is_exact(self):
        """Whether a prompt's result is the same however it is batched and cut."""
        return self.kernels == "torch"

    def config(self):
        config = _COMMON | _CONFIGS[self.model] | ({} if self.is_exact else _FOR_VLLM_KERNELS)
        heads = config["num_attention_heads"] if self.model == "v32" else 1
        return config | {"num_key_value_heads": heads}

    def flags(self):
        flags = [
            "--load-format=dummy",
            "--tokenizer-mode=hf",  # DeepSeek's own mode would look for a tokenizer.
            "--return-tokens-as-token-ids",
            "--dtype=bfloat16",
            "--kv-cache-dtype=fp8_ds_mla",
            f"--block-size={64 if self.model == 'v32' else 256}",
            f"--kv-cache-memory-bytes={(16 if self.model == 'v32' else 96) << 20}",
            "--worker-extension-cls=tests.helpers.vllm.deepseek.worker.Extension",
        ]
        if self.mtp:
            drafter = {"method": "mtp", "num_speculative_tokens": DRAFT_TOKENS}
            flags.append(f"--speculative-config={json.dumps(drafter)}")
        flags += self._gpu_flags() if GPU else [f"--model-class-overrides={json.dumps(_CLASSES)}"]
        return [*flags, *self.more_flags]

    def _gpu_flags(self):
        # The warm-ups would compile the kernels that the stand-ins replace.
        kernels = {"enable_jit_warmup": False, "enable_cutedsl_warmup": False}
        flags = ["--gpu-memory-utilization=0.03", f"--kernel-config={json.dumps(kernels)}"]
        if self.model == "v32":
            # By default a short prefill would read its own KV unquantized, and so differ more.
            attention = {"backend": "FLASHMLA_SPARSE", "sparse_mla_force_mqa": True}
            flags.append(f"--attention-config={json.dumps(attention)}")
        if self.kernels == "torch":  # The stand-ins have no breaks for piecewise graphs.
            flags.append('--compilation-config={"cudagraph_mode":"FULL_DECODE_ONLY"}')
        return flags


class Answer(NamedTuple):
    tokens: list
    logprobs: list  # For each token, the logprobs of the likeliest few.


def ask(server, prompt, params=None, count=ANSWER_TOKENS):
    reply = server.complete(prompt, count, kv_transfer_params=params, logprobs=LOGPROBS)
    choice = reply["choices"][0]
    return Answer(choice["token_ids"], choice["logprobs"]["top_logprobs"])


def prefill(server, prompt):
    """A decoder takes the prefiller's token only if both were asked for the same logprobs."""
    return server.prefill(prompt, logprobs=LOGPROBS)


def same_answers(ours, theirs):
    logprobs = [pytest.approx(likeliest, abs=1e-4) for likeliest in theirs.logprobs]
    return ours.tokens == theirs.tokens and ours.logprobs == logprobs


def same_drafts(ours, theirs):
    """Compare the positions at which both drafted. A decoder skips the prefiller's token."""
    positions = ours.keys() & theirs.keys()
    assert positions
    return all(ours[position] == theirs[position] for position in positions)


def call_worker(server, method, *args):
    reply = server.call("/collective_rpc", {"method": method, "args": args})
    return json.loads(reply)["results"][0] if reply else None


class Engines(ExitStack):
    """The `prefiller` and the `decoder` share a store. The `plain` engine is their judge."""

    def __init__(self, setup, folder):
        super().__init__()
        self.setup = setup
        self._folder = folder
        (folder / "model").mkdir()
        (folder / "model" / "config.json").write_text(json.dumps(setup.config()))
        store, _ = self.enter_context(place("file", folder))
        # Tests count the loaded tokens, and a busy host can make any store seem slow.
        self._options = store | {"store_skip_slow": False}
        self.plain = self.start("plain", None)
        self.prefiller = self.start("prefiller", "kv_producer")
        self.decoder = self.start("decoder", "kv_consumer")

    def start(self, name, role, **options):
        server = Server(
            self._folder / "model",
            self._folder / f"{name}.log",
            role,
            self.setup.flags(),
            {"VLLM_SERVER_DEV_MODE": "1", KERNELS: self.setup.kernels},
            with_triton=self.setup.mtp,
            kv_connector_extra_config=self._options | options,
        )
        self.callback(server.stop)
        return server

    def wait_ready(self):
        for server in self.plain, self.prefiller, self.decoder:
            server.wait_ready()
            if self.setup.mtp:
                call_worker(server, "watch_drafts")
        return self

    def forget(self, server):
        """Empty an engine's prefix cache and poison its memory, so that only a load can help it."""
        settle(server)
        call_worker(server, "poison_cache")

    @contextmanager
    def loading(self, tokens):
        """Poison the decoder, and assert that it then loads exactly `tokens` with no failure."""
        decoder = self.decoder
        self.forget(decoder)
        before = decoder.loaded_tokens()
        yield
        settle(decoder)
        loaded = decoder.loaded_tokens() - before
        assert loaded == tokens, f"{loaded} tokens were loaded, and not {tokens}"
        assert "kvconn: the load of" not in decoder.log.read_text(errors="replace")

    def judge(self, prompt, answer):
        """Assert that the engine with no connector gives the same answer."""
        expected = ask(self.plain, prompt, count=len(answer.tokens))
        if self.setup.is_exact:
            assert same_answers(answer, expected), f"{len(prompt)}: {answer} is not {expected}"
            return
        # After a near tie the answers part, so the judge is asked again from there.
        for index, token in enumerate(answer.tokens):
            logprobs = expected.logprobs[index]
            gap = max(logprobs.values()) - logprobs.get(f"token_id:{token}", -math.inf)
            assert gap <= TOLERANCE, (
                f"token {index} after a prompt of {len(prompt)} trails by {gap}"
            )
            if token != expected.tokens[index] and index + 1 < len(answer.tokens):
                rest = Answer(answer.tokens[index + 1 :], answer.logprobs[index + 1 :])
                return self.judge(prompt + answer.tokens[: index + 1], rest)

    def take_drafts(self, server, prompt):
        """Return by position what an engine has drafted, since the last call, after `prompt`."""
        answer = range(len(prompt), len(prompt) + ANSWER_TOKENS)
        rows = call_worker(server, "take_drafts") if self.setup.mtp else []
        return {position: drafts for position, *drafts in rows if position in answer}

    def answer(self, prompt, params, loads):
        """Return the decoder's answer and its drafts, for which it must load `loads` tokens."""
        self.take_drafts(self.decoder, prompt)
        with self.loading(loads):
            answer = ask(self.decoder, prompt, params)
        return answer, self.take_drafts(self.decoder, prompt)

    def check(self, prompt, params, loads):
        """Assert that the decoder loads `loads` tokens, and then answers and drafts rightly."""
        answer, drafts = self.answer(prompt, params, loads)
        self.take_drafts(self.plain, prompt)
        self.judge(prompt, answer)
        # A drafter's KV cannot change the answer, so only the drafts show that it is right.
        if self.setup.mtp and self.setup.is_exact:
            assert same_drafts(drafts, self.take_drafts(self.plain, prompt))
