"""The engines: who belongs, and who gets a request."""

import asyncio
import logging
import time
from collections.abc import Collection
from dataclasses import dataclass, field

from kvconn.net.registration import DECODE, JOIN, PREFILL, ROLES, Notice
from kvconn.proxy.affinity import Marks
from kvconn.proxy.client import Client
from kvconn.proxy.engine import Engine
from kvconn.proxy.errors import Refusal
from kvconn.proxy.health import Watch
from kvconn.proxy.settings import Settings

log = logging.getLogger(__name__)

MAX_ENGINES = 1024
FORGET_SECONDS = 30.0
TIDY_SECONDS = 1.0
AFFINITY = 3  # a prefiller that has all of a prompt may be this many calls busier than another


@dataclass
class _Seat:
    engine: Engine
    watch: Watch
    named: bool = False  # by an operator, so that it never lapses
    members: dict[str, float] = field(default_factory=dict)  # with when each was last heard
    dismissed: set[str] = field(default_factory=set)  # members that an operator took out

    @property
    def taken(self) -> bool:
        return self.named or bool(self.members.keys() - self.dismissed)


class Fleet:
    def __init__(self, client: Client, settings: Settings) -> None:
        self._client, self._settings = client, settings
        self._seats: dict[tuple[str, str], _Seat] = {}
        self.serving: dict[str, list[Engine]] = {role: [] for role in ROLES}
        for role, urls in (PREFILL, settings.prefill), (DECODE, settings.decode):
            for url in urls:
                self._seat(role, url).named = True
        self._update()
        self._tidying = asyncio.create_task(self._tidy())

    @property
    def engines(self) -> list[Engine]:
        """With those that have left and still finish requests."""
        return [seat.engine for seat in self._seats.values() if seat.taken or seat.engine.calls]

    def healthy(self, role: str) -> int:
        return sum(engine.healthy for engine in self.serving[role])

    def prefiller(self, prompt: Marks, tried: Collection[Engine]) -> Engine | None:
        engines = [e for e in self.serving[PREFILL] if e.healthy and e not in tried]
        if engine := _best(engines, prompt):
            engine.seen.add(prompt)
        return engine

    def decoder(self, tried: Collection[Engine]) -> Engine | None:
        """One that failed its last check is still a last resort, as it may be back."""
        engines = [e for e in self.serving[DECODE] if e.healthy or not e.silent]
        return _best([engine for engine in engines if engine not in tried], [])

    def apply(self, notice: Notice) -> None:
        action, role, url, member = notice
        seat = self._seats.get((role, url))
        if action == JOIN:
            if not seat and len(self._seats) >= MAX_ENGINES:
                raise Refusal(409, f"it has {MAX_ENGINES} engines, which is the most")
            seat = self._seat(role, url)
            if member:
                seat.members[member] = time.monotonic()
            elif seat.dismissed & seat.members.keys():
                seat.dismissed.clear()
            else:
                seat.named = True
        elif member:
            if seat:
                seat.members.pop(member, None)
        elif seat and seat.taken:
            seat.named, seat.dismissed = False, set(seat.members)
        else:
            raise Refusal(404, f"it has no {role} engine {url}")
        if seat and seat.taken != (seat.engine in self.serving[role]):
            self._update()

    def close(self) -> None:
        self._tidying.cancel()
        for seat in self._seats.values():
            seat.watch.stop()

    def _seat(self, role: str, url: str) -> _Seat:
        if (role, url) not in self._seats:
            engine = Engine(role, url)
            self._seats[role, url] = _Seat(engine, Watch(engine, self._client, self._settings))
        return self._seats[role, url]

    def _update(self) -> None:
        for role, before in self.serving.items():
            now = [s.engine for s in self._seats.values() if s.taken and s.engine.role == role]
            for engine in set(before).symmetric_difference(now):
                log.info("%s has %s", engine, "joined" if engine in now else "left")
            self.serving[role] = now

    async def _tidy(self) -> None:
        while True:
            await asyncio.sleep(TIDY_SECONDS)
            oldest = time.monotonic() - FORGET_SECONDS
            for key, seat in list(self._seats.items()):
                seat.members = {name: at for name, at in seat.members.items() if at > oldest}
                if not (seat.named or seat.members or seat.engine.calls):
                    self._seats.pop(key).watch.stop()
            self._update()


def _best(engines: list[Engine], prompt: Marks) -> Engine | None:
    now = time.monotonic()

    def rank(engine: Engine) -> tuple[bool, bool, float, float]:
        load = len(engine.calls) - AFFINITY * engine.seen.share(prompt)
        return not engine.healthy, engine.shunned_until > now, load, engine.picked

    if best := min(engines, key=rank, default=None):
        best.picked = now
    return best
