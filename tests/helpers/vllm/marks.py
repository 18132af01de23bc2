"""A layer that stands in for a model: it writes marks into the cache, and checks what it attends.

A position's mark is a row of bytes made from the layer's name and a hash of all tokens up to that
position. Like real KV, it is therefore the same in every engine, and differs for another prompt.
"""

import zlib

import torch
from vllm.v1.core import single_type_kv_cache_manager as managers

SAMPLED = 7  # The token that every step samples.
RING_GROUP = 4  # A circular buffer holds the tokens since the last multiple of this.


def sampled_token(request, usual=SAMPLED):
    """Return the token that a step samples for a request, which may allow only others."""
    allowed = request.sampling_params and request.sampling_params.allowed_token_ids
    return allowed[0] if allowed and usual not in allowed else usual


class MarkedLayer:
    """One layer of one engine.

    With `scrambled`, a token's bytes lie all over its page, so a copy that cuts pages by token
    fails. A drafter's layer has a `lookahead`: its marks depend on that many later tokens.
    """

    def __init__(self, name, group, tensor, scrambled, lookahead):
        self._name = name
        self._group = group
        self._spec = group.specs[name]
        self.lookahead = lookahead
        self._bytes = tensor.view(torch.uint8)
        _, heads, self._rows_per_page, width = self._bytes.shape
        generator = torch.Generator().manual_seed(zlib.crc32(name.encode()))
        self._multipliers = torch.randint(1 << 30, (heads * width,), generator=generator)
        self._byte_order = None
        if scrambled:
            self._byte_order = torch.randperm(self._bytes[0].numel(), generator=generator)

    def run(self, request, table, start, stop):
        """Compute positions `start` to `stop`: check what they read, and write their marks."""
        self._hashes = self._prefix_hashes(request)
        manager = self._group.manager
        if manager is managers.MambaManager:
            self._run_mamba(table, start, stop)
        elif manager is managers.CircularBufferManager:
            if start % RING_GROUP:
                self._check_state(table[0], start)
            self._write_state(table[0], stop)
        else:
            self._run_attention(request, torch.tensor(table), start, stop)

    def write_rejected(self, table, start, stop):
        """Leave wrong marks at these positions, as rejected draft tokens do in attention layers."""
        if self._group.manager not in (managers.MambaManager, managers.CircularBufferManager):
            blocks, rows, positions = self._locate(torch.tensor(table), start, stop)
            self._write(blocks, rows, torch.zeros_like(positions))

    def _prefix_hashes(self, request):
        tokens = [*request.all_token_ids, *[sampled_token(request)] * self.lookahead]
        hashes = []
        running = 0
        for token in tokens:
            running = zlib.crc32(b"%d" % token, running)
            hashes.append(running)
        return torch.tensor(hashes[self.lookahead :])

    def _run_mamba(self, table, start, stop):
        size = self._group.block_size
        if start:
            self._check_state(table[(start - 1) // size], start)
        self._write_state(table[(stop - 1) // size], stop)
        # Where vLLM has allocated a block on the way, the kernel leaves the state there too.
        next_boundary = start - start % size + size
        for boundary in range(next_boundary, stop, size):
            block = table[boundary // size - 1]
            if block:
                self._write_state(block, boundary)

    def _check_state(self, block, tokens):
        self._check(torch.tensor([block]), torch.tensor([0]), torch.tensor([tokens - 1]))

    def _write_state(self, block, tokens):
        self._write(torch.tensor([block]), torch.tensor([0]), torch.tensor([tokens - 1]))

    def _run_attention(self, request, table, start, stop):
        self._check(*self._locate(table, self._first_attended(request, start), start))
        blocks, rows, positions = self._locate(table, start, stop)
        allocated = blocks > 0  # Block 0 is vLLM's null block.
        self._write(blocks[allocated], rows[allocated], positions[allocated])

    def _first_attended(self, request, start):
        manager = self._group.manager
        params = self._group.params
        first = 0
        if manager is managers.ChunkedLocalAttentionManager:
            first = start - start % params.attention_chunk_size
        elif issubclass(manager, managers.SlidingWindowManager):
            first = max(start - params.sliding_window + 1, 0)
        if manager.__name__ == "DFlashSlidingWindowManager":  # It reads only at the prompt's end.
            first = max(first, request.num_tokens - params.sliding_window + 1)
        if not self._group.prefix_cacheable:  # vLLM rebuilds this group from `replay_start`.
            first = max(first, request.replay_start)
        return first

    def _locate(self, table, start, stop):
        """Return the block, the row and the last token of each row that these tokens complete."""
        tokens_per_row = self._spec.tokens_per_state
        rows_per_block = self._spec.num_states
        rows = torch.arange(start // tokens_per_row, max(stop, start) // tokens_per_row)
        last_tokens = (rows + 1) * tokens_per_row - 1
        return table[rows // rows_per_block], rows % rows_per_block, last_tokens

    def _marks(self, positions):
        products = self._hashes[positions, None] * self._multipliers
        return (products >> 24).to(torch.uint8)

    def _cells(self, blocks, rows):
        """Return a view of the cache, and the index of these rows' bytes in it."""
        if self._byte_order is None:
            return self._bytes, (blocks, slice(None), rows)
        shape = (len(self._bytes), len(self._byte_order))
        pages = self._bytes.as_strided(shape, (self._bytes.stride(0), 1))
        offsets = self._byte_order.view(self._rows_per_page, -1)[rows]
        return pages, (blocks[:, None], offsets)

    def _check(self, blocks, rows, positions):
        cells, index = self._cells(blocks, rows)
        wrong = (cells[index].flatten(1) != self._marks(positions)).any(1)
        assert not wrong.any(), f"{self._name} is wrong at {positions[wrong].tolist()}"

    def _write(self, blocks, rows, positions):
        cells, index = self._cells(blocks, rows)
        cells[index] = self._marks(positions).view(cells[index].shape)
