"""Checksums of the weights that a worker has in memory.

vLLM's own checksums copy every tensor to the host and hash it there, which takes minutes for a
large model. These add up each tensor's 64-bit words where it lies, and need next to no memory.
They tell versions of the weights apart, and are no defence against a forger.
"""

import hashlib
import logging
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch

from kvconn.engines.vllm import compat

log = logging.getLogger(__name__)

WORD_BYTES = 8
# A tensor is summed by the rows and by the columns of a table this wide. The width is a prime, so
# that it does not line up with the tensor's own rows.
TABLE_WORDS = 2039
# A tensor that has gaps, or is not aligned to a word, is copied in pieces of at most this size.
# The KV cache has taken nearly all of a GPU's memory by then.
MAX_COPY_BYTES = 32 << 20


class RankSums(NamedTuple):
    """The checksums of one rank's weights."""

    digest: bytes  # This changes if any value changes or moves.
    totals: dict[str, int]  # The sum of each tensor's words. The totals of TP shards add up.


def sum_weights(worker: compat.Worker) -> RankSums | None:
    """Read all of a worker's weights, in its process. Return None if that is not possible."""
    digest = hashlib.sha256()
    totals = {}
    try:
        for name, tensor in _weights(worker):
            totals[name] = 0
            for data in _byte_pieces(_in_memory_order(tensor)):
                row_sums, column_sums, rest = _table_sums(data)
                for part in row_sums, column_sums, rest:
                    digest.update(part.numpy().data)
                totals[name] += int(column_sums.sum() + rest.sum())
            totals[name] %= 2**64
    except Exception as error:  # An error would stop the engine.
        log.warning(
            "kvconn: cannot read the weights, so any call may count as an update: %s", error
        )
        return None
    return RankSums(digest.digest(), totals)


def content_name(ranks: Sequence[RankSums]) -> str:
    """Name an engine's weights, so that engines with other TP or PP sizes mostly give that name.

    Ranks that have the same total for a tensor are taken to hold copies of it. The names differ
    where only a part of a tensor is copied, or where each shard is packed in its own way.
    """
    shard_totals: dict[str, set[int]] = {}
    for rank in ranks:
        for name, total in rank.totals.items():
            shard_totals.setdefault(name, set()).add(total)
    totals = sorted((name, sum(shards) % 2**64) for name, shards in shard_totals.items())
    return hashlib.sha256(repr(totals).encode()).hexdigest()[:32]


def _weights(worker: compat.Worker) -> Iterator[tuple[str, torch.Tensor]]:
    for prefix, model in ("", worker.get_model()), ("draft.", worker.get_draft_model()):
        if model is None:
            continue
        # Tied weights are listed under both names, as they are when PP puts them on two ranks.
        for name, parameter in model.named_parameters(remove_duplicate=False):
            yield from compat.plain_tensors(prefix + name, parameter)
        for name, buffer in model.named_buffers():
            if name.endswith("scale"):  # Other buffers may be written in every step.
                yield prefix + name, buffer


def _in_memory_order(tensor: torch.Tensor) -> torch.Tensor:
    """Return a view in the order of the tensor's memory, which spares a transposed one a copy."""
    # Half-loaded weights are on the meta device. vLLM also frees the memory of some that it has
    # repacked, and to read those would crash the worker.
    if tensor.is_meta or (tensor.numel() and not tensor.untyped_storage().nbytes()):
        raise ValueError("a tensor has no data")
    tensor = tensor.detach()
    if tensor.element_size() == 1:  # torch cannot copy every packed type.
        tensor = tensor.view(torch.uint8)
    return tensor.permute(sorted(range(tensor.dim()), key=tensor.stride, reverse=True))


def _byte_pieces(tensor: torch.Tensor) -> Iterator[torch.Tensor]:
    """Yield a tensor's bytes as flat pieces that each begin at a word."""
    offset = tensor.storage_offset() * tensor.element_size()
    is_aligned = offset % WORD_BYTES == 0 and tensor.data_ptr() % WORD_BYTES == 0
    if not (is_aligned and tensor.is_contiguous()):
        if tensor.nbytes > MAX_COPY_BYTES:
            for part in _split(tensor):
                yield from _byte_pieces(part)
            return
        tensor = tensor.clone(memory_format=torch.contiguous_format)
    yield tensor.as_strided([tensor.numel()], [1]).view(torch.uint8)


def _split(tensor: torch.Tensor) -> Sequence[torch.Tensor]:
    """Cut a tensor into smaller ones, where possible between words, so that its total is kept."""
    if len(tensor) <= WORD_BYTES:
        return tensor.unbind()
    half = max(len(tensor) // 2 // WORD_BYTES, 1) * WORD_BYTES
    return tensor[:half], tensor[half:]


def _table_sums(data: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """Return the sums of a table's rows and of its columns, and the words that fill no row."""
    rows, left_over = divmod(len(data), TABLE_WORDS * WORD_BYTES)
    table_bytes = len(data) - left_over
    rest = torch.zeros(left_over // WORD_BYTES + 1, dtype=torch.int64, device="cpu")
    rest.view(torch.uint8)[:left_over] = data[table_bytes:]
    if not rows:
        return rest[:0], rest[:0], rest
    table = data[:table_bytes].view(torch.int64).view(rows, TABLE_WORDS)
    return table.sum(1).cpu(), table.sum(0).cpu(), rest
