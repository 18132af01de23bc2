"""How much of a prompt can be loaded, and stopping a prefiller there."""

import copy
import re
from typing import Any

# vLLM puts a sample's number before a call's id, and a prompt's and a random ending after it.
_ID = re.compile(r"(?:\d+_)?(?:(cmpl-.*?)-\d+|(.*?))(?:-[0-9a-f]{8})?", re.DOTALL)


def call_id(request_id: str) -> str:
    """What all the requests of one HTTP call have in common."""
    call = _ID.fullmatch(request_id)
    return call[1] or call[2] if call else ""


class Prompt:
    def __init__(self, request: Any, lookahead: int) -> None:
        self.request = self.original = request
        # The decoder computes the last token for its logits, and a drafter's KV looks ahead.
        self.limit = max(request.num_prompt_tokens - max(lookahead, 1), 0)
        self.offered = max(self.limit, 1)  # a ticket is for at least one token

    def cut(self, config: Any, hash_block_size: int) -> bool:
        """Stop the request at `limit`, since a recurrent state cannot be wound back."""
        request, limit = self.request, self.limit
        places = (item.mm_position for item in request.mm_features or ())
        if any(place.offset + place.length > limit for place in places):
            return False
        if request.skip_reading_external_kv or not (limit and request.sampling_params):
            return False
        self.original = copy.copy(request)
        for name in "prompt_token_ids", "prompt_embeds", "prompt_is_token_ids":
            if (whole := getattr(request, name)) is not None:
                setattr(request, name, whole[:limit])
        del request._all_token_ids[limit:]
        request.num_prompt_tokens, request.max_tokens = limit, 1
        request.truncate_block_hashes(hash_block_size, config.num_hash_lookahead_tokens)
        return True
