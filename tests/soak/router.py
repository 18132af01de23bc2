"""A router's part in a hand-off. It goes round an engine that is frozen or killed."""

import random
import time
import uuid
from typing import NamedTuple

from tests.soak.calls import Call, Failure
from tests.soak.engines import DECODER, PREFILLER, ROLES

ASK = {"do_remote_decode": True, "do_remote_prefill": False}


class Legs(NamedTuple):
    prefill: Call | None
    decode: Call


class Router:
    def __init__(self, engines, judge):
        self.engines = engines
        self._judge = judge
        self._addresses = {}  # By prefiller.
        self.answered = {}  # the length of each decoder call's prompt, by its id
        self.seconds = {role: [0.0] for role in ROLES}

    def pick(self, role):
        while not (awake := [engine for engine in self.engines.serving[role] if engine.awake]):
            time.sleep(0.02)
        return random.choice(awake)

    def start_prefill(self, request, engine=None):
        return Call(engine or self.pick(PREFILLER), request.prompt, 1, ASK)

    def start_decode(self, request, ticket, engine=None):
        return Call(engine or self.pick(DECODER), request.prompt, request.tokens, ticket)

    def start_at_once(self, request, prefiller=None, lose_prefill=False):
        """Send both legs at once. A prefiller gives its address with its first ticket."""
        while True:
            engine = prefiller or self.pick(PREFILLER)
            if engine in self._addresses:
                break
            self.prefill(request, engine)
        call = {"kvconn_call": uuid.uuid4().hex}
        prefill = None if lose_prefill else Call(engine, request.prompt, 1, ASK | call)
        params = {"do_remote_prefill": True, "kvconn_prefiller": self._addresses[engine]}
        return Legs(prefill, self.start_decode(request, params | call))

    def finish_both(self, legs):
        self.finish(legs.decode)
        self.finish(legs.prefill)

    def prefill(self, request, engine=None):
        return self.finish(self.start_prefill(request, engine))

    def decode(self, request, ticket, engine=None):
        return self.finish(self.start_decode(request, ticket, engine))

    def finish(self, call):
        """Return a prefiller's ticket, or the id of the decoder's call that was answered."""
        role = call.engine.role
        while not (reply := call.reply()):
            call = Call(self.pick(role), call.prompt, call.tokens, call.params)
        self.seconds[role].append(call.seconds)
        if role == PREFILLER:
            params = reply.get("kv_transfer_params")
            if params and "kvconn_prefiller" in params:
                self._addresses[call.engine] = params["kvconn_prefiller"]
            return params
        if not (output := reply["choices"][0]["token_ids"]):
            raise Failure(f"wrong answer: {call} gave no tokens")
        self._judge.submit(call, output)
        self.answered[call.id] = len(call.prompt)
        return call.id
