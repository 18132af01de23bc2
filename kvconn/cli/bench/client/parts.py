"""The measurements of a run. Each compares several paths on one link, and yields rows."""

import http.client
import math
import random
import statistics
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, suppress
from functools import partial
from typing import Any

import numpy as np

from kvconn.cli.bench.client import deployment, paths, timing
from kvconn.cli.bench.client.deployment import Deployment, Target
from kvconn.cli.bench.client.network import Network
from kvconn.cli.bench.client.results import FailureRow, Row, SharingRow, ThroughputRow, TimeRow
from kvconn.cli.bench.client.settings import (
    SECOND_TURN,
    SHARING,
    STEADY,
    THROUGHPUT,
    TOKENS,
    Link,
    Settings,
)
from kvconn.cli.bench.client.timing import REQUEST_SECONDS, Counts, Reply, request_body, time_stream
from kvconn.executor import Executor
from kvconn.proxy.record import HandOff

# A server that fails, or whose reply lacks a field, causes one of these.
ERRORS = (OSError, ValueError, LookupError, TypeError, http.client.HTTPException)

PAUSE_SECONDS = 0.02  # Between two requests, the engines finish their steps and free their blocks.
TYPICAL_TOKENS = 4096
WARM_UPS = 3
MAX_WARM_UPS = 10

FIRST_ANSWER_TOKENS = 8
NEXT_QUESTION_TOKENS = 64

STEADY_TOKENS = 1024
STEADY_REQUESTS_PER_REPEAT = 7
MAX_STEADY_CLIENTS = 256

THROUGHPUT_CLIENTS = 3
THROUGHPUT_ROUNDS = 2

SHORT_TOKENS = 16
GENERATED_TOKENS = 32


class Series:
    """The replies to like requests on one path, and what its engines counted for them."""

    def __init__(self, target: Target) -> None:
        self.target = target
        self.replies: list[Reply] = []
        self.prompt_tokens = 0
        self.shaped_bytes = 0
        self.counts = Counts()  # Those of the engine that answers.
        self.prefill_seconds: list[float] = []

    def add(self, replies: Sequence[Reply], tokens: int) -> None:
        """Add replies to prompts of this size, which are all that came since the last reading."""
        self.replies += replies
        self.prompt_tokens += tokens * len(replies)
        counts = self.target.decoder.take(len(replies))
        self.counts.add(counts)
        if self.target.prefiller:
            counts = self.target.prefiller.take()
        if counts[timing.FINISHED]:
            self.prefill_seconds.append(counts[timing.PREFILL_SECONDS] / counts[timing.FINISHED])


