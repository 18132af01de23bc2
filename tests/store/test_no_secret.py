"""A store needs no secret, so it works for a user whose home folder cannot be written."""

import pytest

import kvconn
from kvconn.errors import Cause
from tests.helpers.store.engines import MLA, prompt
from tests.helpers.store.needs import need_cryptography

TOKENS = prompt(256)


@pytest.fixture
def no_home(tmp_path, monkeypatch):
    (tmp_path / "home").touch()  # Not even root can make a folder in a file.
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "home"))


def test_prefixes_are_shared_and_a_ticket_names_what_it_needs(start, no_home):
    writer = start(MLA)
    writer.save(TOKENS, hand_off=True)
    with pytest.raises(kvconn.TransferError, match="set KVCONN_SECRET") as caught:
        writer.prefixes.offer("r")
    assert caught.value.cause == Cause.SECRET
    assert start(MLA).load(TOKENS) == 256


def test_only_a_connector_that_listens_or_has_no_store_needs_a_secret(tmp_path, no_home):
    cache, _ = MLA.build(0)
    store = f"file://{tmp_path}"
    kvconn.Connector(cache, serve=False, store=store).close()
    named = {"serve": False, "store": store, "secret_file": tmp_path / "absent"}
    for arguments in ({"store": store}, {"serve": False}, named):
        with pytest.raises(ValueError, match="cannot read the secret"):
            kvconn.Connector(cache, **arguments)


def test_a_store_is_never_sealed_without_a_secret(tmp_path, no_home):
    need_cryptography()
    cache, _ = MLA.build(0)
    with pytest.raises(ValueError, match="cannot read the secret"):
        kvconn.Connector(cache, serve=False, store=f"file://{tmp_path}", encrypt=True)
