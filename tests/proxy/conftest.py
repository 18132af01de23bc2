"""Lets the proxy's tests be coroutines, without a pytest plugin."""

import asyncio
import inspect

import pytest

from tests.helpers.proxy import ProxyRig

TEST_SECONDS = 90


@pytest.fixture
def rig():
    return ProxyRig()


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem):
    """Run a coroutine test on a new event loop, and close its rig on that same loop."""
    test = pyfuncitem.obj
    if not inspect.iscoroutinefunction(test):
        return None
    fixtures = pyfuncitem.funcargs
    arguments = {name: fixtures[name] for name in inspect.signature(test).parameters}

    async def run():
        async with asyncio.timeout(TEST_SECONDS), fixtures["rig"]:
            await test(**arguments)

    asyncio.run(run())
    return True