class Bench:
    """Measures on one link, which the network must have in use. The main thread owns it.

    A path that fails gives a FailureRow, and is left out of the rest of that measurement.
    """

    def __init__(self, settings: Settings, servers: Deployment, network: Network, link: Link):
        self._settings = settings
        self._servers = servers
        self._network = network
        self._link = link
        self._prompt = servers.model.random_prompt
        self._targets: list[Target] = []
        self._failures: list[FailureRow] = []

    def measure(self, part: str, names: Sequence[str]) -> Iterator[Row]:
        measurements = {
            TOKENS: self._tokens,
            SECOND_TURN: self._second_turn,
            STEADY: self._steady,
            THROUGHPUT: self._throughput,
            SHARING: self._sharing,
        }
        for name in names:
            try:
                target = self._servers.target(name, self._link)
                self._warm_up(target)
                self._targets.append(target)
            except ERRORS as error:
                yield self._failure(name, error)
        try:
            for row in measurements[part]():
                yield from self._take_failures()
                yield row
        except ERRORS as error:
            yield self._failure(part, error)
        yield from self._take_failures()

    def _tokens(self) -> Iterator[Row]:
        def ask(tokens: int, series: Series) -> None:
            self._time(series, self._prompt(tokens))

        return self._at_each_size(TOKENS, ask)

    def _second_turn(self) -> Iterator[Row]:
        def ask(tokens: int, series: Series) -> None:
            question = self._prompt(tokens)
            reply = series.target.client.complete(question, FIRST_ANSWER_TOKENS, REQUEST_SECONDS)
            _forget(series.target, finished=1)
            answer = reply["choices"][0]["token_ids"]
            self._time(series, question + answer + self._prompt(NEXT_QUESTION_TOKENS))

        return self._at_each_size(SECOND_TURN, ask)

    def _at_each_size(self, part: str, ask: Callable[[int, Series], None]) -> Iterator[Row]:
        for tokens in self._settings.sizes:
            for series in self._in_rounds(self._rounds(tokens), partial(ask, tokens)):
                yield self._time_row(part, tokens, series)

    def _steady(self) -> Iterator[Row]:
        """Send every path the same Poisson arrivals, without waiting for earlier answers."""
        arrivals = random.Random(0)
        requests = STEADY_REQUESTS_PER_REPEAT * self._settings.repeat
        gaps = [arrivals.expovariate(self._settings.rate) for _ in range(requests)]

        def send_all(series: Series) -> None:
            bodies = [request_body(self._prompt(STEADY_TOKENS)) for _ in gaps]
            futures = []
            with closing(Executor("kvconn-bench", MAX_STEADY_CLIENTS)) as executor:
                due = time.perf_counter()
                for gap, body in zip(gaps, bodies, strict=True):
                    due += gap
                    time.sleep(max(0, due - time.perf_counter()))
                    futures.append(executor.submit(time_stream, series.target.client, body))
                executor.wait_idle()
            series.add([future.result() for future in futures], STEADY_TOKENS)

        for series in self._in_rounds(1, send_all):
            yield self._time_row(STEADY, STEADY_TOKENS, series)

    def _throughput(self) -> Iterator[Row]:
        """Keep the prefiller busy with prompts that each fill one step."""
        tokens = deployment.STEP_TOKENS
        timed = self._settings.repeat
        seconds: dict[str, float] = defaultdict(float)

        def ask(target: Target, body: bytes) -> tuple[float, Reply]:
            reply = time_stream(target.client, body)
            return time.perf_counter(), reply

        def send_all(series: Series) -> None:
            prompts = [self._prompt(tokens) for _ in range(timed + THROUGHPUT_CLIENTS)]
            bodies = [request_body(prompt, tokens=2) for prompt in prompts]
            with closing(Executor("kvconn-bench", THROUGHPUT_CLIENTS)) as executor:
                futures = [executor.submit(ask, series.target, body) for body in bodies]
                executor.wait_idle()
            answers = sorted(future.result() for future in futures)
            series.add([reply for _, reply in answers], tokens)
            # The clock runs from the first answer, and stops while prompts are still waiting.
            seconds[series.target.name] += answers[timed][0] - answers[0][0]

        for series in self._in_rounds(THROUGHPUT_ROUNDS, send_all):
            name = series.target.name
            yield ThroughputRow(
                model=self._settings.model,
                link=self._link.name,
                path=name,
                tokens=tokens,
                tokens_per_s=round(THROUGHPUT_ROUNDS * timed * tokens / seconds[name]),
                loaded=self._loaded(series),
                streamed=self._share_of_kv(series, series.counts.total(timing.STREAMED_BYTES)),
            )

    def _sharing(self) -> Iterator[Row]:
        """Time the plain engine's prefill while other engines use the GPU for other work."""
        if len(self._targets) < 2:
            return
        plain, pair = self._targets
        decoder = pair.decoder.engine

        def generate(tokens: int) -> Callable[[], Any]:
            return partial(decoder.complete, self._prompt(SHORT_TOKENS), tokens, REQUEST_SECONDS)

        def load() -> Callable[[], Any]:
            assert pair.prefiller
            prompt = self._prompt(TYPICAL_TOKENS)
            params = {"do_remote_decode": True}
            reply = pair.prefiller.engine.complete(
                prompt, 1, REQUEST_SECONDS, kv_transfer_params=params
            )
            params = reply["kv_transfer_params"]
            return partial(decoder.complete, prompt, 2, REQUEST_SECONDS, kv_transfer_params=params)

        # Each of these prepares the work that then runs beside one prefill.
        neighbours: dict[str, Callable[[], Callable[[], Any]]] = {
            "nothing": lambda: lambda: None,
            "two decode steps": partial(generate, 2),
            "a load and its two tokens": load,
            "a decoder that generates": partial(generate, GENERATED_TOKENS),
        }
        rounds = self._rounds(TYPICAL_TOKENS)
        measured = {beside: Series(plain) for beside in neighbours}
        self._forget_all()
        with closing(Executor("kvconn-bench")) as executor:
            for _ in range(rounds):
                for beside, prepare in neighbours.items():
                    self._time_beside(measured[beside], prepare(), executor)
        if pair.decoder.take()[timing.LOADED_TOKENS] < rounds * (TYPICAL_TOKENS - 1):
            raise ValueError("the decoder computed prompts that it was to load")
        for beside, series in measured.items():
            prefill_ms = _ms(statistics.median(series.prefill_seconds))
            yield SharingRow(
                self._settings.model, self._link.name, beside, TYPICAL_TOKENS, prefill_ms
            )

    def _time_beside(self, series: Series, work: Callable[[], Any], executor: Executor) -> None:
        def work_once_the_prefill_runs() -> None:
            time.sleep(PAUSE_SECONDS / 2)
            work()

        body = request_body(self._prompt(TYPICAL_TOKENS))
        time.sleep(PAUSE_SECONDS)
        neighbour = executor.submit(work_once_the_prefill_runs)
        reply = time_stream(series.target.client, body)
        neighbour.result()
        series.add([reply], TYPICAL_TOKENS)

    def _warm_up(self, target: Target) -> None:
        """Let the engines connect and judge the link, and the proxy learn what they can do."""
        for sent in range(1, MAX_WARM_UPS + 1):
            reply = time_stream(target.client, request_body(self._prompt(TYPICAL_TOKENS)))
            is_learning = target.name in paths.LEGS_AT_ONCE and reply.way != HandOff.AT_ONCE
            if sent >= WARM_UPS and not is_learning:
                break
        _forget(target, finished=sent)

    def _rounds(self, tokens: int) -> int:
        """Return how often to time a prompt of this size. Long ones take long, and vary little."""
        if tokens < TYPICAL_TOKENS:
            return self._settings.repeat
        return math.ceil(self._settings.repeat / (2 if tokens == TYPICAL_TOKENS else 5))

    def _in_rounds(self, rounds: int, ask: Callable[[Series], None]) -> list[Series]:
        """Let the paths take turns, so that a drift of the GPU's speed affects them all alike."""
        measured = {target.name: Series(target) for target in self._targets}
        self._forget_all()
        for _ in range(rounds):
            for series in list(measured.values()):
                try:
                    shaped_before = self._network.shaped_bytes()
                    ask(series)
                    series.shaped_bytes += self._network.shaped_bytes() - shaped_before
                except ERRORS as error:
                    self._failures.append(self._failure(series.target.name, error))
                    self._targets.remove(series.target)
                    del measured[series.target.name]
                    self._forget_all()
        return list(measured.values())

    def _forget_all(self) -> None:
        """Paths share engines, so a request that failed on one must not count for another."""
        for target in self._targets:
            with suppress(*ERRORS):  # The path's next request reports a dead engine.
                _forget(target)

    def _time(self, series: Series, prompt: Sequence[int]) -> None:
        body = request_body(prompt)
        time.sleep(PAUSE_SECONDS)
        series.add([time_stream(series.target.client, body)], len(prompt))

    def _time_row(self, part: str, tokens: int, series: Series) -> TimeRow:
        replies = series.replies
        counts = series.counts
        first = [reply.first for reply in replies]
        second = [reply.second for reply in replies]
        return TimeRow(
            model=self._settings.model,
            part=part,
            link=self._link.name,
            path=series.target.name,
            tokens=tokens,
            kv_bytes=tokens * self._servers.bytes_per_token,
            first_ms=_ms(statistics.median(first)),
            second_ms=_ms(statistics.median(second)),
            first_p99_ms=_ms(float(np.percentile(first, 99))),
            second_p99_ms=_ms(float(np.percentile(second, 99))),
            prefill_ms=_ms(statistics.median(series.prefill_seconds or [0])),
            loaded=self._loaded(series),
            cached=round(counts[timing.CACHED_TOKENS] / series.prompt_tokens, 3),
            early=round(counts.total(timing.EARLY_TOKENS) / len(replies), 3),
            streamed=self._share_of_kv(series, counts.total(timing.STREAMED_BYTES)),
            on_link=self._share_of_kv(series, series.shaped_bytes),
            ways=dict(Counter(reply.way for reply in replies if reply.way)),
            counters={name: value for name, value in counts.items() if name.startswith("kvconn")},
            samples_ms=[[_ms(reply.first), _ms(reply.second)] for reply in replies],
        )

    def _loaded(self, series: Series) -> float:
        """Return the share of the prompts' KV that came from a prefiller.

        vLLM counts a load that fails after an early first token, so kvconn's count must agree.
        """
        share = round(series.counts[timing.LOADED_TOKENS] / series.prompt_tokens, 3)
        if series.target.name == paths.NIXL:
            return share
        loaded_bytes = series.counts.total(f"{timing.LOADED_BYTES} {self._link.transport}")
        return min(share, self._share_of_kv(series, loaded_bytes))

    def _share_of_kv(self, series: Series, nbytes: float) -> float:
        return round(nbytes / (series.prompt_tokens * self._servers.bytes_per_token), 3)

    def _failure(self, what: str, error: Exception) -> FailureRow:
        message = str(error) if isinstance(error, ValueError) else repr(error)
        return FailureRow(self._settings.model, f"{what} on {self._link.name}", message)

    def _take_failures(self) -> list[FailureRow]:
        failures = self._failures
        self._failures = []
        return failures


def _forget(target: Target, finished: int = 0) -> None:
    """Leave the requests so far out of the next reading of a path's counters."""
    target.decoder.take(finished)
    if target.prefiller:
        target.prefiller.take()


def _ms(seconds: float) -> float:
    return round(seconds * 1e3, 2)
