"""Restarting every engine and proxy of a fleet in turn, while clients keep sending requests."""

import contextlib
import itertools
import json
import os
import re
import signal

import psutil
import pytest

from tests.helpers.models import random_prompt, shortfall
from tests.helpers.peers import until
from tests.helpers.vllm.pairs import LLAMA
from tests.helpers.vllm.proxies import Proxy
from tests.helpers.vllm.servers import FIXED_CACHE, Server
from tests.helpers.vllm.traffic import PROMPT_TOKENS, Traffic, completion, posted, streamed_tokens

pytestmark = [pytest.mark.engine, pytest.mark.long_on_gpu]

PATIENCE = 180  # Every limit is this long, so that none ends a request on a slow machine.
LONG_ANSWER = 300


@contextlib.contextmanager
def core_frozen(engine):
    """Freeze the process that runs the engine's model, while its HTTP server goes on."""
    core = psutil.Process(int(re.search(r"\(EngineCore\w* pid=(\d+)\)", engine.log.read_text())[1]))
    core.suspend()
    try:
        yield
    finally:
        core.resume()


class Site(contextlib.ExitStack):
    """Two proxies in front of two prefillers and two decoders, with the means to restart each."""

    def start(self, fleet, folder):
        self._model = fleet.folder / "model"
        self._logs = (folder / f"{number}.log" for number in itertools.count())
        self.prefillers = [self._engine("kv_producer") for _ in range(2)]
        # With several API servers, vLLM alone cuts every stream at the signal.
        self.decoders = [self._engine("kv_consumer", f"--api-server-count={n}") for n in (1, 2)]
        for engine in self.prefillers + self.decoders:
            engine.wait_ready()
        self.proxies = [self._proxy() for _ in range(2)]

    def restart_engine(self, engines, index, role):
        """Send SIGTERM while requests are open, and then start a new engine at the same URL."""
        old = engines[index]
        body = completion(random_prompt(1, old.url), LONG_ANSWER, stream=True)
        with posted(old, body) as stream:
            first_line = stream.readline()
            with core_frozen(old):  # No request can end before the proxies know of the drain.
                until(lambda: self._total("engine_calls", old.url) >= 2, PATIENCE)
                os.kill(old.process.pid, signal.SIGTERM)
                until(lambda: self._states(old) == ["draining", "draining"], PATIENCE)
            assert len(streamed_tokens(first_line + stream.read())) == LONG_ANSWER
        assert old.process.wait(PATIENCE) == 0
        log = old.log.read_text()
        assert "force killing" not in log
        assert "kvconn: ending" not in log

        new = self._engine(role, f"--port={old.url.rpartition(':')[2]}")
        new.url = old.url
        engines[index] = new.wait_ready()
        for proxy in self.proxies:
            proxy.wait_healthy(2, 2)

    def restart_proxy(self, index):
        """Send SIGTERM while requests are open. The load balancer has to notice it by itself."""
        old = self.proxies[index]
        assert old.total("engine_failures_total") == 0
        decoder = self.decoders[0]
        with core_frozen(decoder):
            until(lambda: old.total("engine_calls", decoder.url), PATIENCE)
            old.process.terminate()
            until(lambda: old.try_call("/health", PATIENCE).status is None, PATIENCE)
        assert old.process.wait(PATIENCE) == 0
        self.proxies[index] = self._proxy()

    def _total(self, *metric):
        return sum(proxy.total(*metric) for proxy in self.proxies)

    def _states(self, engine):
        """Return the state in which each proxy lists the engine."""
        listings = [json.loads(proxy.call("/kvconn/engines")) for proxy in self.proxies]
        engines = [listed for listing in listings for listed in listing["engines"]]
        return [listed["state"] for listed in engines if listed["url"] == engine.url]

    def _engine(self, role, *flags):
        flags = [*FIXED_CACHE, f"--shutdown-timeout={PATIENCE}", *flags]
        options = {"kv_connector_extra_config": {"timeout": PATIENCE, "lease": PATIENCE}}
        engine = Server(self._model, next(self._logs), role, flags, **options)
        self.callback(engine.stop)
        return engine

    def _proxy(self):
        flags = ["--shutdown-delay=2", f"--shutdown-timeout={PATIENCE}", f"--timeout={PATIENCE}"]
        proxy = self.enter_context(Proxy(next(self._logs), self.prefillers, self.decoders, *flags))
        proxy.wait_healthy(2, 2)
        return proxy


def test_a_rolling_restart_of_every_process_fails_no_request(shared_fleet, tmp_path):
    with Site() as site:
        site.start(shared_fleet, tmp_path)
        decoders = list(site.decoders)
        with Traffic(site.proxies, clients=8) as traffic:
            for index in range(2):
                traffic.wait_for_answers(16)
                site.restart_engine(site.prefillers, index, "kv_producer")
                traffic.wait_for_answers(16)
                assert site.decoders[index].loaded_tokens()
                site.restart_engine(site.decoders, index, "kv_consumer")
                traffic.wait_for_answers(16)
                site.restart_proxy(index)
            traffic.wait_for_answers(16)

        for decoder in site.decoders:
            assert decoder.loaded_tokens()
            # Each proxy's question about legs is a prompt of one token.
            assert decoder.tokens_from("local_compute") < PROMPT_TOKENS
        for decoder in decoders + site.decoders:
            assert not re.search("kvconn: (computing request|the load of)", decoder.log.read_text())
        assert {answer.way for answer in traffic.answers} == {"at-once", "in-turn"}
        for answer in traffic.answers:
            gap = shortfall(shared_fleet.reference, answer.prompt, answer.tokens)
            assert gap <= LLAMA.tolerance

        # The proxies have checked this engine since it started, and the test has scraped it.
        log = site.decoders[0].log.read_text()
        assert log.count('"GET /health HTTP/1.1" 200') == 1  # The test's own, in `wait_ready`.
        assert '"GET /metrics' in log
