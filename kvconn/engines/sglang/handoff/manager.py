"""What a rank has in either role, and what the two sides of a request have in common."""

import itertools
from array import array
from collections.abc import Sequence
from typing import Any, NamedTuple, NoReturn

import numpy as np
import torch
from sglang.srt.disaggregation.base.conn import BaseKVManager, KVArgs
from sglang.srt.disaggregation.common.conn import KVTransferError
from sglang.srt.runtime_context import get_context, get_device, get_parallel

from kvconn.connector import Connector
from kvconn.engines.sglang.handoff.memory import Metadata, Pool, Shard, describe_cache
from kvconn.engines.sglang.handoff.settings import Settings
from kvconn.engines.sglang.identity import handoff_identity
from kvconn.engines.sglang.updates import start_counting, update_count

MAX_ROOM = (1 << 63) - 1


class Prompt(NamedTuple):
    """What the two legs of a request must agree on, besides its room."""

    tokens: Sequence[int]
    context: bytes


class Manager(BaseKVManager):
    """One rank's Connector and metadata. The scheduler's thread owns it.

    SGLang makes it, and a hook then calls `start`. Both come after SGLang has captured its graphs.
    """

    serves: bool  # Whether decoders read this rank's cache.

    def __init__(self, args: KVArgs, settings: Settings) -> None:
        self.kv_args = args
        self.options = settings.options
        self.metadata = Metadata(args)
        parallel = get_parallel()
        self.shard = Shard(parallel.attn_tp_rank, parallel.attn_tp_size)
        self.model = handoff_identity(args.kv_cache_dtype_str, settings.namespace)
        self.model["metadata sizes"] = str(self.metadata.widths)
        self._numbers = itertools.count()
        start_counting()
        self._updates_at_start = update_count()

    def start(self, scheduler: Any, pool: Any, draft_pool: Any) -> None:
        """Make the Connector for the registered memory, which belongs to these pools."""
        self._vocabulary_size: int = scheduler.model_config.vocab_size
        device = torch.device(get_device().device)
        if device.type != "cpu":
            device = torch.device(device.type, self.kv_args.gpu_id)
        target = Pool(pool, scheduler.model_config.get_total_num_kv_heads())
        draft = None if draft_pool is None else Pool(draft_pool)
        cache = describe_cache(self.kv_args, target, draft, self.shard, device)
        self.connector = Connector(cache, self.options, serve=self.serves)

    def new_request_id(self, room: int) -> str:
        """Name a request. A client chooses the room, so that alone need not be unique."""
        return f"{room}#{next(self._numbers)}"

    def prompt_of(self, input_ids: Sequence[int]) -> Prompt:
        # An image's tokens lie beyond the vocabulary. They hold a hash of its processed pixels,
        # which two servers need not compute alike.
        tokens = np.clip(np.asarray(input_ids), -1, self._vocabulary_size).astype(np.int32)
        context = b""
        if update_count() != self._updates_at_start:
            version = get_context().resolved_server_args_dict()["weight_version"]
            context = f"updated to {version!r}".encode(errors="replace")
        return Prompt(array("i", tokens.tobytes()), context)

    def deregister_buffer_to_engine(self) -> None:
        """SGLang calls this before it gives up the cache's memory."""
        self.connector.suspend()

    def register_buffer_to_engine(self) -> None:
        self.connector.resume()


def check_room(room: object) -> None:
    """Raise ValueError for a room that SGLang's metadata cannot carry.

    A decoder takes 0 there to mean that the metadata is yet to come, and would wait for ever. A
    larger room than MAX_ROOM would crash the prefiller.
    """
    if not isinstance(room, int) or not 1 <= room <= MAX_ROOM:
        raise ValueError(f"bootstrap_room must be a number from 1 to {MAX_ROOM}")


def raise_failure(room: int, reason: str | None) -> NoReturn:
    """Tell SGLang why a request has failed. With no reason, it failed on another rank."""
    message = reason or "the hand-off failed on another rank"
    raise KVTransferError(room, message, is_from_another_rank=reason is None)
