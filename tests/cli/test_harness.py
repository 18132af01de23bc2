"""The prefiller and the decoder that the commands share."""

import pytest

from kvconn import TransferError
from kvconn.cli.bench.sample import DEST_SEED, MODEL, SOURCE_SEED, Sample
from kvconn.cli.bench.shapes import Shape
from kvconn.cli.harness import Decoder, Prefiller
from kvconn.config.options import Options
from kvconn.errors import Cause

SHAPE = Shape(layers=2, heads=2, width=16, block_size=16)
PROMPT = range(64)


def test_a_decoder_reports_a_miss_with_its_cause_and_then_loads_the_next_ticket():
    source = Sample(SHAPE, len(PROMPT), "cpu", SOURCE_SEED)
    dest = Sample(SHAPE, len(PROMPT), "cpu", DEST_SEED)
    options = Options(ring_size=1 << 20)
    with (
        Prefiller(source.cache, MODEL, options) as prefiller,
        Decoder(dest.cache, MODEL, options) as decoder,
    ):
        other_ticket = prefiller.offer("other", range(1, 65), source.blocks)
        with pytest.raises(TransferError) as miss:
            decoder.load(other_ticket, PROMPT, dest.blocks)
        assert miss.value.cause == Cause.OTHER_PROMPT
        assert not dest.equals(source)

        ticket = prefiller.offer("same", PROMPT, source.blocks)
        loaded = decoder.load(ticket, PROMPT, dest.blocks)
    assert loaded.result.nbytes == source.nbytes
    assert dest.equals(source)
