"""Engines that join and leave."""

import asyncio
import logging
import socket
import time
from contextlib import closing

import pytest

from kvconn import cli
from kvconn.config.urls import read_url
from kvconn.net import registration
from kvconn.net.registration import JOIN, PATH, Authenticator, Notice, Registration, sign
from kvconn.proxy import balancer
from tests.helpers.proxy import DONE, EVENT, SECRET, answers, until, waits


@pytest.fixture(autouse=True)
def quick(monkeypatch):
    monkeypatch.setattr(registration, "REPEAT_SECONDS", 0.05)
    monkeypatch.setattr(balancer, "EXPIRY_INTERVAL_SECONDS", 0.05)
    monkeypatch.setenv("KVCONN_SECRET", SECRET.decode())


def member(site, url, secret=SECRET, proxy=None):
    one = Registration(proxy or site.url, url, "decode", secret)
    site.push_async_callback(asyncio.to_thread, one.close)
    return one


async def by_hand(site, action, *flags):
    return await asyncio.to_thread(cli.main, ["proxy", action, site.url, *flags])


@pytest.mark.parametrize(
    ("typed", "url"),
    [
        *(
            (typed, "http://127.0.0.1:8100")
            for typed in ("localhost:8100", " HTTP://LocalHost:8100/v1/ ", "8100", ":8100/")
        ),
        ("https://Host/engine/v1/chat/completions", "https://host:443/engine"),
        ("[::1]:8100/v1", "http://[::1]:8100"),
    ],
)
def test_urls_as_people_type_them(typed, url):
    assert read_url(typed) == read_url(url) == url


@pytest.mark.parametrize(
    "typed", ["", "http://", "/v1", "h:0", "h:65536", "tcp://h:1", "h:1?a", "h\n:1", "u:word@h:1"]
)
def test_bad_urls(typed):
    with pytest.raises(ValueError, match="not a server's address") as error:
        read_url(typed)
    assert "word@" not in str(error.value) and str(error.value).isprintable()


def test_forgeries_and_replays_are_refused(monkeypatch):
    gate, notice = Authenticator(SECRET), Notice(JOIN, "decode", "http://127.0.0.1:8200")
    signed = sign(SECRET, gate.challenge(), notice)
    assert SECRET not in signed
    for forged in b"", signed.replace(b"8200", b"8201"), sign(b"x" * 16, gate.challenge(), notice):
        with pytest.raises(PermissionError, match="secret"):
            gate.admit(forged)
    with pytest.raises(ValueError, match="version"):
        gate.admit(sign(SECRET, gate.challenge(), notice._replace(role="both")))
    assert gate.admit(signed) == notice
    for target in gate, Authenticator(SECRET):
        with pytest.raises(PermissionError, match="challenge"):
            target.admit(signed)
    late = sign(SECRET, gate.challenge(), notice)
    monkeypatch.setattr(registration, "CHALLENGE_SECONDS", -1)
    with pytest.raises(PermissionError, match="challenge"):
        gate.admit(late)


async def test_an_engine_joins_before_it_answers_and_a_restarted_proxy_relearns_it(site):
    await site.start(0, 0)
    await (engine := await site.engine()).stop()
    joined = member(site, f"localhost:{engine.port}/v1")
    await site.wait_healthy(0, 1, kind="known")
    assert await site.counts("healthy") == (0, 0)
    await engine.start(engine.port)
    await site.wait_healthy(0, 1)
    await site.restart()
    await site.wait_healthy(0, 1)
    assert (await site.ask())["by"] == engine.url
    await asyncio.to_thread(joined.close)
    await site.wait_healthy(0, 0, kind="known")


async def test_the_ranks_of_one_engine_count_once_and_the_last_takes_it_out(site, caplog):
    caplog.set_level(logging.INFO)
    await site.start(0, 0)
    engine = await site.engine()
    ranks = [member(site, engine.url) for _ in range(2)]
    await until(lambda: caplog.text.count("joined the proxy") == 2)
    await asyncio.to_thread(ranks[0].close)
    assert await site.counts("known") == (0, 1) and "has left" not in caplog.text
    await asyncio.to_thread(ranks[1].close)
    await site.wait_healthy(0, 0, kind="known")


async def test_an_engine_that_falls_silent_is_forgotten_and_a_named_one_is_not(site, monkeypatch):
    monkeypatch.setattr(balancer, "FORGET_SECONDS", 0.5)
    monkeypatch.setattr(balancer, "MAX_UPSTREAMS", 2)
    (named,), other, spare = await site.start(0), await site.engine(), await site.engine()

    async def join(engine):
        notice = Notice(JOIN, "decode", engine.url, "killed")
        await asyncio.to_thread(registration.announce, site.url, notice, SECRET)

    await join(named)
    await join(other)
    with pytest.raises(ValueError, match="2 engines, which is the most"):
        await join(spare)
    await site.wait_healthy(0, 1, kind="known")
    assert (await site.ask())["by"] == named.url
    await join(spare)


async def test_leaving_by_hand_lets_a_stream_finish_and_outlasts_announcements(site, capsys):
    await site.start(0, 0)
    prefiller, decoder = await site.engine(), await site.engine()
    member(site, decoder.url)
    assert await by_hand(site, "join", "--prefill", prefiller.url) == 0
    await site.wait_healthy(1, 1)
    decoder.act = waits(gate := asyncio.Event(), EVENT)
    async with site.post(stream=True) as reply:
        assert await by_hand(site, "leave", f"--decode=localhost:{decoder.port}") == 0
        await asyncio.sleep(0.5)
        async with site.post() as refused:
            assert refused.status == 503
        assert await site.metric("engine_calls", url=decoder.url) == 1
        gate.set()
        assert await reply.read() == EVENT + DONE
    assert await by_hand(site, "leave", "--decode", decoder.url) == 1
    assert f"has no decode engine {decoder.url}" in capsys.readouterr().err
    assert await by_hand(site, "join", "--decode", decoder.url) == 0
    assert await site.counts("known") == (1, 1)


async def test_a_member_logs_each_cause_once(site, caplog):
    await site.start(0, 0)
    stranger = await site.engine()
    stranger.act = answers(404)
    member(site, stranger.url, secret=b"another secret, as long")
    member(site, stranger.url, proxy=stranger.url)
    await until(lambda: len(stranger.calls) > 5 and "not the proxy's" in caplog.text)
    assert caplog.text.count("not the proxy's") == caplog.text.count("is it a kvconn proxy?") == 1
    assert await site.counts("known") == (0, 0)
    await site.restart(secret=None)
    async with site.session.get(site.url + PATH) as reply:
        assert reply.status == 403


def test_a_frozen_proxy_does_not_hold_an_engine(monkeypatch):
    monkeypatch.setattr(registration, "CALL_SECONDS", 60)
    with socket.create_server(("127.0.0.1", 0)) as frozen:
        port, began = str(frozen.getsockname()[1]), time.monotonic()
        with closing(Registration(port, port, "prefill", SECRET)):
            link, _ = frozen.accept()
        assert time.monotonic() - began < 30
        link.close()
