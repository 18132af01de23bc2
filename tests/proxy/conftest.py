import asyncio
import inspect

import pytest

from tests.helpers.proxy import Site


@pytest.fixture
def site():
    return Site()


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem):
    """Runs a coroutine test inside its site."""
    test, fixtures = pyfuncitem.obj, pyfuncitem.funcargs
    if not inspect.iscoroutinefunction(test):
        return None

    async def run():
        async with asyncio.timeout(90), fixtures["site"]:
            await test(**{name: fixtures[name] for name in inspect.signature(test).parameters})

    asyncio.run(run())
    return True
