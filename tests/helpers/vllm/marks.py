"""In place of a model: it marks the cache with hashes of the prompt, and checks what it attends."""

import itertools
import zlib

import torch
from vllm.v1.core import single_type_kv_cache_manager as managers

SAMPLED = 7


class MarkedLayer:
    """With `scrambled`, a token's bytes lie all over its page. A drafter has a `lookahead`."""

    def __init__(self, name, group, tensor, scrambled, lookahead):
        self._name, self._group, self.spec = name, group, group.kv_cache_specs[name]
        self._lookahead, self._raw = lookahead, tensor.view(torch.uint8)
        _, heads, self._rows, width = self._raw.shape
        generator = torch.Generator().manual_seed(zlib.crc32(name.encode()))
        self._keys = torch.randint(1 << 30, (heads * width,), generator=generator)
        self._order = scrambled and torch.randperm(self._raw[0].numel(), generator=generator)

    def run(self, request, table, start, stop):
        tokens = [*request.all_token_ids, *[SAMPLED] * self._lookahead]
        hashes = itertools.accumulate(tokens, lambda h, t: zlib.crc32(b"%d" % t, h), initial=0)
        self._hashes = torch.tensor(list(hashes)[1 + self._lookahead :])
        manager, size = self._group.manager_cls, self._group.block_size
        if manager is managers.MambaManager:
            self._step_state(
                table[max(start - 1, 0) // size], table[(stop - 1) // size], start, stop
            )
            for end in range(start - start % size + size, stop, size):  # checkpoints on the way
                if block := table[end // size - 1]:
                    self._step_state(0, block, 0, end)
        elif manager is managers.CircularBufferManager:  # it holds a group that is still open
            self._step_state(table[0], table[0], start * bool(start % 4), stop)
        else:
            self._attend(torch.tensor(table), self._first(request, start), start, stop)

    def _first(self, request, start):
        first, params = 0, self._group.manager_config.params
        if self._group.manager_cls is managers.ChunkedLocalAttentionManager:
            first = start - start % params.attention_chunk_size
        elif issubclass(self._group.manager_cls, managers.SlidingWindowManager):
            first = max(start - params.sliding_window + 1, 0)
        if (
            self._group.manager_cls is managers.DFlashSlidingWindowManager
        ):  # it reads only at the end
            first = max(first, request.num_tokens - params.sliding_window + 1)
        return first if self._group.prefix_cacheable else max(first, request.replay_start)

    def _step_state(self, old, new, start, stop):
        row = torch.zeros(1, dtype=torch.long)
        if start:
            self._check(row + old, row, row + start - 1)
        self._write(row + new, row, row + stop - 1)

    def _attend(self, table, first, start, stop):
        step, per_block = self.spec.tokens_per_state, self.spec.num_states
        for act, lo, hi in (self._check, first, start), (self._write, start, stop):
            states = torch.arange(lo // step, max(hi, lo) // step)
            blocks = table[states // per_block]
            if act == self._write:
                states, blocks = states[blocks > 0], blocks[blocks > 0]
            act(blocks, states % per_block, states * step + step - 1)

    def _marks(self, positions):
        return (self._hashes[positions, None] * self._keys >> 24).to(torch.uint8)

    def _cells(self, blocks, rows):
        if self._order is False:
            return self._raw, (blocks, slice(None), rows)
        pages = self._raw.as_strided((len(self._raw), len(self._order)), (self._raw.stride(0), 1))
        return pages, (blocks[:, None], self._order.view(self._rows, -1)[rows])

    def _check(self, blocks, rows, positions):
        cells, index = self._cells(blocks, rows)
        wrong = (cells[index].flatten(1) != self._marks(positions)).any(1)
        assert not wrong.any(), f"{self._name} is wrong at {positions[wrong].tolist()}"

    def _write(self, blocks, rows, positions):
        cells, index = self._cells(blocks, rows)
        cells[index] = self._marks(positions).view(cells[index].shape)
