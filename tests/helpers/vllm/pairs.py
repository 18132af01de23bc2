"""A real prefiller and decoder, with the model in transformers as the judge of their tokens."""

import re
from dataclasses import dataclass, field

from tests.helpers.models import make_model, shortfall
from tests.helpers.peers import until
from tests.helpers.vllm.servers import FIXED_CACHE, GPU, MEASURED_CACHE, Server


@dataclass(frozen=True)
class Case:
    """How a pair is started, and what is expected of it."""

    kind: str
    flags: tuple = ()
    env: dict = field(default_factory=dict)
    transfer: dict = field(default_factory=dict)
    roles: tuple = ("kv_producer", "kv_consumer")
    graphs: str = "FULL_AND_PIECEWISE"
    vmm: bool = False  # The prefiller measures its memory, as vLLM does by default.
    backend: str = "shm" if GPU else "shm-ring"
    tolerance: float = 0.15 if GPU else 0  # In logits. A random token trails by about 4.7.


def forced(backend, **options):
    """Return the part of a transfer config that forces one transport."""
    return {"kv_connector_extra_config": {"backend": backend, **options}}


LLAMA = Case("llama", vmm=GPU)
FULL_ATTENTION = "llama", "deepseek_v3", "olmo2"


@dataclass
class Pair:
    reference: object  # The same model in transformers.
    prefiller: Server
    decoder: Server
    case: Case = LLAMA
    # The hand-off is direct, between engines of this version that have no drafter.
    may_load_all: bool = True

    @classmethod
    def start(cls, case, folder):
        """Start both engines, under different paths to the model, without waiting for them."""
        reference = make_model(case.kind, folder / "model", GPU)
        (folder / "same model").symlink_to(folder / "model")

        def start(model, log, role, memory):
            flags = [*memory, *case.flags]
            return Server(folder / model, folder / log, role, flags, case.env, **case.transfer)

        memory = MEASURED_CACHE if case.vmm else FIXED_CACHE
        prefiller = start("model", "prefiller.log", case.roles[0], memory)
        decoder = start("same model", "decoder.log", case.roles[1], FIXED_CACHE)
        return cls(reference, prefiller, decoder, case)

    def backends(self):
        """Return the transports over which the decoder says that it loads."""
        log = self.decoder.log.read_text()
        return set(re.findall(r"kvconn: loading from .*? over (\S+):", log))

    def stop(self):
        try:
            self.prefiller.stop()
        finally:
            self.decoder.stop()

    def judge(self, prompt, output):
        assert len(output) == 12
        gap = shortfall(self.reference, prompt, output)
        print(f"{len(prompt)} tokens: shortfall {gap:.3f}")
        assert gap <= self.case.tolerance

    def decode(self, prompt, params, loads, **extra):
        """Assert a right answer for which exactly `loads` of the prompt's tokens were loaded."""
        loaded = self.decoder.loaded_tokens()
        total = self.decoder.metric("prompt_tokens_total")
        failures = self.failed_peer_loads()
        self.judge(prompt, self.decoder.decode(prompt, params, **extra))
        until(lambda: self.decoder.metric("prompt_tokens_total") > total)
        assert self.decoder.loaded_tokens() - loaded == loads
        # vLLM counts a load at the first token, which can come before the load fails.
        assert self.failed_peer_loads() == failures

    def failed_peer_loads(self):
        return self.decoder.log.read_text(errors="replace").count("kvconn: the load of")

    def loads_all(self):
        """Return whether the decoder loads the prompt's last token too; see docs/first-token.md."""
        return self.may_load_all and self.reference.config.model_type in FULL_ATTENTION

    def hand_off(self, prompt, loads=None):
        """Prefill and decode. By default all of the prompt that can be loaded must be."""
        if loads is None:
            loads = len(prompt) if len(prompt) > 1 and self.loads_all() else len(prompt) - 1
        self.decode(prompt, self.prefiller.prefill(prompt), loads)

    def wait_free(self):
        """Assert that both engines free their blocks far sooner than a lease would expire."""
        until(lambda: not (self.prefiller.holds_blocks() or self.decoder.holds_blocks()), 10)
