"""Time, and processes that can be paused and killed."""

import heapq
import itertools


class Broken(AssertionError):
    """A promise did not hold."""


def promise(holds, otherwise):
    if not holds:
        raise Broken(otherwise)


class Clock:
    def __init__(self):
        self.now, self.events = 0.0, 0
        self._heap, self._order = [], itertools.count()

    def at(self, when, process, action, *args):
        heapq.heappush(self._heap, (when, next(self._order), process, action, args))

    def run(self, until):
        """Whether all had come to rest by then."""
        while self._heap and self._heap[0][0] <= until:
            self.now, _, process, action, args = heapq.heappop(self._heap)
            if not process.alive:
                continue
            if process.resumes > self.now:
                self.at(process.resumes, process, action, *args)
            else:
                self.events += 1
                action(*args)
        return not self._heap


class Process:
    def __init__(self, clock):
        self.clock, self.alive, self.resumes, self._paused = clock, True, 0.0, 0.0

    def after(self, seconds, action, *args):
        self.clock.at(self.clock.now + seconds, self, action, *args)

    def pause(self, seconds):
        if self.resumes <= self.clock.now:
            self.resumes = self.clock.now + seconds
            self._paused += seconds
            self.after(seconds, lambda: None)  # nothing is at rest before then

    def ran(self):
        """The time, less its pauses."""
        return max(self.clock.now, self.resumes) - self._paused


class Thread:
    """Runs a generator that yields how long to sleep. A reply ends the sleep early."""

    def __init__(self, process):
        self._process, self._sleeps, self._steps = process, 0, None
        self.replies = []

    def start(self, steps):
        self._steps = steps
        self._process.after(0, self._wake, 0)

    def receive(self, reply):
        self.replies.append(reply)
        self._wake(self._sleeps)

    def _wake(self, sleep):
        if sleep == self._sleeps:
            self._sleeps += 1
            if (seconds := next(self._steps, None)) is not None:
                self._process.after(seconds, self._wake, self._sleeps)
