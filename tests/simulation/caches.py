"""What the simulated caches look like, and what stands for the KV and the tokens in them."""

from functools import cache

from kvconn.cache.groups import layer_groups
from kvconn.cache.spec import KV, CacheSpec, Field, LayerSpec
from kvconn.handoff.protocol.sharing import MIN_SLICE_BYTES
from kvconn.rank import Endpoint

LAYERS = ("a", "b")  # Each is a layer group.
HEADS = 6
HEAD_BYTES = MIN_SLICE_BYTES  # A slice may then end after any token.
BLOCKS = 24  # A block holds one token.
GARBAGE = None


@cache
def endpoints(ranks, host=""):
    """Describe an engine whose layers are sharded over `ranks` ranks."""
    heads = HEADS // ranks
    field = Field(address=0, width=HEAD_BYTES, page_stride=0, head_stride=0, token_stride=0)
    described = []
    for rank in range(ranks):
        layer = LayerSpec(
            name="",
            kind=KV,
            dtype="f",
            scales=(),
            first_head=rank * heads,
            heads=heads,
            total_heads=HEADS,
            page_tokens=1,
            fields=(field,),
        )
        layers = tuple(layer._replace(name=name) for name in LAYERS)
        spec = CacheSpec(device="cuda", num_blocks=BLOCKS, block_size=1, layers=layers)
        endpoint = Endpoint(
            spec,
            addresses={},
            absent={},
            machine=host,
            streams=True,
            layer_groups=layer_groups(spec),
        )
        described.append(endpoint)
    return tuple(described)


def kv(model, prompt, position):
    """Return what stands for a token's KV. It differs whenever the real KV would."""
    return model["weights"], prompt, position


def first_token(model, prompt, family):
    """Return what stands for the token that a prefiller samples for one prompt of a call."""
    return repr((model["weights"], prompt, family)).encode()
