"""Pairs of real vLLM servers: on the GPU if there is one, else on the CPU through the shim."""

import re
from dataclasses import dataclass, field

from tests.helpers.models import make_model, shortfall
from tests.helpers.peers import until
from tests.helpers.vllm.servers import FIXED_CACHE, GPU, Server


@dataclass(frozen=True)
class Case:
    kind: str
    flags: tuple = ()
    env: dict = field(default_factory=dict)
    transfer: dict = field(default_factory=dict)
    roles: tuple = ("kv_producer", "kv_consumer")
    graphs: str = "FULL_AND_PIECEWISE"
    vmm: bool = False  # the prefiller measures its memory, as it does by default
    backend: str = "shm" if GPU else "shm-ring"
    tolerance: float = 0.15 if GPU else 0  # of a logit; a token at random trails by about 4.7


def forced(backend, **options):
    return {"kv_connector_extra_config": {"backend": backend, **options}}


BY_PATH = {"kv_connector_module_path": "kvconn.engines.vllm"}
CASES = {
    "llama": Case("llama", vmm=GPU),
    "mla": Case("deepseek_v3", env={"VLLM_MLA_DISABLE": "0"}),
    "mla-off": Case("deepseek_v3", env={"VLLM_MLA_DISABLE": "1"}),
    "olmo2": Case("olmo2", transfer=BY_PATH, roles=("kv_both", "kv_both")),
}
if GPU:
    PIECEWISE = ('--compilation-config={"cudagraph_mode":"PIECEWISE"}',)
    CASES |= {
        "llama-piecewise": Case("llama", PIECEWISE, graphs="PIECEWISE"),
        "llama-fp8-ring": Case(
            "llama",
            ("--kv-cache-dtype=fp8",),
            transfer={"kv_connector_extra_config": {"map_gpu": "false"}},
            backend="shm-ring",
            tolerance=1.5,
        ),
        "llama-tcp": Case("llama", transfer=forced("tcp"), backend="tcp"),
        "mla-nccl": Case("deepseek_v3", transfer=forced("nccl"), backend="nccl"),
    }


@dataclass
class Pair:
    reference: object  # the model in transformers
    prefiller: Server
    decoder: Server
    case: Case = CASES["llama"]

    @classmethod
    def start(cls, case, folder):
        reference = make_model(case.kind, folder / "model", GPU)
        (folder / "same model").symlink_to(folder / "model")

        def start(model, log, role, memory):
            flags = [*memory, *case.flags]
            return Server(folder / model, folder / log, role, flags, case.env, **case.transfer)

        memory = ["--gpu-memory-utilization=0.1"] if case.vmm else FIXED_CACHE
        prefiller = start("model", "prefiller.log", case.roles[0], memory)
        if case.vmm:  # it would take a neighbour's memory for its own
            prefiller.wait_ready()
        decoder = start("same model", "decoder.log", case.roles[1], FIXED_CACHE)
        return cls(reference, prefiller, decoder, case)

    def backends(self):
        return set(
            re.findall(r"kvconn: loading from .*? over (\S+):", self.decoder.log.read_text())
        )

    def stop(self):
        self.prefiller.stop()
        self.decoder.stop()

    def judge(self, prompt, output):
        assert len(output) == 12
        gap = shortfall(self.reference, prompt, output)
        print(f"{len(prompt)} tokens: shortfall {gap:.3f}")
        assert gap <= self.case.tolerance

    def decode(self, prompt, params, loads, **extra):
        """Decode rightly, with exactly `loads` of the prompt's tokens coming from the peer."""
        before, total = self.decoder.loaded_tokens(), self.decoder.metric("prompt_tokens_total")
        self.judge(prompt, self.decoder.decode(prompt, params, **extra))
        until(lambda: self.decoder.metric("prompt_tokens_total") > total)
        assert self.decoder.loaded_tokens() - before == loads

    def hand_off(self, prompt, loads=None):
        self.decode(
            prompt, self.prefiller.prefill(prompt), len(prompt) - 1 if loads is None else loads
        )

    def wait_free(self):
        """Far sooner than a lease would expire."""
        until(lambda: not (self.prefiller.holds_blocks() or self.decoder.holds_blocks()), 10)
