"""The two ends of a trial hand-off, each in a process of its own and made as an engine's are."""

import hashlib
import logging
import os
import secrets
import time
from collections.abc import Mapping
from logging.handlers import BufferingHandler

import kvconn
from kvconn.cli.bench.sample import Sample
from kvconn.cli.bench.shapes import SHAPES
from kvconn.cli.doctor.settings import Settings
from kvconn.config.secret import load_secret
from kvconn.handoff.protocol.tickets import Ticket
from kvconn.handoff.transports import registry
from kvconn.net.wire import read_signed

MODEL = {"weights": "kvconn doctor"}
SHAPE, TOKENS = SHAPES["llama-8b"], 256  # 32 MiB, in a cache of 64
PROMPT = list(range(TOKENS))


class Side:
    def __init__(self, settings: Settings, env: Mapping[str, str], serve: bool) -> None:
        os.dup2(2, 1)  # libraries print, and standard output is for the findings
        os.environ.update(env)  # before CUDA reads it
        self.sample = Sample(SHAPE, TOKENS, settings.device or "cpu", secrets.randbits(32))
        self.connector = kvconn.Connector(self.sample.cache, serve=serve, **settings.typed)

    def digest(self) -> bytes:
        """Two hosts need not draw the same random numbers, so they compare digests."""
        pages = self.sample.pages.cpu()[:, self.sample.blocks]
        return hashlib.sha256(pages.contiguous().numpy().data).digest()


class Prefiller(Side):
    def __init__(self, settings: Settings, env: Mapping[str, str]) -> None:
        super().__init__(settings, env, serve=True)
        self._producer = kvconn.Producer(MODEL, [self.connector.endpoint], **settings.typed)
        self._secret = load_secret(settings.options.secret_file)

    def offer(self) -> str:
        self._producer.ended()
        return self._producer.offer(secrets.token_hex(8), PROMPT, self.sample.blocks, written=True)

    def places(self) -> list[str]:
        """Every `ip:port` that a decoder is told to dial."""
        leases = read_signed(self._secret, Ticket, self.offer()).address.removeprefix("tcp://")
        links = {a.partition("@")[2] for a in self.connector.endpoint.addresses.values()}
        return [*links - {""}, leases]

    def close(self) -> None:
        self._producer.close()
        self.connector.close()


class Decoder(Side):
    def __init__(self, settings: Settings, env: Mapping[str, str]) -> None:
        super().__init__(settings, env, serve=False)
        self._consumer = kvconn.Consumer(MODEL, [self.connector.endpoint], **settings.typed)
        self._log = BufferingHandler(capacity=100)
        registry.log.addHandler(self._log)
        registry.log.setLevel(logging.INFO)

    def poison(self) -> None:
        self.sample.poison()

    def load(self, ticket: str) -> tuple[kvconn.Result, float]:
        """With the seconds from claim to release."""
        began = time.perf_counter()
        self._consumer.claim("trial", ticket, PROMPT)
        try:
            load = kvconn.Load("trial", self._consumer.grant("trial"), self.sample.blocks)
            self.connector.bind(kvconn.Step([load]))
            self.connector.clear()
            (result,) = self.connector.poll(timeout=None)
        finally:
            self._consumer.release("trial")
        if result.error:
            raise kvconn.TransferError(result.error)
        return result, time.perf_counter() - began

    def choice(self) -> tuple[str, bool]:
        """What an engine would log of its back end, and whether as a warning."""
        record = self._log.buffer[-1]
        return record.getMessage().partition(" over ")[2], record.levelno >= logging.WARNING

    def close(self) -> None:
        registry.log.removeHandler(self._log)
        registry.log.setLevel(logging.NOTSET)
        self._consumer.close()
        self.connector.close()
