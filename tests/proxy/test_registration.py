"""Engines that join and leave a proxy, by themselves or through `kvconn proxy join`."""

import asyncio
import logging
import socket
import time
from contextlib import closing

import pytest

from kvconn import cli
from kvconn.net import registration
from kvconn.net.registration import JOIN, PATH, Authenticator, Notice, Registration, sign
from kvconn.proxy import balancer
from tests.helpers.proxy import DONE, EVENT, SECRET, answers, until, waits_for


@pytest.fixture(autouse=True)
def short_intervals_and_the_rigs_secret(monkeypatch):
    monkeypatch.setattr(registration, "REPEAT_SECONDS", 0.05)
    monkeypatch.setattr(balancer, "EXPIRY_INTERVAL_SECONDS", 0.05)
    monkeypatch.setenv("KVCONN_SECRET", SECRET.decode())


def register_decoder(rig, url, secret=SECRET, proxy_url=None):
    """Announce a decoder as one of its processes would, until the test ends."""
    member = Registration(proxy_url or rig.url, url, "decode", secret)
    rig.push_async_callback(asyncio.to_thread, member.close)
    return member


async def run_command(rig, action, *flags):
    """Run `kvconn proxy join` or `leave`, and return its exit status."""
    return await asyncio.to_thread(cli.main, ["proxy", action, rig.url, *flags])


def test_forgeries_and_replays_are_refused(monkeypatch):
    authenticator = Authenticator(SECRET)
    notice = Notice(JOIN, "decode", "http://127.0.0.1:8200")
    signed = sign(SECRET, authenticator.challenge(), notice)
    assert SECRET not in signed

    altered = signed.replace(b"8200", b"8201")
    with_another_secret = sign(b"x" * 16, authenticator.challenge(), notice)
    for forged in b"", altered, with_another_secret:
        with pytest.raises(PermissionError, match="secret"):
            authenticator.admit(forged)

    with_unknown_role = sign(SECRET, authenticator.challenge(), notice._replace(role="both"))
    with pytest.raises(ValueError, match="version"):
        authenticator.admit(with_unknown_role)

    assert authenticator.admit(signed) == notice
    for replayed_to in authenticator, Authenticator(SECRET):
        with pytest.raises(PermissionError, match="challenge"):
            replayed_to.admit(signed)

    expired = sign(SECRET, authenticator.challenge(), notice)
    monkeypatch.setattr(registration, "CHALLENGE_SECONDS", -1)
    with pytest.raises(PermissionError, match="challenge"):
        authenticator.admit(expired)


async def test_an_engine_joins_before_it_answers_and_a_restarted_proxy_relearns_it(rig):
    await rig.start(prefillers=0, decoders=0)
    engine = await rig.new_engine()
    await engine.stop()
    member = register_decoder(rig, f"localhost:{engine.port}/v1")
    await rig.wait_known(decoders=1)
    assert await rig.counts("healthy") == {"prefillers": 0, "decoders": 0}
    await engine.start(engine.port)
    await rig.wait_healthy(decoders=1)

    await rig.restart()
    await rig.wait_healthy(decoders=1)
    reply = await rig.ask()
    assert reply["by"] == engine.url

    await asyncio.to_thread(member.close)
    await rig.wait_known(decoders=0)


async def test_the_ranks_of_one_engine_count_once_and_the_last_takes_it_out(rig, caplog):
    caplog.set_level(logging.INFO)
    await rig.start(prefillers=0, decoders=0)
    engine = await rig.new_engine()
    ranks = [register_decoder(rig, engine.url) for _ in range(2)]
    await until(lambda: caplog.text.count("joined the proxy") == 2)

    await asyncio.to_thread(ranks[0].close)
    assert await rig.counts("known") == {"prefillers": 0, "decoders": 1}
    assert "has left" not in caplog.text

    await asyncio.to_thread(ranks[1].close)
    await rig.wait_known(decoders=0)


async def test_an_engine_that_stops_announcing_is_forgotten_unless_it_is_named(rig, monkeypatch):
    monkeypatch.setattr(balancer, "FORGET_SECONDS", 0.5)
    monkeypatch.setattr(balancer, "MAX_UPSTREAMS", 2)
    (named,) = await rig.start(prefillers=0)
    unnamed = await rig.new_engine()
    one_too_many = await rig.new_engine()

    async def announce_once(engine):
        notice = Notice(JOIN, "decode", engine.url, "killed")
        await asyncio.to_thread(registration.announce, rig.url, notice, SECRET)

    await announce_once(named)
    await announce_once(unnamed)
    with pytest.raises(ValueError, match="2 engines, which is the most"):
        await announce_once(one_too_many)

    await rig.wait_known(decoders=1)
    reply = await rig.ask()
    assert reply["by"] == named.url
    await announce_once(one_too_many)


async def test_leaving_by_hand_lets_a_stream_finish_and_outlasts_announcements(rig, capsys):
    await rig.start(prefillers=0, decoders=0)
    prefiller = await rig.new_engine()
    decoder = await rig.new_engine()
    register_decoder(rig, decoder.url)
    assert await run_command(rig, "join", "--prefill", prefiller.url) == 0
    await rig.wait_healthy(prefillers=1, decoders=1)

    finish = asyncio.Event()
    decoder.handler = waits_for(finish, EVENT)
    async with rig.post(stream=True) as reply:
        assert await run_command(rig, "leave", f"--decode=localhost:{decoder.port}") == 0
        await asyncio.sleep(0.5)  # The decoder announces itself several times meanwhile.
        async with rig.post() as refused:
            assert refused.status == 503
        assert await rig.metric("engine_calls", url=decoder.url) == 1
        finish.set()
        assert await reply.read() == EVENT + DONE

    assert await run_command(rig, "leave", "--decode", decoder.url) == 1
    assert f"has no decode engine {decoder.url}" in capsys.readouterr().err
    assert await run_command(rig, "join", "--decode", decoder.url) == 0
    assert await rig.counts("known") == {"prefillers": 1, "decoders": 1}


async def test_an_engine_that_cannot_join_logs_each_reason_once(rig, caplog):
    await rig.start(prefillers=0, decoders=0)
    not_a_proxy = await rig.new_engine()
    not_a_proxy.handler = answers(404)
    register_decoder(rig, not_a_proxy.url, secret=b"another secret, as long")
    register_decoder(rig, not_a_proxy.url, proxy_url=not_a_proxy.url)
    await until(lambda: len(not_a_proxy.calls) > 5 and "not the proxy's" in caplog.text)
    assert caplog.text.count("not the proxy's") == 1
    assert caplog.text.count("is it a kvconn proxy?") == 1
    assert await rig.counts("known") == {"prefillers": 0, "decoders": 0}


async def test_a_proxy_without_a_secret_lets_no_engine_join(rig):
    await rig.start(prefillers=0, decoders=0, secret=None)
    async with rig.session.get(rig.url + PATH) as reply:
        assert reply.status == 403


def test_a_frozen_proxy_does_not_keep_an_engine_from_stopping(monkeypatch):
    monkeypatch.setattr(registration, "CALL_SECONDS", 60)
    with socket.create_server(("127.0.0.1", 0)) as frozen_proxy:
        port = str(frozen_proxy.getsockname()[1])
        began = time.monotonic()
        with closing(Registration(port, port, "prefill", SECRET)):
            connection, _ = frozen_proxy.accept()
        assert time.monotonic() - began < 30
        connection.close()
