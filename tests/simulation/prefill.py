"""A prefill whose decoder has started at the same time, and the ranks that write its KV.

It uses the real `Announcements` and `Streams` as the vLLM adapter and `ProgressServer` do.
"""

from collections import defaultdict

from kvconn.cache.spec import Group
from kvconn.handoff.protocol.streams import Streams, StreamStep
from kvconn.handoff.protocol.tickets import Table
from tests.simulation.caches import BLOCKS, GARBAGE, LAYERS, kv
from tests.simulation.clock import Process, promise
from tests.simulation.network import LATENCY

LAYER_SECONDS = 0.04  # The longest that one layer of one step takes.
RETRY_SECONDS = 0.1  # A request that found no free block tries again after this.
STALL_SECONDS = 25  # Every other fault and every timeout is over well before this.
PREEMPTION_RATE = 0.08  # These two are for each step.
STALL_RATE = 0.04
SKIPPED_HOOK_RATE = 0.2
LOST_NEWS_RATE = 0.05


class PrefillerRank(Process):
    """One worker process of a prefiller: its memory, its streams and those who follow them."""

    def __init__(self, world):
        super().__init__(world.clock)
        self._world = world
        self.memory = {layer: [GARBAGE] * BLOCKS for layer in LAYERS}
        self._streams = Streams([Group(block_size=1)], len(LAYERS))
        self._followers = defaultdict(list)  # By lease.

    def write(self, layer, block, content):
        if self.alive:
            self.memory[layer][block] = content

    def run_step(self, writes, stream, done, layer_group=0):
        """Write each layer after a while, then call `done`. `writes` has (block, KV) pairs."""
        seconds = self._world.rng.random() * LAYER_SECONDS
        self.after(seconds, self._write_layer, writes, stream, done, layer_group)

    def follow(self, lease, process, receive):
        """Pass a stream's Progress to `receive`, and pass None if this rank dies."""
        self._followers[lease].append((process, receive))
        self._tell(lease)

    def end_stream(self, lease):
        self._streams.end(lease)
        self._tell(lease)
        self._followers.pop(lease, None)

    def kill(self):
        self.alive = False
        self.memory = {layer: [GARBAGE] * BLOCKS for layer in LAYERS}
        for followers in self._followers.values():
            for process, receive in followers:
                process.after(LATENCY, receive, None)

    def check_empty(self):
        promise(not self._streams._open, "a rank still has an open stream")

    def _write_layer(self, writes, stream, done, layer_group):
        for block, content in writes:
            self.write(LAYERS[layer_group], block, content)
        is_last = layer_group == len(LAYERS) - 1
        if stream and is_last:
            self._streams.mark_step(stream, seconds=1)
            self._tell(stream.lease)
        elif stream and self._world.rng.random() > SKIPPED_HOOK_RATE:
            self._streams.mark_layers(stream, [layer_group])
            self._tell(stream.lease)
        if is_last:
            done()
        else:
            self.run_step(writes, stream, done, layer_group + 1)

    def _tell(self, lease):
        """A real connection loses nothing, but a rank may forget a stream or a follower."""
        progress = self._streams.progress(lease)
        if progress is None:
            return
        network = self._world.network
        for process, receive in self._followers.get(lease, ()):
            if not network.faulty or self._world.rng.random() > LOST_NEWS_RATE:
                process.after(LATENCY, receive, network.carry(progress))


