"""The faults that a request can meet. Each function returns whether its fault happened."""

import time
from dataclasses import replace

from tests.helpers.models import random_prompt
from tests.soak import loads
from tests.soak.engines import DECODER, KILLABLE, LEASE, PLACES, PREFILLER, ROLES, Engine
from tests.soak.visitors import Visitor


def none(router, request):
    router.decode(request, router.prefill(request))
    return False


def abort_prefill(router, request):
    return _abort(router, request, router.start_prefill(request))


def abort_decode(router, request):
    ticket = router.prefill(request)
    aborted = _abort(router, request, router.start_decode(request, ticket))
    if request.rng.random() < 0.5:
        router.decode(request, ticket)
    return aborted


def retried_ticket(router, request):
    """Use a ticket a second time, during its first use or after it."""
    ticket = router.prefill(request)
    first = router.start_decode(request, ticket)
    first.ended(_moment(router, request, DECODER) * 3)
    second = router.start_decode(request, ticket)
    router.finish(first)
    router.finish(second)
    return True


def foreign_ticket(router, request):
    ticket = router.prefill(request)
    other = random_prompt(len(request.prompt), request.rng.random())
    router.decode(replace(request, prompt=other), ticket)
    if request.rng.random() < 0.5:
        router.decode(request, ticket)
    return True


def abandoned_ticket(router, request):
    router.prefill(request)
    return True


def late_ticket(router, request):
    ticket = router.prefill(request)
    time.sleep(LEASE * request.rng.uniform(0.8, 1.2))
    router.decode(request, ticket)
    return True


def freeze_prefiller(router, request):
    """Freeze a prefiller until the decoder has answered, so a decoder that waits for it hangs."""
    with router.engines.victim(PREFILLER, request.rng.choice(PLACES)) as engine:
        call = router.start_decode(request, router.prefill(request, engine))
        call.ended(_moment(router, request, DECODER))
        with engine.frozen():
            time.sleep(_pause(request))
            router.finish(call)
    return True


def freeze_decoder(router, request):
    with router.engines.victim(DECODER, request.rng.choice(PLACES)) as engine:
        call = router.start_decode(request, router.prefill(request), engine)
        call.ended(_moment(router, request, DECODER))
        with engine.frozen():
            time.sleep(_pause(request))
    router.finish(call)
    return True


def at_once(router, request):
    router.finish_both(router.start_at_once(request))
    return True


def abort_prefill_at_once(router, request):
    legs = router.start_at_once(request)
    aborted = _abort(router, request, legs.prefill)
    router.finish(legs.decode)
    return aborted


def abort_decode_at_once(router, request):
    legs = router.start_at_once(request)
    aborted = _abort(router, request, legs.decode)
    router.finish(legs.prefill)
    return aborted


def lost_prefill_at_once(router, request):
    router.finish(router.start_at_once(request, lose_prefill=True).decode)
    return True


def freeze_prefiller_at_once(router, request):
    with router.engines.victim(PREFILLER, request.rng.choice(PLACES)) as engine:
        legs = router.start_at_once(request, engine)
        legs.prefill.ended(_moment(router, request, PREFILLER))
        with engine.frozen():
            router.finish(legs.decode)
    router.finish(legs.prefill)
    return True


def passing_peer(router, request):
    """Hand off through a visitor. It counts only if the decoder really loaded from that peer."""
    return _through_visitor(router, request, router.pick(PREFILLER), router.pick(DECODER))


def leaving_peer(router, request):
    """Hand off through a visitor that leaves while the decoder may be reading from it."""
    params = router.prefill(request)
    with _visitor(router, request) as visitor:
        passed_on = visitor.pass_on(request.prompt, params)
        call = router.start_decode(request, passed_on or params)
        call.ended(_moment(router, request, DECODER))
    router.finish(call)
    return passed_on is not None


def prefiller_out_of_descriptors(router, request):
    return _at_limit(router, request, PREFILLER, Engine.out_of_descriptors)


def decoder_out_of_descriptors(router, request):
    return _at_limit(router, request, DECODER, Engine.out_of_descriptors)


def out_of_threads(router, request):
    return _at_limit(router, request, request.rng.choice(ROLES), Engine.out_of_threads)


def _at_limit(router, request, role, limit):
    """Let an engine meet a new peer while it is at a limit. It may make room, or fail the load."""
    with router.engines.victim(role, request.rng.choice(PLACES)) as engine, limit(engine):
        prefiller = engine if role == PREFILLER else router.pick(PREFILLER)
        decoder = engine if role == DECODER else router.pick(DECODER)
        _through_visitor(router, request, prefiller, decoder)
    return True


def _through_visitor(router, request, prefiller, decoder):
    """Return whether the decoder loaded the prompt from a visitor."""
    params = router.prefill(request, prefiller)
    with _visitor(router, request) as visitor:
        passed_on = visitor.pass_on(request.prompt, params)
        call = router.decode(request, passed_on or params, decoder)
    loaded, _ = loads.outcomes(decoder)
    return passed_on is not None and call in loaded


def _visitor(router, request):
    backend = router.engines.settings.backend
    return Visitor(request.rng.choice(["shm", "tcp"]) if backend == "auto" else backend)


def kill_prefiller(router, request):
    with router.engines.victim(PREFILLER, KILLABLE) as engine:
        engine.count()
        if router.engines.settings.backend != "store" and request.rng.random() < 0.5:
            legs = router.start_at_once(request, engine)
            _kill(router, request, engine, legs.decode)
            legs.prefill.hang_up()
        else:
            ticket = router.prefill(request, engine)
            _kill(router, request, engine, router.start_decode(request, ticket))
    return True


def kill_decoder(router, request):
    with router.engines.victim(DECODER, KILLABLE) as engine:
        ticket = router.prefill(request)
        engine.count()
        _kill(router, request, engine, router.start_decode(request, ticket, engine))
    return True


def _kill(router, request, engine, call):
    call.ended(_moment(router, request, DECODER))
    engine.stop()
    router.finish(call)
    router.engines.replace(engine.role)


def _abort(router, request, call):
    if call.ended(_moment(router, request, call.engine.role)):
        router.finish(call)
        return False
    call.hang_up()
    return True


def _moment(router, request, role):
    """Pick a delay within a typical call, and mostly early in it, where the hand-off is."""
    recent = sorted(router.seconds[role][-15:])
    return recent[len(recent) // 2] * request.rng.random() ** 2


def _pause(request):
    """Pick a pause that may pass unnoticed, outlast the timeout or outlast the lease."""
    return request.rng.uniform(0, 1.5 * LEASE)


# One request in so many. Kills are spaced by the plan.
EVERY = {
    abort_prefill: 30,
    abort_decode: 20,
    retried_ticket: 30,
    foreign_ticket: 40,
    abandoned_ticket: 60,
    late_ticket: 100,
    freeze_prefiller: 150,
    freeze_decoder: 150,
}
# These need a direct hand-off.
EVERY_AT_ONCE = {
    at_once: 4,
    abort_prefill_at_once: 30,
    abort_decode_at_once: 30,
    lost_prefill_at_once: 150,
    freeze_prefiller_at_once: 150,
}
# These need a visitor, which has an ordinary cache on the CPU and hands off directly.
EVERY_WITH_VISITORS = {
    passing_peer: 15,
    leaving_peer: 40,
    prefiller_out_of_descriptors: 75,
    decoder_out_of_descriptors: 75,
    out_of_threads: 75,
}
_ALL = *EVERY, *EVERY_AT_ONCE, *EVERY_WITH_VISITORS, kill_prefiller, kill_decoder
KINDS = [fault.__name__ for fault in _ALL]
