"""The soak itself: warm up, measure, send with faults, and measure again."""

import itertools
import math
import queue
import threading
import time
import traceback
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

from kvconn import executor
from tests.helpers.models import make_model, random_prompt
from tests.helpers.vllm.servers import GPU
from tests.soak import bugs, extension, faults, loads, resources
from tests.soak.calls import Failure
from tests.soak.engines import BLOCK, DECODER, KEPT, KILLABLE, LEASE, PREFILLER, Engines
from tests.soak.judge import Judge
from tests.soak.router import Router
from tests.soak.workload import MAX_PROMPT, Request, make_request, plan

CLIENTS = 16
WARM_UP = 32
MAX_FAILURES = 10
REQUESTS_PER_BUG = 40
SETTLE_SECONDS = LEASE + 20
REST_SECONDS = extension.IDLE_SECONDS + executor.IDLE_SECONDS + 1  # By then the pools are empty.


class Soak:
    def __init__(self, settings, folder):
        self.settings = settings
        self.failures = []
        self.happened = []
        self.caught = {}  # How many requests it took to catch each planted bug.
        self.before = {}
        self.after = {}
        self.seconds = 0
        reference = make_model(settings.model, folder / "model", GPU)
        self._folder = folder
        self._reference = reference
        self.engines = Engines(settings, folder)
        self.judge = Judge(reference, self.failures, settings.tolerance)
        self.router = Router(self.engines, self.judge)

    def run(self, deadline=math.inf):
        try:
            self.engines.start()
            self._warm_up()
            self._send(deadline)
            self._check()
            self._catch_planted_bugs()
        except Exception as error:
            self._fail(error)
        finally:
            self.engines.close()
        self.judge.gaps()

    def faults(self):
        return Counter(filter(None, self.happened))

    def total(self, counter):
        return int(sum(engine.counts.get(counter, 0) for engine in self.engines.all))

    def _warm_up(self):
        seed = self.settings.seed
        with ThreadPoolExecutor(CLIENTS) as pool:
            # A first request may compile kernels, which is no hang.
            prompt = random_prompt(MAX_PROMPT, "first")
            list(pool.map(lambda e: e.wait_ready().complete(prompt, 2), self.engines.all))
            requests = [make_request(f"warm-up {i}", seed) for i in range(WARM_UP)]
            list(pool.map(lambda request: faults.none(self.router, request), requests[8:]))
            list(pool.map(lambda request: self.router.decode(request, None), requests[:8]))
        self._connect("before")
        time.sleep(REST_SECONDS)
        self.before = self._settle(lambda _, held: not held.cache)

    def _send(self, deadline):
        settings = self.settings
        work = queue.SimpleQueue()
        began = time.monotonic()
        for item in enumerate(plan(settings)):
            work.put(item)
        for _ in range(CLIENTS):
            work.put(None)

        def client():
            for number, fault in iter(work.get, None):
                if len(self.failures) >= MAX_FAILURES or time.monotonic() > deadline:
                    return
                try:
                    happened = fault(self.router, make_request(number, settings.seed))
                    self.happened.append(happened and fault.__name__)
                except Exception as error:
                    self._fail(error)

        clients = [threading.Thread(target=client, daemon=True) for _ in range(CLIENTS)]
        for thread in clients:
            thread.start()
        for thread in clients:
            thread.join()
        self.seconds = time.monotonic() - began

    def _check(self):
        for engine in self.engines.all:
            try:
                if not engine.killed:
                    engine.call("/health")
                    engine.count()
            except OSError as error:
                raise Failure(f"dead engine: {engine.name}: {error}") from None
        self._connect("after")
        self.after = self._settle(lambda engine, held: not self._leaks(engine, held))
        for engine, held in self.after.items():
            if leaks := self._leaks(engine, held):
                self.failures.append(f"leak: {engine.name}: {', '.join(leaks)}")
        if not self.total("preemptions"):
            self.failures.append("no request was preempted, so the caches are too large")

    def _catch_planted_bugs(self):
        """Show that the answers would have been judged wrong, had the engines had these bugs."""
        used = {bugs.WRONG_TOKEN: "first tokens", bugs.EARLY_PROGRESS: "streamed"}
        for bug, counter in used.items():
            if not self.total(counter):  # These settings do not use the code that has the bug.
                continue
            wrong = []
            judge = Judge(self._reference, wrong, self.settings.tolerance)
            router = Router(self.engines, judge)
            with bugs.planted(self._folder, bug):
                for number in range(1, REQUESTS_PER_BUG + 1):
                    prompt = random_prompt(MAX_PROMPT, (bug, number))
                    faults.at_once(router, Request(prompt, 8, None))
                    judge.gaps()
                    if wrong:
                        self.caught[bug] = number
                        break
                else:
                    self.failures.append(f"the planted bug {bug!r} went unnoticed")

    def _connect(self, name):
        """Make every pair hand off, so that both measurements count the same connections."""
        serving = self.engines.serving
        for prefiller, decoder in itertools.product(serving[PREFILLER], serving[DECODER]):
            for attempt in range(3):
                prompt = random_prompt(2 * BLOCK, (name, prefiller.name, decoder.name, attempt))
                request = Request(prompt, 2, None)
                call = self.router.decode(request, self.router.prefill(request, prefiller), decoder)
                if call in loads.outcomes(decoder)[0]:
                    break
            else:
                raise Failure(f"{decoder.name} loads nothing from {prefiller.name}")

    def _settle(self, settled):
        deadline = time.monotonic() + SETTLE_SECONDS
        engines = self.engines.at(KEPT) + self.engines.at(KILLABLE)
        while True:
            time.sleep(0.5)
            found = {engine: resources.measure(engine) for engine in engines}
            if all(itertools.starmap(settled, found.items())) or time.monotonic() > deadline:
                return found

    def _leaks(self, engine, held):
        if engine not in self.engines.at(KEPT):
            return ["cache"] if held.cache else []
        return resources.excess(self.before[engine], held)

    def _fail(self, error):
        known = isinstance(error, Failure)
        self.failures.append(str(error) if known else "".join(traceback.format_exception(error)))
