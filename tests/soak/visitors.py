"""Peers that come, pass one prompt's KV on, and go.

Starting vLLM takes too long for much churn, so a visitor is an engine on the public API. It loads a
prompt from a prefiller, and offers it to a decoder. Both thus meet a peer that they have never
seen, and the decoder's answer shows whether the KV came through unharmed.
"""

import os
from contextlib import ExitStack, closing

import msgpack
import torch

import kvconn
from kvconn.cache.spec import MLA, ceil_div
from kvconn.cli.harness import run_load
from kvconn.config.options import Options
from kvconn.engines.vllm.params import TICKET_KEY
from kvconn.handoff.control import ControlClient
from kvconn.handoff.protocol.messages import CHECK, LeaseRequest
from kvconn.handoff.protocol.tickets import Ticket
from kvconn.net.wire import read_signed
from tests.soak.engines import LEASE, TIMEOUT


class Visitor(ExitStack):
    """One such peer, which reads and serves over `backend`."""

    def __init__(self, backend):
        super().__init__()
        self._options = Options.parse({"backend": backend, "lease": LEASE, "timeout": TIMEOUT})

    def pass_on(self, prompt, params):
        """Load a prefiller's KV, and return parameters that offer it, or None if that failed."""
        if not params:
            return None
        try:
            return params | {TICKET_KEY: self._pass_on(prompt, params[TICKET_KEY])}
        except kvconn.TransferError:
            return None

    def _pass_on(self, prompt, text):
        ticket = read_signed(self._options.secret, Ticket, text)
        engine = self._describe(ticket)
        cache = _cache_like(engine.ranks[0].cache, ticket.tokens)
        blocks = range(cache.num_blocks)
        tokens = prompt[: ticket.tokens]
        context = _plain_context(prompt[ticket.tokens :])
        connector = self.enter_context(kvconn.Connector(cache, self._options))
        ranks = [connector.endpoint]

        with kvconn.Consumer(engine.model, ranks, self._options) as consumer:
            consumer.claim("visit", text, tokens, context=context)
            result = run_load(connector, kvconn.Load("visit", consumer.grant("visit"), blocks))
            consumer.release("visit")
        if result.failure:
            raise result.failure.as_error()
        producer = self.enter_context(kvconn.Producer(engine.model, ranks, self._options))
        return producer.offer("visit", tokens, blocks, context=context)

    def _describe(self, ticket):
        request = LeaseRequest(CHECK, os.urandom(16), ticket.lease, describe=True)
        with closing(ControlClient(self._options.secret)) as control:
            reply = control.ask(ticket.address, request, TIMEOUT)
        if reply is None or reply.engine is None:
            raise kvconn.TransferError("the prefiller did not describe itself")
        return reply.engine


def _cache_like(spec, tokens):
    """Make a poisoned cache on the CPU, with the same layers as `spec` and room for `tokens`."""
    layers = {}
    for layer in spec.layers:
        dtype = getattr(torch, layer.dtype)
        shape = (ceil_div(tokens, spec.block_size), layer.heads, spec.block_size)
        tensors = [
            torch.full((*shape, field.width // dtype.itemsize), torch.nan, dtype=dtype)
            for field in layer.fields
        ]
        describe = kvconn.Layer.mla if layer.kind == MLA else kvconn.Layer.kv
        layers[layer.name] = describe(*tensors, scales=layer.scales)
    return kvconn.KVCache(layers)


def _plain_context(rest):
    """Return the context that every release gives a text prompt whose last tokens are `rest`."""
    return msgpack.packb([msgpack.packb([None] * 4), [], "0", rest])
