"""The S3 backend against a real SeaweedFS, directly and behind a relay that plays a far server."""

import itertools
import logging
import os
import random
import socket
import threading
import time
import traceback
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager, suppress

import pytest

from kvconn.errors import Cause, StoreError
from kvconn.store import entry
from kvconn.store.backends.base import name_of
from kvconn.store.backends.progress import Progress
from tests.helpers.peers import until
from tests.helpers.store.aws import ACCESS_KEY, HOST, SECRET_KEY
from tests.helpers.store.contract import (
    ABSENT_KEY,
    SLOT_BYTES,
    Client,
    Contract,
    raises_store_error,
    random_entries,
    random_keys,
    sizes_of,
)
from tests.helpers.store.places import frozen
from tests.helpers.store.redis_servers import make_certificates
from tests.helpers.store.s3_servers import (
    BUCKET,
    READER_KEY,
    SLOW_DOWN,
    Reply,
    S3Relay,
    new_prefix,
    refusal,
    shared_server,
    store_url,
)

pytestmark = pytest.mark.slow

PATIENT = "1min"  # With this timeout, a loaded machine fails no test.


class TestDirectly(Contract):
    @pytest.fixture
    def place(self):
        return {"store": store_url(shared_server().port, new_prefix()), "timeout": PATIENT}


class TestFarAndBusy(Contract):
    """Each request takes 30 ms, one in five is throttled, and a listing has 3 objects a page."""

    @pytest.fixture
    def place(self):
        rng = random.Random(0)
        with S3Relay(latency=0.03, page_size=3) as relay:
            relay.intercept = lambda request: SLOW_DOWN if rng.random() < 0.2 else None
            yield {"store": relay.url, "timeout": PATIENT}


@pytest.fixture
def relay():
    with S3Relay() as relay:
        yield relay


@pytest.fixture
def connect(relay):
    """Return a function that makes a client, by default of the store behind `relay`."""
    with ExitStack() as stack:

        def connect(url=relay.url, timeout=PATIENT):
            return stack.enter_context(closing(Client(store=url, timeout=timeout)))

        yield connect


@contextmanager
def fails_without_credentials_shown(pattern, cause=Cause.OTHER):
    with raises_store_error(pattern, cause) as caught:
        yield
    assert caught.value.__context__ is None
    shown = "".join(traceback.format_exception(caught.value))
    assert ACCESS_KEY not in shown
    assert SECRET_KEY not in shown


def entry_that_expires(key, expires_at):
    return entry.pack_header(entry.Header(1, key, 0, 0, 0, expires_at))


def test_the_tests_cannot_reach_aws(connect):
    assert os.environ["AWS_EC2_METADATA_DISABLED"] == "true"
    assert not [name for name in os.environ if name.startswith("AWS_CONTAINER")]
    assert os.environ["AWS_ENDPOINT_URL"].startswith(f"http://{HOST}:")
    with raises_store_error("refuses connections", Cause.CONNECTION):
        connect(f"s3://{BUCKET}").find([ABSENT_KEY])


def test_a_listing_has_every_page_and_only_this_stores_entries(relay, connect):
    relay.page_size = 2
    prefix = f"{relay.prefix}/a b+é"
    client = connect(store_url(relay.port, prefix))
    entries = random_entries("paged", range(200, 207))
    client.put(entries)
    name = name_of(ABSENT_KEY)
    others = {f"{prefix}/kvconn-notes", f"{prefix}/deeper/{name}", f"{prefix}2/{name}"}
    for other in others:
        relay.server.admin.put_object(Bucket=BUCKET, Key=other, Body=b"other")

    assert client.sizes() == sizes_of(entries)
    assert relay.count("GET") == 4
    client.delete_all()
    assert relay.server.names(relay.prefix) == others


def test_a_find_sends_its_requests_side_by_side(relay, connect):
    all_arrived = threading.Barrier(64, timeout=30)
    relay.intercept = lambda request: all_arrived.wait() is None
    assert connect().find(random_keys("at once", 128)) == [False] * 128
    assert len(relay.requests) == 128


