"""`kvconn fleet` and `kvconn --version`."""

import asyncio
import json
import tomllib

import pytest
from aiohttp import web

from kvconn import cli
from kvconn.cli.vllm_process import free_port
from kvconn.net.health import DRAINING_REPLY, DRAINING_STATUS
from kvconn.net.registration import JOIN, LEAVE, Notice, announce
from kvconn.proxy import ProxySettings, listing
from kvconn.proxy.server import running
from tests.helpers import ROOT
from tests.helpers.commands import run_python
from tests.helpers.proxy import EVENT, SECRET, FakeEngine, ProxyRig, answers, never_finishes, until
from tests.helpers.store.redis_servers import make_certificates
from tests.helpers.vllm.proxies import Proxy

# This runs the command as if only the base install were there, less its heavy packages.
WITHOUT_EXTRAS = """
import sys
for name in "aiohttp", "msgspec", "prometheus_client", "uvloop", "torch", "numpy":
    sys.modules[name] = None
from kvconn.cli import main
sys.exit(main())
"""


class DrainingEngine(FakeEngine):
    async def _handle(self, request):
        return web.Response(status=DRAINING_STATUS, body=DRAINING_REPLY)


async def fleet(*arguments):
    return await asyncio.to_thread(cli.main, ["fleet", *arguments])


def test_the_version_is_the_projects():
    version = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]
    assert run_python("-c", WITHOUT_EXTRAS, "--version") == f"kvconn {version}\n"


def test_each_engine_is_listed_with_its_state_and_its_way_of_joining(capsys):
    async def run():
        async with ProxyRig() as rig:
            dead, busy = await rig.start()
            announced, dismissed = [await rig.new_engine() for _ in range(2)]
            draining = DrainingEngine()
            await draining.start()
            rig.push_async_callback(draining.stop)
            busy.handler = never_finishes(EVENT)
            await rig.enter_async_context(rig.post(stream=True))
            await dead.stop()
            for notice in [
                Notice(JOIN, "prefill", draining.url),
                Notice(JOIN, "decode", announced.url, "a rank"),
                Notice(JOIN, "decode", dismissed.url, "a rank"),
                Notice(LEAVE, "decode", dismissed.url),
            ]:
                await asyncio.to_thread(announce, rig.url, notice, SECRET)

            async def all_are_checked():
                async with rig.session.get(rig.url + listing.PATH) as reply:
                    states = [engine["state"] for engine in (await reply.json())["engines"]]
                return states == ["down", "healthy", "draining", "healthy", "healthy"]

            await until(all_are_checked)

            text = await asyncio.to_thread(run_python, "-c", WITHOUT_EXTRAS, "fleet", rig.url)
            assert {" ".join(line.split()) for line in text.splitlines()} == {
                "ROLE URL STATE CALLS JOINED BY REASON",
                f"prefill {dead.url} down 0 flag Connection refused",
                f"prefill {draining.url} draining 0 command "
                "it is stopping, and finishes its requests",
                f"decode {busy.url} healthy 1 flag",
                f"decode {announced.url} healthy 0 announcement",
                f"decode {dismissed.url} healthy 0 (has left)",
                "",
                "Healthy: 0 of 2 prefillers, 2 of 2 decoders.",
            }
            assert await fleet(f"{rig.url}/v1", "--json") == 0
            assert json.loads(capsys.readouterr().out)["engines"][1] == {
                "role": "decode",
                "url": busy.url,
                "state": "healthy",
                "reason": None,
                "calls": 1,
                "joined_by": ["flag"],
            }

    asyncio.run(run())


def test_https_works_and_its_mistakes_are_named(tmp_path, monkeypatch, capsys):
    make_certificates(tmp_path)
    certificate = tmp_path / "certificate.pem"
    secure = ProxySettings(port=0, ssl_certfile=certificate, ssl_keyfile=tmp_path / "key.pem")

    async def run():
        async with running(secure) as url, running(ProxySettings(port=0)) as plain_url:
            for mistake, advice in [
                (url, "SSL_CERT_FILE"),
                (url.replace("https", "http"), "use https://"),
                (plain_url.replace("http", "https"), "use http://"),
            ]:
                assert await fleet(mistake) == 1
                assert advice in capsys.readouterr().err
            monkeypatch.setenv("SSL_CERT_FILE", str(certificate))
            assert await fleet(url) == 0
            assert capsys.readouterr().out == "Healthy: 0 of 0 prefillers, 0 of 0 decoders.\n"

    asyncio.run(run())


@pytest.mark.parametrize(
    ("status", "text", "message"),
    [
        (404, '{"detail": "Not Found"}', "is not a kvconn proxy"),
        (401, "", "answers HTTP 401"),
        (200, "<html>", "no list of engines"),
        (200, '{"engines": [1]}', "no list of engines"),
    ],
)
def test_another_server_is_told_from_a_proxy(capsys, status, text, message):
    async def run():
        async with ProxyRig() as rig:
            server = await rig.new_engine()
            server.handler = answers(status, text)
            assert await fleet(server.url, "--json") == 1

    asyncio.run(run())
    output = capsys.readouterr()
    assert message in output.err
    assert not output.out


def test_a_closed_port_is_named(capsys):
    port = free_port()
    assert cli.main(["fleet", str(port)]) == 1
    assert f"cannot reach http://127.0.0.1:{port}: Connection refused" in capsys.readouterr().err


@pytest.mark.slow
def test_a_released_proxy_gives_its_counts(tmp_path, capsys):
    flag = f"--decode={free_port()}"
    with Proxy(tmp_path / "log", [], [], flag, version="released") as proxy:
        proxy.wait_healthy(0, 0)
        assert cli.main(["fleet", proxy.url]) == 1
    error = capsys.readouterr().err
    assert "older release" in error
    assert "0 of 0 prefillers and 0 of 1 decoders are healthy" in error
