"""A proxy that finds its engines through a real DNS server, by way of the system's resolver.

Everything runs in a network namespace of the test's own. The proxy also has its own mounts, so it
sees the test's resolv.conf, and never asks this machine's resolver.
"""

import asyncio
import os
import shutil
import signal
import socket
import subprocess
import sys
from contextlib import ExitStack

import aiohttp
import pytest

from kvconn import cli
from kvconn.proxy import dns, listing
from tests.helpers.hosts import ip, two_hosts
from tests.helpers.proxy import DONE, EVENT, FakeEngine, never_finishes, until, waits_for

PROXY = "http://127.0.0.1:8000"
PORT = 8200
FIRST, SECOND, THIRD = "127.0.0.2", "127.0.0.3", "fd00::4"
URLS = {FIRST: f"http://{FIRST}:{PORT}", SECOND: f"http://{SECOND}:{PORT}"}
URLS[THIRD] = f"http://[{THIRD}]:{PORT}"

# This takes a folder with the two files, and then the command to run.
WITH_OWN_RESOLVER = """
for file in resolv.conf nsswitch.conf; do mount --bind "$0/$file" "/etc/$file" || exit; done
exec "$@"
"""
QUICK_PROXY = """
import sys
from kvconn import cli
from kvconn.proxy import balancer, dns
dns.INTERVAL_SECONDS = balancer.EXPIRY_INTERVAL_SECONDS = 0.05
balancer.MAX_UPSTREAMS = 4
sys.exit(cli.main())
"""


class Cluster(ExitStack):
    """A dnsmasq that serves the domain fleet.test, and a proxy that asks it for its engines."""

    def __init__(self, folder):
        super().__init__()
        self.folder = folder
        self.log = folder / "proxy.log"
        self.server = None
        (folder / "nsswitch.conf").write_text("hosts: dns\n")
        self.set_resolver_timeout(2)

    def set_resolver_timeout(self, seconds):
        """Add to resolv.conf. Its last timeout counts, also for a proxy that is running."""
        with (self.folder / "resolv.conf").open("a") as file:
            file.write("nameserver 127.0.0.1\nsearch fleet.test\n")
            file.write(f"options timeout:{seconds} attempts:1\n")

    def publish(self, *decoders, prefillers=()):
        """Give the two names these addresses, and start the DNS server if it is not running."""
        lines = [f"{address} decoders.fleet.test\n" for address in decoders]
        lines += [f"{address} prefillers.fleet.test\n" for address in prefillers]
        (self.folder / "new").write_text("".join(lines))
        (self.folder / "new").replace(self.folder / "records")
        if self.server and self.server.poll() is None:
            self.server.send_signal(signal.SIGHUP)
            return
        flags = ["--keep-in-foreground", "--conf-file=/dev/null", "--pid-file=", "--user=root"]
        flags += ["--no-resolv", "--no-hosts", "--local=/#/", "--log-facility=-"]
        self.server = self._start("dnsmasq", *flags, f"--addn-hosts={self.folder}/records")

    def stop_server(self):
        self.server.kill()
        self.server.wait()

    async def start_proxy(self, rig, *flags):
        """Start an engine at each address, and the proxy. Return the engines by address."""
        engines = {address: FakeEngine() for address in URLS}
        for address, engine in engines.items():
            await engine.start(PORT, address)
            rig.push_async_callback(engine.stop)
        with self.log.open("w") as log:
            self.proxy = self._start(
                *["unshare", "--mount", "sh", "-c", WITH_OWN_RESOLVER, self.folder],
                *[sys.executable, "-c", QUICK_PROXY, "proxy", f"--decode-dns=decoders:{PORT}"],
                *flags,
                stderr=log,
            )
        await until(lambda: "listening" in self.log.read_text() or self.proxy.poll(), 60)
        assert self.proxy.poll() is None, self.log.read_text()
        rig.url = PROXY
        rig.session = await rig.enter_async_context(aiohttp.ClientSession())
        self._session = rig.session
        return engines

    async def listing(self):
        async with self._session.get(PROXY + listing.PATH) as reply:
            return await reply.json()

    async def joined(self, role="decode"):
        """Return the URLs of the healthy engines that have joined in this role."""
        return {
            engine["url"]
            for engine in (await self.listing())["engines"]
            if engine["joined_by"] and (engine["role"], engine["state"]) == (role, "healthy")
        }

    async def wait_for(self, *addresses, role="decode"):
        async def reached():
            return await self.joined(role) == {URLS[address] for address in addresses}

        await until(reached)

    async def wait_for_problem(self, text):
        async def reached():
            return text in str((await self.listing())["dns"][-1]["problem"])

        await until(reached)

    def _start(self, *command, **options):
        process = self.enter_context(subprocess.Popen(command, **options))
        self.callback(process.kill)
        return process


