"""The option `encrypt`, as someone on the network between two hosts meets it."""

import contextlib
import logging
import socket
from contextlib import ExitStack

import pytest

import kvconn
from kvconn.errors import Cause
from kvconn.net import openssl, tls
from tests.helpers.caches import Geometry
from tests.helpers.exponents import tame
from tests.helpers.hosts import two_hosts
from tests.helpers.peers import Decoder, Prefiller, until
from tests.helpers.streams import StreamingPrefiller, claim_stream
from tests.helpers.transports import ENCRYPT, TCP, FaultyNetwork

LAYER = "a layer with a telling name"
SHAPE = Geometry(layers=(LAYER,), heads=4, widths=(128, 128), blocks=64)
TOKENS = 1024
BLOCKS = range(64)
KV_BYTES = 2 << 20


def hand_off(decoder, prefiller, name):
    return decoder.load("d", prefiller.offer(name, TOKENS, BLOCKS), TOKENS, BLOCKS)


def assert_exact(decoder):
    decoder.expect([SHAPE], BLOCKS, BLOCKS, TOKENS)
    assert decoder.exact()


@pytest.mark.slow
@pytest.mark.parametrize("encrypt", [False, True])
def test_a_capture_of_a_streamed_hand_off_shows_it_only_without_the_option(encrypt):
    options = {"encrypt": encrypt, "compress": False, "timeout": 20}
    with two_hosts() as (there, here), here.capturing() as captured, ExitStack() as stack:
        with there.entered():
            prefiller = StreamingPrefiller([SHAPE], options=options | {"host": there.address})
            stack.enter_context(prefiller)
        with here.entered(), Decoder(SHAPE, **options) as decoder:
            address = prefiller.announce("r", TOKENS)
            decoder.start(claim_stream(decoder, "r", address, TOKENS, BLOCKS))
            prefiller.await_decoder()
            prefiller.begin_step("r", BLOCKS, 0, TOKENS)
            prefiller.write_everything()
            prefiller.end_step()
            decoder.expect([SHAPE], BLOCKS, BLOCKS, TOKENS)
            until(decoder.exact)  # The KV comes before the prefill has ended.
            prefiller.finish("r", TOKENS, BLOCKS)
            (result,) = decoder.finish()
    assert result.error is None
    assert result.backend == "tcp"
    assert len(captured) > KV_BYTES

    kv = decoder.raw.numpy().tobytes()
    samples = [kv[start : start + 16] for start in range(0, KV_BYTES, 8192)]
    found = sum(sample in captured for sample in samples)
    assert found == 0 if encrypt else found > 0.9 * len(samples)  # A packet may end in a sample.
    for telling in LAYER.encode(), prefiller._leases["r"]:
        assert (telling in captured) != encrypt


class RecordAttacker(FaultyNetwork):
    """Does something to one full TLS record that the prefiller sends, once `attack` is set."""

    attack = None

    def _relay(self, source, dest, faulty):
        if not faulty:
            super()._relay(source, dest, faulty)
            return
        earlier = None
        with source, source.makefile("rb") as stream, contextlib.suppress(OSError):
            while header := stream.read(tls.HEADER_BYTES):
                record = header + stream.read(int.from_bytes(header[3:]))
                is_full = len(record) > tls.RECORD_BYTES
                if is_full and earlier and self.attack:
                    record = self.attack(record, earlier)
                    self.attack = None
                elif is_full:
                    earlier = record
                dest.sendall(record)
            dest.shutdown(socket.SHUT_RDWR)


ATTACKS = {
    "altered": lambda record, earlier: record[:999] + bytes([record[999] ^ 1]) + record[1000:],
    "replayed in its place": lambda record, earlier: earlier,
    "replayed before it": lambda record, earlier: earlier + record,
    "dropped": lambda record, earlier: b"",
}


@pytest.mark.parametrize("attack", ATTACKS)
def test_a_record_that_is_tampered_with_fails_the_load_and_the_next_is_right(
    device, monkeypatch, attack
):
    network = RecordAttacker(monkeypatch)
    options = TCP | ENCRYPT | {"tcp_sockets": 1, "compress": False, "timeout": 20}
    with (
        Prefiller([SHAPE], device, options) as prefiller,
        Decoder(SHAPE, device, **options) as decoder,
    ):
        network.attack = ATTACKS[attack]
        result = hand_off(decoder, prefiller, "p")
        assert result.cause == Cause.DAMAGED
        assert "TLS" in result.error  # The checksum, which anyone can forge, did not find it.
        assert decoder.exact()

        assert not hand_off(decoder, prefiller, "q").error
        assert_exact(decoder)


def test_kv_is_compressed_before_it_is_encrypted(device, monkeypatch, caplog):
    caplog.set_level(logging.INFO, "kvconn")
    ciphertext = []
    encrypt = tls.Tls.encrypt

    def count_and_encrypt(self, data):
        records = encrypt(self, data)
        ciphertext.append(len(records))
        return records

    monkeypatch.setattr(tls.Tls, "encrypt", count_and_encrypt)
    options = TCP | ENCRYPT | {"compress": True}
    with (
        Prefiller([SHAPE], device, options) as prefiller,
        Decoder(SHAPE, device, **options) as decoder,
    ):
        kv = tame(prefiller.raws[0])
        prefiller.raws[0].copy_(kv)
        assert not hand_off(decoder, prefiller, "p").error
        assert decoder.raw.equal(kv)
    assert 0.6 * KV_BYTES < sum(ciphertext) < 0.85 * KV_BYTES
    assert "encrypted with TLS 1.3, compressed" in caplog.text


@pytest.mark.parametrize("end", ["prefiller", "decoder"])
def test_the_option_at_one_end_is_a_miss_that_says_so(end):
    with (
        Prefiller([SHAPE], options={"encrypt": end == "prefiller"}) as prefiller,
        Decoder(SHAPE, encrypt=end == "decoder") as decoder,
    ):
        ticket = prefiller.offer("p", 9, [0])
        with pytest.raises(kvconn.TransferError, match=f"set only at the {end}$") as raised:
            decoder.claim("d", ticket, 9, [0])
        assert raised.value.cause == Cause.NO_TRANSPORT
        decoder.consumer.release("d")
        assert until(prefiller.ended) == ["p"]


def test_a_prefiller_that_only_says_that_it_encrypts_is_refused():
    with kvconn.Connector(SHAPE.build(0)[0], **TCP) as rank, Decoder(SHAPE, **ENCRYPT) as decoder:
        endpoint = rank.endpoint._replace(encrypts=True)
        with kvconn.Producer({"weights": "test"}, [endpoint]) as producer:
            result = decoder.load("d", producer.offer("p", range(9), [0]), 9, [0])
        assert result.cause == Cause.SECRET
        assert decoder.exact()


def test_engines_on_one_host_still_share_memory():
    with Prefiller([SHAPE], options=ENCRYPT) as prefiller, Decoder(SHAPE, **ENCRYPT) as decoder:
        assert hand_off(decoder, prefiller, "p").backend == "shm-ring"
        assert_exact(decoder)


def test_without_openssl_start_up_fails_and_names_the_package(monkeypatch):
    monkeypatch.setattr(openssl, "LIBRARY", "libssl.so.none")
    monkeypatch.setattr(openssl, "load", openssl.load.__wrapped__)
    monkeypatch.setattr(tls, "_context", tls._context.__wrapped__)
    with pytest.raises(ValueError, match="Install libssl3"):
        kvconn.Connector(SHAPE.build(0)[0], serve=False, encrypt="yes")