def test_a_find_that_is_queued_behind_another_shows_that_the_store_is_moving(relay, connect):
    def hold(request):
        assert turns.acquire(timeout=60)

    def find(progress, keys):
        with progress.tracking():
            return client.find(keys)

    from kvconn.store.backends.s3 import PARALLEL_REQUESTS

    client = connect()
    turns = threading.Semaphore(0)
    relay.intercept = hold
    queued = Progress()
    with ThreadPoolExecutor(2) as threads:
        threads.submit(find, Progress(), random_keys("ahead", 100))
        until(lambda: len(relay.requests) == PARALLEL_REQUESTS, 60)
        until(lambda: len(client.store._executor._unfinished) == 100, 60)
        call = threads.submit(find, queued, random_keys("behind", 2))
        try:
            until(lambda: len(client.store._executor._unfinished) == 102, 60)
            before = queued.reading()
            turns.release()
            until(lambda: queued.reading() != before)
        finally:
            turns.release(102)
        assert call.result() == [False, False]


def test_a_write_takes_one_round_trip(relay, connect):
    headers = []
    relay.intercept = lambda request: headers.extend(request.headers)
    connect().put(random_entries("one trip", [SLOT_BYTES]))
    assert len(relay.requests) == 1
    assert "Expect" not in headers


def test_an_expired_entry_is_not_found_and_is_removed(relay, connect):
    client = connect()
    old, fresh, lasting = random_keys("expiry", 3)
    now = time.time_ns()
    times = {old: now - 1, fresh: now + 3600 * 10**9, lasting: entry.NEVER}
    client.put({key: entry_that_expires(key, at) for key, at in times.items()})
    assert client.find(times) == [False, True, True]
    assert set(client.sizes()) == {fresh, lasting}


def test_the_removal_of_an_expired_entry_spares_its_successor(relay, connect):
    writer = connect(store_url(relay.server.port, relay.prefix))
    writer.put({ABSENT_KEY: entry_that_expires(ABSENT_KEY, 1)})

    def save_anew_first(request):
        if request.method == "DELETE":
            writer.put({ABSENT_KEY: b"saved anew"})

    relay.intercept = save_anew_first
    assert connect().find([ABSENT_KEY]) == [False]
    assert writer.get([ABSENT_KEY]) == [b"saved anew"]


def test_a_user_who_may_only_read(relay, connect, monkeypatch):
    entries = random_entries("read only", [SLOT_BYTES])
    connect().put(entries | {ABSENT_KEY: entry_that_expires(ABSENT_KEY, 1)})
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", READER_KEY)
    reader = connect(store_url(relay.server.port, relay.prefix))
    assert reader.find([*entries, ABSENT_KEY]) == [True, False]
    assert reader.get(entries) == list(entries.values())
    with fails_without_credentials_shown("denies access; allow s3:PutObject"):
        reader.put(entries)
    with fails_without_credentials_shown("denies access; allow s3:DeleteObject"):
        reader.delete_all()


@pytest.mark.parametrize(
    ("variable", "value", "message"),
    [
        ("AWS_ACCESS_KEY_ID", "NOBODY", "does not know the access key"),
        ("AWS_SECRET_ACCESS_KEY", "wrong", "refuses the signature; check AWS_SECRET_ACCESS_KEY"),
        ("AWS_SECRET_ACCESS_KEY", "", "give both an access key and its secret"),
        ("AWS_PROFILE", "nobody", "profile does not exist"),
    ],
)
def test_wrong_credentials(connect, monkeypatch, variable, value, message):
    monkeypatch.setenv(variable, value)
    with fails_without_credentials_shown(message):
        connect().find([ABSENT_KEY])


def test_credentials_that_are_missing_at_first_are_taken_from_a_profile(
    relay, connect, monkeypatch, tmp_path
):
    file = tmp_path / "credentials"
    file.write_text("[engines]\n")
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(file))
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    client = connect(f"{relay.url}&profile=engines")
    with fails_without_credentials_shown("no credentials for it; set AWS_ACCESS_KEY_ID"):
        client.find(random_keys("no credentials", 3))
    assert not relay.requests

    keys = f"aws_access_key_id={ACCESS_KEY}\naws_secret_access_key={SECRET_KEY}"
    file.write_text(f"[engines]\n{keys}\n")
    assert client.find([ABSENT_KEY]) == [False]


