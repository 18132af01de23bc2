"""One client's request, on its way through a prefiller and a decoder.

    Step            What happens                                  Next step
    start           The request cannot use a prefiller's KV,      decode alone
                    `auto` finds little of it new to a decoder,
                    or no decoder is healthy.
                    The request and the engines chosen can go     at once
                    at once, and those have no long queue.
                    Otherwise.                                    prefill
    at once         The decoder sends a stream's first event.     relay
                    The decoder answers 200 or 4xx.               answer
                    The prefiller fails, gives no ticket or has   prefill, with that outcome
                    a new address. The decoder's call is ended.
                    The decoder is overloaded.                    decode alone, on another decoder
                    The decoder fails in another way.             prefill, which is under way, or
                                                                  decode, if no decoder is left
    prefill         A prefiller returns a ticket.                 decode
                    It returns 200 without a ticket, or 4xx.      decode alone
                    It fails.                                     prefill, on another prefiller
                    The decoder that failed gave the lease up.    prefill, once more
                    None is left, and one was overloaded.         end, with that one's answer
                    None is left otherwise.                       decode alone
    decode, or      A decoder sends a stream's first event.       relay
    decode alone    It answers 200 or 4xx.                        answer
                    It fails.                                     the same, on another decoder
                    None is left: the last 429 or 5xx, or 503.    end
    decode          None is left, and one answered with an error. decode alone, on those
    answer          It is 404, and another decoder has the model. decode alone, on that one
                    Otherwise, the client gets it.                end
    relay           The stream ends.                              end
                    The decoder is lost: an error event.          end
    any             The client hangs up.                          end
    end             A prefill that no decoder is known to have taken is stopped or released.

"At once" calls both engines together, and tells the decoder where to find the prefill. "Decode"
sends the ticket with the request. "Decode alone" does neither, so the decoder computes the prompt
itself. An engine fails if it is draining, is overloaded (429 or 503), answers with an error
(another 5xx), or loses the call. All steps together stay within the limit of tries.py. When the
client hangs up, aiohttp cancels the task that runs the exchange.

prefill.py and decode.py make the calls.
"""

import asyncio

from aiohttp import web

from kvconn.net.registration import DECODE
from kvconn.proxy import AT_ONCE, AUTO
from kvconn.proxy.affinity import Prompt
from kvconn.proxy.answers import AnswerFormat
from kvconn.proxy.bodies import AtOnceCall, RequestBody
from kvconn.proxy.calls import EngineCalls
from kvconn.proxy.client import new_request_id
from kvconn.proxy.decode import DecodeLeg
from kvconn.proxy.errors import is_client_error
from kvconn.proxy.prefill import PrefillLeg, PrefillResult
from kvconn.proxy.record import HandOff
from kvconn.proxy.upstream import Upstream


