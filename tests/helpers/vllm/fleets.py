"""Any number of real engines of one model, which may share a store."""

from contextlib import ExitStack

from tests.helpers.models import make_model, random_prompt, save_tokenizer
from tests.helpers.peers import until
from tests.helpers.store.places import place
from tests.helpers.vllm.pairs import Pair
from tests.helpers.vllm.servers import FIXED_CACHE, GPU, Server


class Fleet(ExitStack):
    """A model on disk, a store of the given kind if there is one, and the engines started so far.

    A test of a store keeps the engines that it starts as `writer` and `reader`.
    """

    def __init__(self, store_kind, model, folder):
        super().__init__()
        self.folder = folder
        self.reference = make_model(model, folder / "model", GPU)
        save_tokenizer(folder / "model")
        self.options = {}
        self.server = None
        if store_kind:
            options, self.server = self.enter_context(place(store_kind, folder))
            # Tests count the loaded tokens, and a busy host can make any store seem slow.
            self.options = options | {"store_skip_slow": False}

    def start(
        self,
        name,
        role,
        *flags,
        model="model",
        env=None,
        memory=FIXED_CACHE,
        transfer=None,
        **options,
    ):
        """Start an engine without waiting for it. `options` are kvconn's."""
        env = {"VLLM_SERVER_DEV_MODE": "1", **(env or {})}
        transfer = {"kv_connector_extra_config": self.options | options, **(transfer or {})}
        log = self.folder / f"{name}.log"
        server = Server(self.folder / model, log, role, [*memory, *flags], env, **transfer)
        self.callback(server.stop)
        return server

    def pair(self, prefiller, decoder):
        """Wait for two engines, and return them as a pair."""
        return Pair(self.reference, prefiller.wait_ready(), decoder.wait_ready())

    def ask(self, server, prompt, loads, reference=None, **extra):
        """Assert a right answer with exactly `loads` tokens from the store, and await its saves."""
        Pair(reference or self.reference, server, server).decode(prompt, None, loads, **extra)
        settle(server)

    def converse(self, server, prompt, answer_tokens, params=None):
        """Have a prompt answered, await the saves, and return the prompt of the next turn."""
        reply = server.complete(prompt, answer_tokens, kv_transfer_params=params)
        settle(server)
        return [*prompt, *reply["choices"][0]["token_ids"], *random_prompt(20, "question")]

    def hand_off(self, prompt, loads=None):
        """By default, the hand-off must load as much as one through the store does."""
        pair = Pair(self.reference, self.writer, self.reader, may_load_all=False)
        pair.hand_off(prompt, loads)
        pair.wait_free()


def settle(server):
    """Empty vLLM's own prefix cache, which works only once no block is held."""
    until(lambda: "true" in server.call("/reset_prefix_cache", {}), 30)


def warnings(server):
    """Return the engine's warnings about its store."""
    lines = server.log.read_text().splitlines()
    return [line for line in lines if "is degraded" in line]
