"""Engines with the option `encrypt`: what their store shows, and what they take from it."""

import logging
import mmap
import struct
from contextlib import closing

import pytest

pytest.importorskip("cryptography", minversion="50")

import kvconn
from kvconn import cli
from kvconn.config.options import Options
from kvconn.errors import Cause
from kvconn.store import entry
from kvconn.store.backends import open_store
from kvconn.store.backends.sealed.cipher import Cipher
from kvconn.store.ticket import read_store_ticket
from tests.helpers.peers import until
from tests.helpers.store.engines import (
    KV,
    MLA,
    STORE_KINDS,
    Engine,
    contents,
    entry_files,
    key_in_name,
    prompt,
    tp,
    truth,
)
from tests.helpers.store.places import place
from tests.helpers.store.sealing import (
    CHECK_OFFSET,
    EXPIRY_OFFSET,
    HEADER_BYTES,
    KEY_OFFSET,
    OTHER_SECRET,
    SECRET,
    SIZE_OFFSET,
    VERSION_OFFSET,
    sealing,
    with_field,
    with_flipped_bit,
)

TOKENS = prompt(3 * 256)
KNOWN_KV = truth(TOKENS, "a", 0, 144)[300].numpy().tobytes()  # One token of one layer of MLA.


@pytest.fixture
def sealed(start, tmp_path):
    """Return a function that makes engines which seal the store in `tmp_path`."""

    def sealed(*geometries, secret=SECRET, **options):
        return start(*geometries, **sealing(tmp_path, secret), **options)

    return sealed


def raw_entries(options):
    """Return every entry of a store by its key, as someone without the secret reads it."""
    buffer = memoryview(mmap.mmap(-1, 1 << 20))
    with closing(open_store(Options.parse(options))) as store:
        store.pin(buffer)
        keys = [key for key, _ in store.entries()]
        return {key: bytes(buffer[: store.get([key], [buffer])[0]]) for key in keys}


@pytest.mark.parametrize("kind", STORE_KINDS)
def test_only_an_unsealed_store_shows_kv_and_keys(kind, tmp_path):
    with (
        place(kind, tmp_path) as (options, _),
        Engine([MLA], **options, **sealing(tmp_path)) as sealing_engine,
        Engine([MLA], **options) as plain_engine,
    ):
        sealing_engine.save(TOKENS)
        assert sealing_engine.load(TOKENS) == 768
        assert plain_engine.find(TOKENS) == 0
        plain_engine.save(TOKENS)
        assert plain_engine.load(TOKENS) == 768
        everything = raw_entries(options)

    plain = {key: data for key, data in everything.items() if data[VERSION_OFFSET] == 1}
    hidden = [key + data for key, data in everything.items() if key not in plain]
    assert len(plain) == len(hidden) == 3
    assert KNOWN_KV in b"".join(plain.values())
    checksums = [data[64:72] for data in plain.values()]
    for telltale in [KNOWN_KV[:16], *checksums, *(key[:8] for key in plain)]:
        assert telltale not in b"".join(hidden)


def test_engines_with_another_tp_share_sealed_entries(sealed, device):
    sealed(*tp(KV, 2), device=device).save(TOKENS)
    assert sealed(*tp(KV, 4), device=device).load(TOKENS) == 768


def test_two_secrets_and_no_secret_share_a_store_and_harm_nothing(start, sealed, tmp_path):
    engines = [sealed(MLA), sealed(MLA, secret=OTHER_SECRET), start(MLA)]
    for engine in engines:
        assert engine.find(TOKENS) == 0
        engine.save(TOKENS)
    before = contents(tmp_path)
    assert len(before) == 9
    assert [engine.load(TOKENS) for engine in engines] == [768] * 3
    assert cli.main(["store", "verify", f"file://{tmp_path}", "--repair"]) == 0
    assert contents(tmp_path) == before


def key_of(sealed_entry):
    return sealed_entry[KEY_OFFSET : KEY_OFFSET + 32]


def cut_with_a_fitting_header(data):
    (size,) = struct.unpack_from("<Q", data, SIZE_OFFSET)
    return with_field(data, SIZE_OFFSET, struct.pack("<Q", size - 16))[:-16]


# Each takes a sealed entry and the things that someone without its secret could put in its place.
TAMPERING = {
    "changed KV": lambda data, others: with_flipped_bit(data, 999),
    "changed tag": lambda data, others: with_flipped_bit(data, -1),
    "cut": lambda data, others: data[:-1],
    "cut, with a fitting header": lambda data, others: cut_with_a_fitting_header(data),
    "padded": lambda data, others: data + bytes(100),
    "too long for a slot": lambda data, others: data + bytes(1 << 16),
    "swapped": lambda data, others: others["neighbour"],
    "swapped and renamed": lambda data, others: with_field(
        others["neighbour"], KEY_OFFSET, key_of(data)
    ),
    "another body": lambda data, others: data[:HEADER_BYTES] + others["neighbour"][HEADER_BYTES:],
    "another secret": lambda data, others: with_field(others["foreign"], KEY_OFFSET, key_of(data)),
    "unsealed": lambda data, others: others["plain"],
    "unsealed and renamed": lambda data, others: with_field(
        others["plain"], KEY_OFFSET, key_of(data)
    ),
    "another expiry time": lambda data, others: with_field(data, EXPIRY_OFFSET, b"\xff" * 8),
    "a later version": lambda data, others: with_field(data, VERSION_OFFSET, b"\x03"),
}


