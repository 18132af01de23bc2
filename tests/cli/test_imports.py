"""The commands that move no KV import neither torch nor NumPy.

Those two take seconds and hundreds of megabytes. Each command runs in a new process, because this
one has imported both.
"""

import asyncio
import re
import subprocess
import sys

import aiohttp
import pytest

from tests.helpers.proxy import COMPLETIONS, ProxyRig, until

# This runs the kvconn command, and ends its output with the heavy modules that it has imported.
SCRIPT = """
import sys
from kvconn.cli import main
try:
    sys.exit(main())
finally:
    print("imported:", [name for name in ("torch", "numpy") if name in sys.modules])
"""
KVCONN = [sys.executable, "-c", SCRIPT]
NONE_IMPORTED = "imported: []"


def run_kvconn(*arguments):
    """Run a command that must succeed, and return the lines of its output."""
    run = subprocess.run([*KVCONN, *arguments], capture_output=True, text=True, timeout=120)
    assert run.returncode == 0, run.stderr
    return run.stdout.splitlines()


@pytest.mark.parametrize(
    "command", ["", "demo", "bench", "serve", "proxy", "doctor", "store", "store verify"]
)
def test_help_is_light(command):
    lines = run_kvconn(*command.split(), "--help")
    assert lines[0].startswith(f"usage: kvconn {command}")
    assert lines[-1] == NONE_IMPORTED


def test_a_proxy_that_hands_off_is_light_and_so_is_joining_it():
    command = [*KVCONN, "proxy", "--port=0"]
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True
    ) as proxy:
        try:
            url = re.search(r"listening on (\S+)", proxy.stderr.readline())[1]
            asyncio.run(join_and_hand_off(url))
            proxy.terminate()
            output, _ = proxy.communicate(timeout=30)
        finally:
            proxy.kill()
    assert proxy.returncode == 0
    assert output.splitlines() == [NONE_IMPORTED]


async def join_and_hand_off(proxy_url):
    async with ProxyRig() as rig, aiohttp.ClientSession() as session:
        prefiller = await rig.new_engine()
        decoder = await rig.new_engine()
        flags = [f"--prefill={prefiller.url}", f"--decode={decoder.url}"]
        lines = await asyncio.to_thread(run_kvconn, "proxy", "join", proxy_url, *flags)
        assert lines[-1] == NONE_IMPORTED

        async def hands_off():
            async with session.post(proxy_url + COMPLETIONS, json={"prompt": "Hello"}) as reply:
                return await reply.json() == {"by": decoder.url, "ticket": True}

        await until(hands_off)  # That takes one health check of each engine.
        async with session.get(f"{proxy_url}/metrics") as reply:
            assert reply.status == 200