def test_a_role_is_assumed_with_a_web_identity_as_in_kubernetes(
    relay, connect, monkeypatch, tmp_path
):
    (tmp_path / "token").write_text("identity")
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://{HOST}:{relay.port}")
    monkeypatch.setenv("AWS_ROLE_ARN", "arn:aws:iam::123456789012:role/engines")
    monkeypatch.setenv("AWS_WEB_IDENTITY_TOKEN_FILE", str(tmp_path / "token"))
    client = connect()
    relay.intercept = lambda request: refusal(403, "AccessDenied")
    with fails_without_credentials_shown("request for credentials was refused"):
        client.find([ABSENT_KEY])

    granted = f"""<Response><AssumeRoleWithWebIdentityResult><Credentials>
        <AccessKeyId>{ACCESS_KEY}</AccessKeyId><SecretAccessKey>{SECRET_KEY}</SecretAccessKey>
        <SessionToken></SessionToken><Expiration>2999-01-01T00:00:00Z</Expiration>
        </Credentials></AssumeRoleWithWebIdentityResult></Response>"""
    relay.intercept = lambda request: request.method == "POST" and Reply(200, granted.encode())
    assert client.find([ABSENT_KEY]) == [False]


def test_the_endpoint_and_the_region_come_from_the_url_or_the_environment(
    relay, connect, monkeypatch
):
    scopes = []
    relay.intercept = lambda request: scopes.append(request.headers["Authorization"].split("/")[2])
    monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://{HOST}:{relay.port}")
    monkeypatch.setenv("AWS_DEFAULT_REGION", "eu-west-1")
    connect(f"s3://{BUCKET}").find([ABSENT_KEY])
    connect(f"s3://{BUCKET}?region=eu-north-1").find([ABSENT_KEY])
    monkeypatch.setenv("AWS_REGION", "ap-south-1")
    connect(f"s3://{BUCKET}").find([ABSENT_KEY])
    assert scopes == ["eu-west-1", "eu-north-1", "ap-south-1"]


def test_a_bucket_that_does_not_exist_is_not_taken_for_an_empty_one(relay, connect):
    client = connect(store_url(relay.port, "kv", bucket="mistyped"))
    with fails_without_credentials_shown("no such bucket; create it"):
        client.find([ABSENT_KEY])
    with fails_without_credentials_shown("no such bucket; create it"):
        client.sizes()


@pytest.mark.parametrize(
    ("reply", "message", "cause"),
    [
        (refusal(403, "AccessDenied"), "allow s3:GetObject, and s3:ListBucket", Cause.OTHER),
        (refusal(403, "RequestTimeTooSkewed"), "this host's clock", Cause.OTHER),
        (refusal(400, "ExpiredToken"), "credentials have expired", Cause.OTHER),
        (
            refusal(400, "AuthorizationHeaderMalformed", "<Region>eu-west-1</Region>"),
            "another region; put region=eu-west-1",
            Cause.OTHER,
        ),
        (refusal(403, "QuotaExceeded"), "it is full", Cause.NO_ROOM),
        (refusal(500, "InternalError"), "answered 500 InternalError", Cause.OTHER),
        (refusal(400, "Two\nlines"), "not answer as an S3 server", Cause.OTHER),
        (Reply(404, b"no such page"), "not answer as an S3 server", Cause.OTHER),
        (SLOW_DOWN, "throttles requests", Cause.STORE_SLOW),
    ],
    ids=range(9),
)
def test_a_refusal_names_its_fix_and_later_calls_work(relay, connect, reply, message, cause):
    client = connect(timeout=5 if reply is SLOW_DOWN else PATIENT)
    relay.intercept = lambda request: reply
    with fails_without_credentials_shown(message, cause):
        client.find(random_keys("refused", 3))
    relay.intercept = lambda request: None
    assert client.find([ABSENT_KEY]) == [False]


def test_an_endpoint_that_the_client_refuses(relay, connect, monkeypatch):
    monkeypatch.setenv("AWS_ENDPOINT_URL", f"{HOST}:{relay.port}")
    with fails_without_credentials_shown("endpoint is not valid; begin it with http://"):
        connect(f"s3://{BUCKET}").find([ABSENT_KEY])


def test_an_endpoint_that_has_no_tls(relay, connect):
    with fails_without_credentials_shown("begin the endpoint with http://"):
        connect(store_url(relay.server.port, "kv", scheme="https")).find([ABSENT_KEY])