@pytest.mark.parametrize("tampering", TAMPERING)
def test_a_tampered_entry_is_a_miss_and_is_saved_anew(start, sealed, tmp_path, tampering):
    start(MLA, store=f"file://{tmp_path}/plain").save(TOKENS)
    sealed(MLA, store=f"file://{tmp_path}/foreign", secret=OTHER_SECRET).save(TOKENS)
    others = {name: entry_files(tmp_path / name)[1].read_bytes() for name in ("plain", "foreign")}
    engine = sealed(MLA)
    engine.save(TOKENS)
    _, second, first = entry_files(tmp_path)
    others["neighbour"] = first.read_bytes()
    second.write_bytes(TAMPERING[tampering](second.read_bytes(), others))

    assert engine.failed_load(TOKENS).cause == Cause.DAMAGED
    assert not second.exists()
    assert engine.load(TOKENS) == 256
    engine.save(TOKENS)
    assert engine.load(TOKENS) == 768


def test_verifying_tells_damage_from_another_secret(start, sealed, tmp_path):
    def verify(check, name, data):
        check(memoryview(data), len(data), key_in_name(name))

    sealed(MLA).save(TOKENS[:256])
    ((name, data),) = contents(tmp_path).items()
    verify(Cipher(SECRET).verify, name, data)
    for check in entry.verify, Cipher(OTHER_SECRET).verify:
        with pytest.raises(entry.Sealed):
            verify(check, name, data)
    for damaged in with_flipped_bit(data, 999), with_flipped_bit(data, CHECK_OFFSET), data[:-1]:
        with pytest.raises(entry.Damaged):
            verify(Cipher(SECRET).verify, name, damaged)

    start(MLA, store=f"file://{tmp_path}/plain").save(TOKENS[:256])
    ((name, data),) = contents(tmp_path / "plain").items()
    verify(Cipher(SECRET).verify, name, data)


def test_a_far_hit_fills_the_near_tier_with_sealed_entries(sealed, tmp_path):
    near, far = tiers = [tmp_path / "near", tmp_path / "far"]
    sealed(MLA, store=f"file://{far}").save(TOKENS)
    with sealed(MLA, store=[f"file://{tier}" for tier in tiers]) as engine:
        assert engine.load(TOKENS) == 768
        until(lambda: len(entry_files(near)) == 3)
    assert KNOWN_KV[:16] not in b"".join(contents(near).values())
    assert sealed(MLA, store=f"file://{near}").load(TOKENS) == 768


def test_a_hand_off_through_a_sealed_store_has_a_ticket_that_hides_the_prompt(start, sealed):
    def ticket_of(prefiller):
        prefiller.save(TOKENS, hand_off=True)
        return prefiller.prefixes.offer("r")

    ticket = ticket_of(sealed(MLA))
    assert sealed(MLA).load(TOKENS, ticket=ticket) == 768
    plain_ticket = ticket_of(start(MLA))
    guessable_hash = read_store_ticket(Options().secret, plain_ticket).prompt
    assert read_store_ticket(SECRET, ticket).prompt != guessable_hash


@pytest.mark.parametrize("prefiller_seals", [True, False])
def test_engines_that_differ_in_the_option_miss_at_once_with_the_reason(start, prefiller_seals):
    prefiller = start(MLA, encrypt=prefiller_seals)
    prefiller.save(TOKENS, hand_off=True)
    decoder = start(MLA, encrypt=not prefiller_seals)
    with pytest.raises(kvconn.TransferError, match="the option encrypt"):
        decoder.find(TOKENS, ticket=prefiller.prefixes.offer("r"))


def test_sealed_entries_are_compressed_only_on_request(sealed, device, caplog):
    caplog.set_level(logging.INFO, "kvconn")
    sealed(MLA, device=device).save(TOKENS)
    assert "are not compressed, as the size of a sealed entry" in caplog.text


def test_settings_that_cannot_seal_fail_at_start_up(sealed, tmp_path):
    with pytest.raises(ValueError, match="store_pin=true: with encrypt"):
        sealed(MLA, store_pin=True)
    with pytest.raises(ValueError, match="must hold 16 to 4096 bytes"):
        sealed(MLA, secret=b"hunter2")
