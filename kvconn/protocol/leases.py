"""The prefiller's side: which requests' blocks are held, and until when."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Protocol

from kvconn.protocol.messages import CLAIM, GONE, HELD, RELEASE, WRITING, Engine, Reply, Request

MAX_HOLDERS = 4096


class Notices(Protocol):
    """Told of each lease that may be read, and of its end before its blocks are given back."""

    def post(self, lease: bytes, deadline: float) -> None: ...
    def withdraw(self, lease: bytes) -> None: ...


@dataclass
class _Lease:
    request_id: str
    written: Callable[[], bool]
    deadline: float
    holders: set[bytes] = field(default_factory=set)


class Leases:
    """A lease ends once and never comes back, so one that holds after a copy held throughout."""

    def __init__(self, engine: Engine, seconds: float, notices: Notices) -> None:
        self._engine, self._seconds, self._notices = engine, float(seconds), notices
        self._leases: dict[bytes, _Lease] = {}
        self._unreported: set[str] = set()
        self._ended: list[str] = []
        self._next_expiry = math.inf

    def grant(self, lease: bytes, request_id: str, written: Callable[[], bool], now: float) -> None:
        if request_id in self._unreported:
            raise ValueError(f"request {request_id!r} is already on offer")
        self._unreported.add(request_id)
        self._leases[lease] = _Lease(request_id, written, now + self._seconds)
        if written():
            self._notices.post(lease, now + self._seconds)
        self._next_expiry = min(self._next_expiry, now + self._seconds)

    def handle(self, request: Request, now: float) -> Reply | None:
        self._expire(now)
        lease = self._leases.get(request.lease)
        if request.op == RELEASE:
            if lease:
                lease.holders.discard(request.nonce)
                if not lease.holders:
                    self._end(request.lease)
            return None
        if lease is None:
            return Reply(request.nonce, GONE)
        engine = self._engine if request.describe else None
        if request.op != CLAIM:
            return Reply(request.nonce, HELD, engine=engine)
        if len(lease.holders) >= MAX_HOLDERS and request.nonce not in lease.holders:
            return Reply(request.nonce, GONE)
        lease.holders.add(request.nonce)
        if not lease.written():
            return Reply(request.nonce, WRITING)
        lease.deadline = now + self._seconds
        self._notices.post(request.lease, lease.deadline)
        return Reply(request.nonce, HELD, self._seconds, engine)

    def take_ended(self, now: float) -> list[str]:
        """The requests whose blocks may be reused. Each is returned once."""
        self._expire(now)
        ended, self._ended = self._ended, []
        self._unreported.difference_update(ended)
        return ended

    def end_all(self) -> None:
        for key in list(self._leases):
            self._end(key)

    def _expire(self, now: float) -> None:
        if now < self._next_expiry:
            return
        for key in [key for key, lease in self._leases.items() if lease.deadline <= now]:
            self._end(key)
        self._next_expiry = min((x.deadline for x in self._leases.values()), default=math.inf)

    def _end(self, key: bytes) -> None:
        self._notices.withdraw(key)
        self._ended.append(self._leases.pop(key).request_id)
