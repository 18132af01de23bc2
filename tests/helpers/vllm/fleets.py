"""Real vLLM servers that share a store."""

from contextlib import ExitStack

from tests.helpers.models import make_model
from tests.helpers.peers import until
from tests.helpers.store.places import place
from tests.helpers.vllm.pairs import Pair
from tests.helpers.vllm.servers import FIXED_CACHE, GPU, Server


class Fleet(ExitStack):
    """Its user starts a `writer` and a `reader`."""

    def __init__(self, kind, model, folder):
        super().__init__()
        self.kind, self.folder = kind, folder
        self.reference = make_model(model, folder / "model", GPU)
        self.options, self.server = self.enter_context(place(kind, folder))

    def start(self, name, role, *flags, model="model", env=None, memory=FIXED_CACHE, **options):
        env = {"VLLM_SERVER_DEV_MODE": "1", **(env or {})}
        server = Server(
            *(self.folder / model, self.folder / f"{name}.log", role, [*memory, *flags], env),
            kv_connector_extra_config=self.options | options,
        )
        self.callback(server.stop)
        return server

    def ask(self, server, prompt, loads, reference=None, **extra):
        """A right answer with exactly `loads` tokens from the store, and then its saves' end."""
        Pair(reference or self.reference, server, server).decode(prompt, None, loads, **extra)
        settle(server)

    def hand_off(self, prompt):
        pair = Pair(self.reference, self.writer, self.reader)
        pair.hand_off(prompt)
        pair.wait_free()


def settle(server):
    """Empty vLLM's own prefix cache, which works only once no block is held."""
    until(lambda: "true" in server.call("/reset_prefix_cache", {}), 30)


def warnings(server):
    return [line for line in server.log.read_text().splitlines() if "is costing hits" in line]
