"""The proxy's health routes. tests/cli/test_fleet.py has its list of engines."""

import pytest


@pytest.mark.parametrize("method", ["GET", "POST"])
@pytest.mark.parametrize(("decoders", "status"), [(1, 200), (0, 503)])
async def test_ping_is_the_proxys_own_health(rig, method, decoders, status):
    engines = await rig.start(decoders=decoders)
    async with rig.session.request(method, f"{rig.url}/ping") as reply:
        assert reply.status == status
        assert (await reply.json())["decoders"] == {"healthy": decoders, "known": decoders}
    assert not any(engine.calls for engine in engines)