def test_tls_with_a_private_authority(connect, monkeypatch, tmp_path):
    make_certificates(tmp_path)
    entries = random_entries("tls", [300, SLOT_BYTES])
    with S3Relay(tls=tmp_path) as relay:
        with fails_without_credentials_shown("certificate is not trusted.*AWS_CA_BUNDLE"):
            connect(relay.url).find(entries)
        monkeypatch.setenv("AWS_CA_BUNDLE", str(tmp_path / "certificate.pem"))
        client = connect(relay.url)
        client.put(entries)
        assert client.find([*entries, ABSENT_KEY]) == [True, True, False]
        assert client.get(entries) == list(entries.values())


def test_a_reply_that_breaks_off_is_never_taken_for_the_entry(relay, connect):
    client = connect()
    entries = random_entries("cut", [SLOT_BYTES])
    client.put(entries)
    cuts = iter([700_000, 10])
    relay.intercept = lambda request: relay.forward(request)._replace(cut_at=next(cuts, None))
    assert client.get(entries) == list(entries.values())
    assert relay.count("GET") == 3

    cuts = itertools.repeat(700_000)
    with raises_store_error("the connection failed", Cause.CONNECTION):
        client.get(entries)


def test_a_frozen_server_times_out_and_then_works_again(relay, connect):
    client = connect(store_url(relay.server.port, relay.prefix), timeout=1)
    entries = random_entries("frozen", [1000])
    with frozen(relay.server.process):
        with raises_store_error("did not answer within 1 s", Cause.TIMEOUT):
            client.put(entries)
        with raises_store_error("did not answer within 1 s", Cause.TIMEOUT):
            client.find(random_keys("frozen", 500))

    def works():
        with suppress(StoreError):
            return client.find([ABSENT_KEY]) == [False]

    until(works, 60)


class _GivesUp(Progress):
    """A caller that gives up after some steps."""

    def __init__(self, steps):
        super().__init__()
        self._last_step = steps

    def step(self):
        self.given_up = self.steps >= self._last_step
        super().step()


def test_a_long_call_shows_progress_and_ends_when_it_is_given_up(relay, connect):
    store = connect().store
    store.find([ABSENT_KEY], [0])
    value = memoryview(random.Random(0).randbytes(8 << 20))
    given_up = "given up", Cause.STORE_SLOW
    with _GivesUp(4).tracking(), raises_store_error(*given_up):
        store.put([ABSENT_KEY], [value], [0])
    assert store.find([ABSENT_KEY], [0]) == [False]

    store.put([ABSENT_KEY], [value], [0])
    buffer = memoryview(bytearray(len(value)))
    with _GivesUp(4).tracking(), raises_store_error(*given_up):
        store.get([ABSENT_KEY], [buffer])
    assert buffer[:1000] == value[:1000]
    assert not any(buffer[-1000:])

    relay.requests.clear()
    with _GivesUp(4).tracking(), raises_store_error(*given_up):
        store.find(random_keys("given up", 2000), [0] * 2000)
    assert len(relay.requests) < 2000


def test_close_does_not_wait_for_a_call_that_hangs(connect):
    with socket.create_server((HOST, 0)) as silent, ThreadPoolExecutor(1) as threads:
        client = connect(store_url(silent.getsockname()[1], "kv"))
        call = threads.submit(client.find, random_keys("hang", 2))
        with silent.accept()[0], silent.accept()[0]:
            client.close()
            assert not call.done()
        with pytest.raises(StoreError, match="closed"):
            call.result(30)
    until(lambda: not [each for each in threading.enumerate() if each.name == "kvconn-s3"], 30)


def test_an_engine_that_logs_everything_logs_no_token(relay, connect, monkeypatch, caplog):
    monkeypatch.setenv("AWS_SESSION_TOKEN", "hunter2")
    headers = []
    denied = refusal(403, "AccessDenied")
    relay.intercept = lambda request: headers.extend(request.headers.values()) or denied
    with caplog.at_level(logging.DEBUG), pytest.raises(StoreError):
        connect().find([ABSENT_KEY])
    assert "hunter2" in headers
    assert "hunter2" not in caplog.text