@pytest.fixture
def cluster(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", f"{os.environ['PATH']}:/usr/sbin")
    if not shutil.which("dnsmasq"):
        pytest.skip("needs dnsmasq; run scripts/servers")
    with two_hosts() as (host, _), host.entered(), Cluster(tmp_path) as cluster:
        ip("-n", host.name, "address", "add", THIRD, "dev", "lo")
        yield cluster
    assert "Traceback" not in cluster.log.read_text()


async def run_command(*arguments):
    return await asyncio.to_thread(cli.main, arguments)


@pytest.mark.slow
async def test_engines_come_and_go_with_their_addresses_and_finish_their_calls(
    rig, cluster, capsys
):
    cluster.publish(THIRD, prefillers=[FIRST])
    engines = await cluster.start_proxy(rig, f"--prefill-dns=prefillers.fleet.test.:{PORT}")
    await cluster.wait_for(THIRD)
    await cluster.wait_for(FIRST, role="prefill")
    assert await rig.ask() == {"by": URLS[THIRD], "ticket": True}
    assert await run_command("fleet", PROXY) == 0
    output = capsys.readouterr().out
    assert ["decode", URLS[THIRD], "healthy", "0", "dns"] in map(str.split, output.splitlines())
    assert f"--decode-dns http://decoders:{PORT}: 1 address." in output

    finish = asyncio.Event()
    engines[THIRD].handler = waits_for(finish, EVENT)
    async with rig.post(stream=True) as reply:
        cluster.publish(SECOND, prefillers=[FIRST])
        await cluster.wait_for(SECOND)
        assert await rig.ask() == {"by": URLS[SECOND], "ticket": True}
        await asyncio.sleep(0.2)  # The proxy looks for upstreams to drop several times meanwhile.
        assert await rig.metric("engine_calls", url=URLS[THIRD]) == 1
        finish.set()
        assert await reply.read() == EVENT + DONE

    cluster.publish()
    await cluster.wait_for_problem("it has no addresses")

    async def is_empty():
        return not (await cluster.listing())["engines"]

    await until(is_empty)


@pytest.mark.slow
async def test_a_dead_or_slow_resolver_drops_nobody_and_blocks_nothing(rig, cluster):
    await cluster.start_proxy(rig)
    await cluster.wait_for_problem("its lookup failed")
    cluster.publish(FIRST, THIRD)
    await cluster.wait_for(FIRST, THIRD)

    cluster.stop_server()
    await cluster.wait_for_problem("its lookup failed")
    await asyncio.sleep(0.3)  # Several more lookups fail meanwhile.
    assert await cluster.joined() == {URLS[FIRST], URLS[THIRD]}
    assert cluster.log.read_text().count("its lookup failed") == 2

    cluster.publish(SECOND)
    await cluster.wait_for(SECOND)
    cluster.set_resolver_timeout(30)
    await asyncio.sleep(0.1)
    cluster.server.send_signal(signal.SIGSTOP)
    await asyncio.sleep(0.3)  # Both lookups now wait for 30 s.
    async with asyncio.timeout(20):
        assert (await rig.ask())["by"] == URLS[SECOND]
    cluster.proxy.terminate()
    assert await asyncio.to_thread(cluster.proxy.wait, 20) == 0


@pytest.mark.slow
async def test_an_operator_takes_out_an_engine_whose_address_stays(rig, cluster):
    cluster.publish(FIRST, SECOND)
    await cluster.start_proxy(rig, f"--decode={URLS[SECOND]}")
    await cluster.wait_for(FIRST, SECOND)
    assert await run_command("proxy", "leave", PROXY, "--decode", URLS[FIRST]) == 0
    cluster.publish(FIRST, THIRD)
    await cluster.wait_for(SECOND, THIRD)  # A flag keeps the second one.

    assert await run_command("proxy", "join", PROXY, "--decode", URLS[FIRST]) == 0
    assert await run_command("proxy", "leave", PROXY, "--decode", URLS[SECOND]) == 0
    await cluster.wait_for(FIRST, THIRD)
    cluster.publish(THIRD)
    await cluster.wait_for(THIRD)  # Joining again did not make the first one stay for good.


@pytest.mark.slow
async def test_a_new_engine_at_the_address_of_one_that_left_joins(rig, cluster):
    cluster.publish(FIRST)
    engines = await cluster.start_proxy(rig)
    await cluster.wait_for(FIRST)
    engines[FIRST].handler = never_finishes(EVENT)
    async with rig.post(stream=True):  # The open call keeps the upstream in the pool.
        assert await run_command("proxy", "leave", PROXY, "--decode", URLS[FIRST]) == 0
        cluster.publish(SECOND)
        await cluster.wait_for(SECOND)
        cluster.publish(FIRST)
        await cluster.wait_for(FIRST)


@pytest.mark.slow
async def test_addresses_that_the_proxy_has_no_room_for_are_counted(rig, cluster):
    cluster.publish(*(f"127.0.0.{number}" for number in range(2, 8)))
    await cluster.start_proxy(rig)
    await cluster.wait_for_problem("leaves out 2 of its addresses")
    assert await rig.counts("known") == {"prefillers": 0, "decoders": 4}


async def test_only_two_empty_answers_in_a_row_drop_the_addresses(monkeypatch, rig):
    """A real server cannot be made to give exactly one empty answer, so these are scripted."""
    answers = iter([[FIRST], [], [FIRST], [], []])
    held = []

    def resolve(host, family):
        return frozenset(next(answers, []) if family == socket.AF_INET else [])

    def note_addresses(name):
        if not held or held[-1] != name.engine_urls:
            held.append(name.engine_urls)

    monkeypatch.setattr(dns, "_resolve", resolve)
    monkeypatch.setattr(dns, "INTERVAL_SECONDS", 0.01)
    rig.callback(dns.DnsName("decode", f"http://decoders:{PORT}", note_addresses).stop)
    await until(lambda: held[-2:] == [{URLS[FIRST]}, set()])
    assert next(answers, None) is None
    assert held.count({URLS[FIRST]}) == 1
