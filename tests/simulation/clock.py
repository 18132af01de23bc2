"""Simulated time, the processes and threads that run in it, and the way to state a promise."""

import heapq
import itertools
from collections.abc import Callable
from typing import NamedTuple

MAX_EVENTS = 50_000  # A loop that takes no simulated time would otherwise run for ever.


class BrokenPromise(AssertionError):
    """The simulation saw something that kvconn promises will never happen."""


def promise(holds, otherwise):
    if not holds:
        raise BrokenPromise(otherwise)


def promise_empty(owner, bounded=()):
    """Promise that every dict, set and list of `owner` is empty, but for those that are bounded."""
    for name, value in vars(owner).items():
        if isinstance(value, dict | set | list) and name not in bounded:
            promise(not value, f"{name} still holds some")


class _Event(NamedTuple):
    when: float
    order: int  # Events at the same time run in the order in which they were planned.
    process: "Process"
    action: Callable
    args: tuple


class Clock:
    """The time, and the events that are still to come."""

    def __init__(self):
        self.now = 0.0
        self.events = 0  # The number that have run.
        self._heap = []
        self._order = itertools.count()

    def at(self, when, process, action, *args):
        heapq.heappush(self._heap, _Event(when, next(self._order), process, action, args))

    def run(self, until):
        """Run the events up to a time, and return whether none is left."""
        while self._heap and self._heap[0].when <= until:
            event = heapq.heappop(self._heap)
            self.now = event.when
            process = event.process
            if not process.alive:
                continue
            if process.paused:
                self.at(process.resumes_at, process, event.action, *event.args)
            else:
                self.events += 1
                promise(self.events < MAX_EVENTS, "it never came to rest")
                event.action(*event.args)
        return not self._heap


class Process:
    """Something that can be paused, which delays its events, or killed, which drops them."""

    def __init__(self, clock):
        self.clock = clock
        self.alive = True
        self.resumes_at = 0.0
        self._paused_seconds = 0.0

    @property
    def paused(self):
        return self.resumes_at > self.clock.now

    def after(self, seconds, action, *args):
        self.clock.at(self.clock.now + seconds, self, action, *args)

    def pause(self, seconds):
        if not self.paused:
            self.resumes_at = self.clock.now + seconds
            self._paused_seconds += seconds
            self.after(seconds, lambda: None)  # The world is not at rest while a process is paused.

    def running_time(self):
        """Return the time, less this process's pauses."""
        return max(self.clock.now, self.resumes_at) - self._paused_seconds


class Thread:
    """Runs a generator that yields how long to sleep. A reply ends the sleep early."""

    def __init__(self, process):
        self._process = process
        self._generator = None
        self._sleep_number = 0  # A wake-up that was planned for an earlier sleep is ignored.
        self.replies = []

    def start(self, generator):
        self._generator = generator
        self._process.after(0, self._wake, self._sleep_number)

    def receive(self, reply):
        self.replies.append(reply)
        self._wake(self._sleep_number)

    def _wake(self, sleep_number):
        if sleep_number != self._sleep_number:
            return
        self._sleep_number += 1
        seconds = next(self._generator, None)
        if seconds is not None:
            self._process.after(seconds, self._wake, self._sleep_number)