class Exchange:
    """The two legs of one request to generate. The request's task owns it."""

    def __init__(self, calls: EngineCalls, request: web.Request, body: RequestBody) -> None:
        self._settings = calls.services.settings
        self._balancer = calls.services.balancer
        self._finder = calls.services.finder
        self._calls = calls
        self._record = calls.record
        self._body = body
        self._prompt = Prompt(body)
        self._auto = self._settings.hand_off == AUTO
        self._prefill = PrefillLeg(calls, body, self._prompt)
        self._decode = DecodeLeg(calls, request, body.answers, self._prompt if self._auto else None)

    async def complete(self) -> web.StreamResponse:
        """Serve the request, from the step "start" to the end."""
        previous_id = self._body.previous_response()
        if previous_id is not None:
            decoder = await self._finder.find_response(previous_id, self._calls.headers)
            self._decode.only_decoder = decoder
        response = await self._serve()
        if response.status == 404 and previous_id is None and await self._find_model():
            response = await self._decode_alone(HandOff.FAILED)
        if self._prefill.rejection:
            self._note_rejected_prefill(*self._prefill.rejection, response.status)
        return response

    async def _serve(self) -> web.StreamResponse:
        if not self._body.can_hand_off() or self._is_mostly_cached():
            return await self._decode_alone(HandOff.SKIPPED)
        if self._balancer.count_healthy(DECODE):
            try:
                response = await self._hand_off()
            finally:
                self._prefill.close(self._decode.served_at)
            if response is not None:
                return response
        return await self._decode_alone(HandOff.FAILED)

    async def _find_model(self) -> bool:
        """Look for another decoder with the request's model, as only some may have an adapter."""
        model = self._body.model()
        if model is None:
            return False
        excluded = self._calls.tries[DECODE].excluded()
        decoder = await self._finder.find_model(model, self._calls.headers, excluded)
        self._decode.only_decoder = decoder
        return decoder is not None

    def _note_rejected_prefill(self, prefiller: Upstream, status: int, final_status: int) -> None:
        """Tell the operator of a prefiller that rejects what a decoder serves."""
        if is_client_error(final_status):  # The request is at fault, and no hand-off has failed.
            self._record.hand_off = HandOff.SKIPPED
        elif final_status == 200:
            prefiller.warn_rarely(
                f"answered {status} to request {self._record.id}, which a decoder then served; "
                "do both have the same adapters, --max-model-len and --api-key?"
            )

    def _is_mostly_cached(self) -> bool:
        """Return whether `auto` finds too little of the prompt new to its decoder to hand off."""
        decoder = self._decode.choose() if self._auto else None
        if decoder is None:
            return False
        match = decoder.known.prefixes.match(self._prompt)
        return match.new_tokens < self._settings.hand_off_tokens

    async def _hand_off(self) -> web.StreamResponse | None:
        """Return the client's response, or None if a decoder should compute the prompt itself."""
        if self._may_go_at_once():
            response = await self._try_at_once()
            if response is not None:
                return response
            # That decoder has released the call, and overload is no time for a second prefill.
            if self._decode.overloaded:
                return None if self._decode.choose() else self._decode.give_up()
        if self._decode.choose():
            await self._prefill.finish()
            if self._prefill.overload is not None:
                return self._prefill.overload
            if self._prefill.params is None:
                return None
            response = await self._decode_in_turn()
            if response is not None:
                return response
        if not self._decode.answered_error:
            return self._decode.give_up()
        # Under vLLM's default policy, a sound decoder answers 5xx when its load fails. So the same
        # decoders may well succeed without the ticket.
        return None

    def _may_go_at_once(self) -> bool:
        """Return whether the settings and the request allow the legs to go at once.

        A decoder answers a background request before it has any KV, so that answer could not be
        taken back if the prefiller failed. And it would wait in vain for the prefill of a prompt
        that it has cut in another place than the prefiller.
        """
        if self._body.is_background() or self._body.may_cut_prompt():
            return False
        return self._settings.legs == AT_ONCE

    async def _try_at_once(self) -> web.StreamResponse | None:
        """Call both engines together, if they can take that. Return None to go on in turn."""
        prefiller = self._prefill.choose()
        address = prefiller.known.address if prefiller else None
        decoder = self._decode.choose()
        if not (prefiller and address and decoder and decoder.known.takes_legs_at_once):
            return None
        # A decoder waits only a few seconds for a prefiller to get the request.
        if prefiller.has_long_queue or decoder.has_long_queue:
            return None

        self._record.hand_off = HandOff.AT_ONCE
        call = AtOnceCall(new_request_id(), address)
        prefill = self._prefill.start(prefiller, call)
        # The first token waits for the prefiller, so its request leaves first. That takes one turn
        # of the event loop to start the task, and another for aiohttp to write the body.
        with prefiller.reserved(), decoder.reserved():
            await asyncio.sleep(0)
            await asyncio.sleep(0)
        data = self._body.for_decoder(call.params())
        prefill.add_done_callback(self._check_prefill)
        try:
            return await self._decode.try_decoder(decoder, data)
        finally:
            prefill.remove_done_callback(self._check_prefill)

    def _check_prefill(self, prefill: asyncio.Task[PrefillResult]) -> None:
        """End the decoder's call if it is waiting for KV that will not come."""
        if prefill.cancelled() or self._record.hand_off is not HandOff.AT_ONCE:
            return
        if prefill.result() not in (PrefillResult.TICKET, PrefillResult.RELEASED):
            self._decode.withdraw()

    async def _decode_in_turn(self) -> web.StreamResponse | None:
        self._record.hand_off = HandOff.IN_TURN
        if self._settings.legs == AT_ONCE and self._prefill.gave_address:
            self._decode.asks_about_legs = True
        return await self._decode.try_decoders(self._body.for_decoder(self._prefill.params))

    async def _decode_alone(self, hand_off: HandOff) -> web.StreamResponse:
        self._record.hand_off = hand_off
        self._decode.forgive_errors()
        response = await self._decode.try_decoders(self._body.for_decoder(None))
        return self._decode.give_up() if response is None else response


async def pass_on(
    calls: EngineCalls, request: web.Request, body: bytes | None
) -> web.StreamResponse:
    """Pass a request that has no part in a hand-off on to a decoder that works."""
    leg = DecodeLeg(calls, request, AnswerFormat())
    response = await leg.try_decoders(body)
    return leg.give_up() if response is None else response
