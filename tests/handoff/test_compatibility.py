"""A decoder's comparison of a prefiller's media processor with its own."""

import pytest

from kvconn.cache.identity import MEDIA, model_digest
from kvconn.errors import Cause
from kvconn.handoff.protocol.compatibility import Compatibility
from kvconn.handoff.protocol.messages import EngineDescription
from kvconn.handoff.protocol.tickets import Table, Ticket
from kvconn.rank import Endpoint
from tests.helpers.caches import Geometry

RELEASED = {"weights": "a"}
OURS = RELEASED | {f"{MEDIA}preprocessor_config.json": "1"}
OTHER = RELEASED | {f"{MEDIA}preprocessor_config.json": "2"}


def mismatch(prefiller, decoder):
    ranks = (Endpoint(Geometry().build(0)[0].spec, {"tcp": {}}, {}),)
    tables = (Table(0, b"1234"),)
    ticket = Ticket("here", b"engine", b"lease", 3, b"prompt", model_digest(prefiller), tables)
    compatibility = Compatibility(decoder, ranks, map_gpu=True)
    compatibility.learn(ticket, EngineDescription(prefiller, ranks, ""))
    assert compatibility.mismatch(ticket, 3) is None  # A prompt of text always fits.
    return compatibility.media_mismatch(ticket)


@pytest.mark.parametrize(
    ("prefiller", "decoder"), [(OURS, OURS), (RELEASED, OURS), (OURS, RELEASED)]
)
def test_an_equal_or_an_unreported_media_processor_fits(prefiller, decoder):
    assert mismatch(prefiller, decoder) is None


def test_another_media_processor_is_another_model():
    failure = mismatch(OTHER, OURS)
    assert failure.cause == Cause.OTHER_MODEL
    assert "preprocessor_config.json is 2 there and 1 here" in str(failure)
