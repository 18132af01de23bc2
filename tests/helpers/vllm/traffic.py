"""Clients that keep sending requests, through a load balancer, to proxies that come and go."""

import contextlib
import http.client
import itertools
import json
import threading
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from tests.helpers.models import random_prompt
from tests.helpers.peers import until

PROMPT_TOKENS = 40
ANSWER_TOKENS = 24


class Answer(NamedTuple):
    prompt: list
    tokens: list
    way: str


def completion(prompt, max_tokens, stream):
    return {
        "model": "m",
        "prompt": prompt,
        "max_tokens": max_tokens,
        "stream": stream,
        "temperature": 0,
        "ignore_eos": True,
        "return_token_ids": True,
    }


@contextlib.contextmanager
def posted(server, body):
    """Send a completion on a new connection, and yield the reply once its headers have come."""
    host_port = server.url.removeprefix("http://")
    with contextlib.closing(http.client.HTTPConnection(host_port, timeout=180)) as connection:
        headers = {"Content-Type": "application/json"}
        connection.request("POST", "/v1/completions", json.dumps(body), headers)
        yield connection.getresponse()


def streamed_tokens(content):
    """Return the tokens of a stream, which must have ended as a whole one does."""
    *events, last = content.decode().strip().split("\n\n")
    assert last == "data: [DONE]"
    choices = [json.loads(event.removeprefix("data: "))["choices"][0] for event in events]
    assert choices[-1]["finish_reason"] == "length"
    return [token for choice in choices for token in choice["token_ids"]]


class Traffic:
    """Clients that each send one request after another, of which every second one is streamed.

    Like a load balancer, they pass over a proxy whose /health fails or that refuses the connection.
    They retry nothing else. `proxies` is a list that the test may change.
    """

    def __init__(self, proxies, clients):
        self.answers = []
        self._proxies = proxies
        self._turns = itertools.count()
        self._stop = threading.Event()
        self._pool = ThreadPoolExecutor(clients)
        self._clients = [self._pool.submit(self._run, client) for client in range(clients)]

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._stop.set()
        self._pool.shutdown()
        self._raise_failures()

    def wait_for_answers(self, count):
        """Wait for this many more answers."""
        goal = len(self.answers) + count

        def reached():
            self._raise_failures()
            return len(self.answers) >= goal

        until(reached, 120)

    def _raise_failures(self):
        for client in self._clients:
            if client.done():
                client.result()

    def _run(self, client):
        for number in itertools.count(client):
            prompt = random_prompt(PROMPT_TOKENS, f"client {client}, request {number}")
            self.answers.append(self._ask(prompt, stream=number % 2 == 0))
            if self._stop.wait(0.2):  # The pause leaves the CPU to an engine that is starting.
                return

    def _ask(self, prompt, stream):
        proxies = list(self._proxies)
        first = next(self._turns) % len(proxies)
        for proxy in proxies[first:] + proxies[:first]:
            if proxy.try_call("/health", 90).status == 200:
                with contextlib.suppress(ConnectionRefusedError):
                    return _ask(proxy, prompt, stream)
        raise AssertionError("no proxy is healthy")


def _ask(proxy, prompt, stream):
    with posted(proxy, completion(prompt, ANSWER_TOKENS, stream)) as reply:
        content = reply.read()
    assert reply.status == 200, content
    tokens = streamed_tokens(content) if stream else json.loads(content)["choices"][0]["token_ids"]
    assert len(tokens) == ANSWER_TOKENS
    return Answer(prompt, tokens, reply.headers["X-Kvconn-Hand-Off"])
