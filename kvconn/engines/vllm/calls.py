"""Which requests belong to one HTTP call.

A call can hold several prompts and several samples of each, and vLLM makes a request of every
sample. The reply has room for one ticket, so a prefiller treats a call's requests as a family. It
can tell them only by their ids, which are made from the call's `X-Request-Id`. A client may send
the same id again, though. No call has two requests in the same place, so a place that is already
taken marks the start of another call.
"""

import functools
import itertools
from collections.abc import Mapping
from dataclasses import dataclass, field

from kvconn.bounded import BoundedDict
from kvconn.engines.vllm import compat

# With this key in `kv_transfer_params`, a prefill joins the latest call under its id. The proxy
# uses it to release a call whose ticket it has lost.
SAME_CALL_KEY = "kvconn_same_call"
# The first release's proxy does not send that key. For a completion, it sends this prompt.
RELEASING_PROMPT = [1, 1]
REMEMBERED_CALLS = 4096


@dataclass
class Call:
    """The requests of one HTTP call that have arrived so far."""

    number: int
    places: set[tuple[str, str]] = field(default_factory=set)
    rank: int | None = None  # The data-parallel rank to which the front end sends its requests.


class Calls:
    """The latest call under each recent id. The thread on which requests arrive owns it."""

    def __init__(self) -> None:
        self._latest = BoundedDict[int, Call](REMEMBERED_CALLS)
        self._numbers = itertools.count()

    def add(
        self, request: compat.Request | compat.FrontEndRequest, params: Mapping[str, object]
    ) -> Call:
        """Return the call of a request that has just arrived with these `kv_transfer_params`."""
        key = hash(compat.call_id(request.request_id))  # The id itself can have any length.
        place = compat.place_in_call(request.request_id)
        joins = params.get(SAME_CALL_KEY) or request.prompt_token_ids == RELEASING_PROMPT
        call = self._latest.get(key)
        if call is None or (place in call.places and not joins):
            call = Call(next(self._numbers))
        call.places.add(place)
        self._latest[key] = call
        return call


@functools.cache
def keep_calls_on_one_rank() -> None:
    """Make vLLM's front end send all the prefills of a call to one data-parallel rank.

    vLLM would spread them. A decoder could then find only those on the rank that made its ticket,
    and the others would stay held until their leases expired.
    """
    calls = Calls()

    def choose_rank(request: compat.FrontEndRequest, choose: compat.ChooseRank) -> int:
        params = compat.front_end_transfer_params(request)
        if not params.get("do_remote_decode"):
            return choose(None)
        call = calls.add(request, params)
        call.rank = choose(call.rank)
        return call.rank

    compat.steer_data_parallel_requests(choose_rank)
