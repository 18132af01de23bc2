"""One completion, which its client can wait for or hang up on."""

import http.client
import json
import select
import uuid
from contextlib import closing

HANG_SECONDS = 30  # not counting the time that its own engine is frozen


class Failure(Exception):
    """A broken promise, which no injected fault excuses."""


class Call:
    def __init__(self, engine, prompt, tokens, params):
        self.engine = engine
        self.id = uuid.uuid4().hex
        self._began = engine.clock()
        self._connection = http.client.HTTPConnection(
            engine.url.removeprefix("http://"), timeout=HANG_SECONDS
        )
        body = {"model": "m", "prompt": prompt, "max_tokens": tokens, "temperature": 0}
        body |= {"ignore_eos": True, "return_token_ids": True, "kv_transfer_params": params}
        headers = {"Content-Type": "application/json", "X-Request-Id": self.id}
        self.prompt = prompt
        self.tokens = tokens
        self.params = params
        self._unsent = None
        try:
            self._connection.request("POST", "/v1/completions", json.dumps(body), headers)
        except OSError as error:  # Its engine may just have been killed.
            self._unsent = error
            self._connection.close()

    def __str__(self):
        return f"call {self.id} to {self.engine.name}"

    @property
    def seconds(self):
        return self.engine.clock() - self._began

    def ended(self, wait):
        poll = select.poll()
        if socket := self._connection.sock:
            poll.register(socket, select.POLLIN)
        return not socket or bool(poll.poll(wait * 1000))

    def hang_up(self):
        self._connection.close()

    def reply(self):
        """Wait for the reply and return it, or None if the engine was killed."""
        with closing(self._connection):
            while not self.ended(0.5):
                if self.seconds > HANG_SECONDS:
                    raise Failure(f"hang: {self} has had no answer for {HANG_SECONDS} s")
            try:
                if self._unsent:
                    raise self._unsent
                response = self._connection.getresponse()
                text = response.read()
                if response.status == 200:
                    return json.loads(text)
                error = f"{response.status} {text[:300]!r}"
            except (OSError, http.client.HTTPException) as broken:
                error = repr(broken)
        if not self.engine.killed:
            raise Failure(f"HTTP error: {self}: {error}")
        return None
