"""What has become of one request, as its response's headers, the metrics and the log tell it."""

import enum
import json
import time

from aiohttp import web

from kvconn.proxy import AT_ONCE, IN_TURN
from kvconn.proxy.errors import is_client_error

HAND_OFF_HEADER = "X-Kvconn-Hand-Off"
ID_HEADER = "X-Request-Id"


class RequestRoute(enum.StrEnum):
    """The label `route`: how a request was last sent to a decoder."""

    NONE = "none"  # It ended before that step.
    HANDED_OFF = "handed_off"  # With a ticket.
    ALONE = "alone"  # Without a ticket.


class HandOff(enum.StrEnum):
    """The label `way`, and the header HAND_OFF_HEADER: how a request was last sent to a decoder."""

    AT_ONCE = AT_ONCE  # Along with the prefiller's leg.
    IN_TURN = IN_TURN  # After the prefiller's leg, with its ticket.
    SKIPPED = "skipped"  # Straight, since a prefiller would not have helped.
    FAILED = "failed"  # Alone, since there was no ticket or no decoder could use it.


class RequestOutcome(enum.StrEnum):
    """The label `outcome`: how a request ended for the client."""

    OK = "ok"
    REJECTED = "rejected"
    ERROR = "error"
    BROKEN = "broken"  # The decoder was lost in mid-stream.
    NO_DECODER = "no_decoder"
    HUNG_UP = "hung_up"

    @classmethod
    def of_status(cls, status: int) -> "RequestOutcome":
        if status < 300:
            return cls.OK
        if is_client_error(status):
            return cls.REJECTED
        return cls.ERROR


class RequestRecord:
    """What has become of one request so far. The task that serves the request owns it."""

    def __init__(self, request_id: str) -> None:
        self.id = request_id  # The engines know the request by this, which the proxy has made.
        self.client_id: str | None = None  # The client's own header ID_HEADER.
        self.id_in_answer: str | None = None  # What one engine would have put in place of `id`.
        self.began = time.monotonic()
        self.hand_off: HandOff | None = None  # None until a decoder is called.
        # A hang-up cancels the request's task at any point, so this holds until another is set.
        self.outcome = RequestOutcome.HUNG_UP
        self.first_event_seconds: float | None = None

    @property
    def route(self) -> RequestRoute:
        if self.hand_off is None:
            return RequestRoute.NONE
        if self.hand_off in (HandOff.AT_ONCE, HandOff.IN_TURN):
            return RequestRoute.HANDED_OFF
        return RequestRoute.ALONE

    def response_headers(self) -> dict[str, str]:
        """Return the headers that tell the client the request's id and the way that it went."""
        headers = {ID_HEADER: self.id if self.client_id is None else self.client_id}
        if self.hand_off:
            headers[HAND_OFF_HEADER] = self.hand_off.value
        return headers

    def with_clients_id(self, answer: bytes) -> bytes:
        """Put the client's id in a decoder's JSON. No text holds the random `id` by chance."""
        if self.id_in_answer is None:
            return answer
        escaped = json.dumps(self.id_in_answer)[1:-1]
        return answer.replace(self.id.encode(), escaped.encode())

    def note_first_event(self) -> None:
        self.first_event_seconds = time.monotonic() - self.began


RECORD = web.RequestKey("record", RequestRecord)  # Where the access log finds it.