class Prefill:
    """One announced request in a prefiller's scheduler, from its arrival to its offer or abort."""

    def __init__(self, world, prefiller, prompt, call, queue_seconds):
        self._world = world
        self._prefiller = prefiller
        self._prompt = prompt
        self._request_id = world.unique().decode()
        self._tokens = prompt.tokens + 1  # Its lease also holds the prompt's last token.
        self._blocks = []  # One for each token that has been scheduled.
        self._lease = None  # Set while it streams.
        self._running_ranks = 0
        self.aborted = False
        ticket = prefiller.lasting_address.unfinished_ticket(call, (), b"")
        self._ticket = ticket._replace(
            lease=prefiller.new_lease(),
            tokens=prompt.tokens,
            prompt=prompt.digest,
            held_tokens=self._tokens,
        )
        prefiller.announcements.announce(self._ticket, self._request_id, world.clock.now)
        prefiller.after(queue_seconds, self._schedule)

    def _schedule(self):
        """Decide what becomes of the request in the next step."""
        world = self._world
        chance = world.rng.random() if world.network.faulty else 1
        if self.aborted:
            self._prefiller.announcements.withdraw(self._request_id, world.clock.now)
            self._leave()
        elif len(self._blocks) == self._tokens:
            self._finish()
        elif not self._prefiller.free_blocks or (self._blocks and chance < PREEMPTION_RATE):
            self._preempt()
        elif chance < PREEMPTION_RATE + STALL_RATE and self._blocks:
            self._stall()
        else:
            self._run_step()
        self._prefiller.send_updates()

    def _run_step(self):
        prefiller = self._prefiller
        if self._lease is None:
            self._lease = prefiller.announcements.begin(self._request_id)
        start = len(self._blocks)
        stop = min(start + self._world.rng.choice([1, 2, 4]), self._tokens)
        writes = []
        while len(self._blocks) < stop and prefiller.free_blocks:
            content = kv(prefiller.model, self._prompt.digest, len(self._blocks))
            self._blocks.append(prefiller.free_blocks.pop())
            writes.append((self._blocks[-1], content))
        stream = None
        if self._lease:
            stream = StreamStep(self._lease, len(self._blocks), (Table.pack(0, self._blocks),))
        self._running_ranks = len(prefiller.ranks)
        for rank in prefiller.ranks:
            rank.run_step(writes, stream, done=lambda: prefiller.after(0, self._rank_is_done))

    def _rank_is_done(self):
        self._running_ranks -= 1
        if not self._running_ranks:
            self._schedule()

    def _preempt(self):
        prefiller = self._prefiller
        if self._blocks:
            self._world.counts["preemptions"] += 1
            prefiller.announcements.interrupt(self._request_id, prefiller.new_lease())
            # The request often gets the same blocks again, which is the hardest case to notice.
            prefiller.take_back(reversed(self._blocks))
            self._blocks = []
            self._end_stream()
        prefiller.after(self._world.rng.random() * RETRY_SECONDS, self._schedule)

    def _stall(self):
        """Make no progress for long. Either the whole engine hangs, or only this request waits."""
        self._world.counts["stalled prefills"] += 1
        engine_hangs = self._world.rng.random() < 0.5
        if engine_hangs:
            self._prefiller.hangs_until = self._world.clock.now + STALL_SECONDS
        self._prefiller.after(STALL_SECONDS, self._end_stall, engine_hangs)

    def _end_stall(self, engine_hung):
        for decoder in self._world.decoders:
            follows = any(rank.follows(self._lease) for rank in decoder.ranks)
            promise(not follows, "a load waited too long for a stalled prefill")
            waits = engine_hung and decoder.waits_for(self._ticket.family)
            promise(not waits, "a claim waited too long for a stalled engine")
        self._schedule()

    def _finish(self):
        prefiller = self._prefiller
        if prefiller.announcements.has(self._request_id):
            prefiller.lease(
                self._request_id, self._ticket._replace(lease=self._lease), self._blocks
            )
            self._blocks = []
        self._leave()

    def _leave(self):
        self._prefiller.take_back(self._blocks)
        self._end_stream()
        self._prefiller.prefills.remove(self)

    def _end_stream(self):
        """The ranks hear of it only with the next step."""
        if self._lease:
            for rank in self._prefiller.ranks:
                rank.after(LATENCY, rank.end_stream, self._lease)
        self._lease = None
